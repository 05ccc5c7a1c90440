"""What Codex's model is shown when a parked turn goes on."""

import json

import pytest

from codex.support import (
    ON_EACH_RELEASE,
    ON_ONE_RELEASE,
    ON_SCRIPT_MODELS,
    PIXEL,
)
from harness_host import tool
from harness_host.testing import call, patch, say, together
from harness_protocol import Media, ToolResult
from runtimes.parking import PROMPT, Desk, heard, no_reply
from runtimes.service import ledger, open_host

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

REFUND = call("refund", order="7")
ON_MODERN_RELEASES = pytest.mark.parametrize(
    "variant",
    [
        ("extra", "asyncio", "gpt-5.5"),
        pytest.param(("newest", "trio", "gpt-5.5"), marks=pytest.mark.natives),
    ],
    ids="-".join,
)
either_way = pytest.mark.parametrize("how", ["kill", "drain"])


@pytest.fixture
def how():
    return "drain"


@pytest.fixture
async def desk(model, codex_command, workspace, how):
    model.script(default=no_reply())
    async with open_host(config := model.config("codex", codex_command)) as host:
        yield Desk(host, config, model, how)


async def approve_and_finish(desk, turn, *requests):
    for request in requests:
        await desk.host.answer(request.id, True)
    return await desk.finish(turn, say("Done."))


def rollout(home):
    [path] = home.glob("**/rollout-*.jsonl")
    return path


def cut_off_outputs(path):
    """Leave the thread as a Codex does that is killed before it notices the end of its input."""
    lines = path.read_text().splitlines(keepends=True)
    lost = ("_call_output", "turn_aborted")
    path.write_text("".join(line for line in lines if not any(word in line for word in lost)))


def calls_and_results(request):
    return [text for role, text in request.messages if role in ("call", "tool")]


@ON_MODERN_RELEASES
async def test_calls_without_an_output_get_their_results_as_if_nothing_had_happened(
    desk, model, home
):
    calls = together(REFUND, call("look_up", order="7"), call("refund", order="8"))
    turn, requests = await desk.park(calls, requests=2)
    cut_off_outputs(rollout(home))
    await approve_and_finish(desk, turn, *requests)
    last = model.requests[-1]
    assert last.messages[-7:] == [
        ("user", PROMPT),
        *[("call", name) for name in ("refund", "look_up", "refund")],
        *[("tool", text) for text in ("receipt R-7", "parcel P-7", "receipt R-8")],
    ]


@ON_MODERN_RELEASES
async def test_a_call_that_codex_has_answered_is_repeated_with_its_result(desk, model):
    turn, requests = await desk.park(together(call("look_up", order="7"), REFUND))
    await approve_and_finish(desk, turn, *requests)
    last = model.requests[-1]
    (_, note), *repeated = last.messages[-3:]
    assert repeated == [("call", "refund"), ("tool", "receipt R-7")]
    assert "paused to wait for a person" in note
    assert (heard(last).count("parcel P-7"), last.body["input"][-2]["arguments"]) == (
        1,
        '{"order": "7"}',
    )


@ON_SCRIPT_MODELS
@either_way
async def test_what_a_stopped_script_had_done_is_shown_once(desk, model, workspace):
    desk.config["agents"]["defaults"]["access"] = "workspace-write"
    added = json.dumps(patch("note", "x\n").as_codex_patch())
    script = f"""
        await tools.look_up({{order: "7"}});
        await tools.exec_command({{cmd: "echo hello from $((1 + 1))"}});
        await tools.apply_patch({added});
        await tools.refund({{order: "7"}});
        await tools.look_up({{order: "9"}});
    """
    turn, requests = await desk.park(call("look_up", order="1"), call("exec", script))
    await approve_and_finish(desk, turn, *requests)
    last = model.requests[-1]
    shown = calls_and_results(last)[-8:]
    assert shown[::2] == ["look_up", "exec_command", "apply_patch", "refund"]
    told = ("parcel P-1", "parcel P-7", "hello from 2", "receipt R-7", "parcel P-9")
    assert [heard(last).count(text) for text in told] == [1, 1, 1, 1, 0]
    assert ((workspace / "note").exists(), ledger()) == (True, ["7"])


@ON_SCRIPT_MODELS
async def test_a_script_without_an_output_is_not_called_aborted(desk, model, home):
    turn, requests = await desk.park(REFUND)
    cut_off_outputs(rollout(home))
    await approve_and_finish(desk, turn, *requests)
    last = model.requests[-1]
    assert ("aborted" in heard(last), last.tool_results[-1]) == (False, "receipt R-7")


@ON_SCRIPT_MODELS
@either_way
async def test_a_call_that_outlasts_the_models_turn_can_be_parked(desk, model):
    script = 'const r = tools.refund({order: "7"}); yield_control(); await r'
    model.script(call("exec", script), say("It is on its way."))
    turn = await desk.host.session("s").submit(PROMPT)
    requests = await desk.work_until_parked(turn, replies=2)
    assert (await approve_and_finish(desk, turn, *requests)).text == "Done."
    assert (model.requests[-1].tool_results[-1], ledger()) == ("receipt R-7", ["7"])


@ON_SCRIPT_MODELS
@either_way
async def test_a_question_that_does_not_block_can_be_parked(desk, model):
    asking = call("request_user_input_async", questions=[{"title": "Your name?"}])
    model.script(asking, say("Tell me when you can."))
    turn = await desk.host.session("s").submit(PROMPT)
    [request] = await desk.work_until_parked(turn, replies=2)
    await desk.host.answer(request.id, "Ada")
    assert (await desk.finish(turn, say("Done."))).text == "Done."
    assert model.requests[-1].prompt.endswith("> Your name?\nAda")


@ON_EACH_RELEASE
async def test_a_thread_that_is_lost_meanwhile_is_rebuilt_with_the_result(
    desk, model, home, release
):
    turn, requests = await desk.park(REFUND)
    rollout(home).unlink()
    assert (await approve_and_finish(desk, turn, *requests)).thread == "rebuilt"
    last = model.requests[-1]
    assert calls_and_results(last) == ["refund", "receipt R-7"]
    assert (last.prompt == PROMPT) == (release != "0.125.0")


@ON_ONE_RELEASE
@either_way
async def test_a_turn_is_parked_twice(desk, model):
    turn, [request] = await desk.park(REFUND)
    await desk.host.answer(request.id, True)
    model.script(call("refund", order="8"))
    await approve_and_finish(desk, turn, *await desk.work_until_parked(turn))
    results = model.requests[-1].tool_results
    assert ([results.count(f"receipt R-{order}") for order in "78"], ledger()) == (
        [1, 1],
        ["7", "8"],
    )


@pytest.mark.parametrize("is_lost", [False, True], ids=["resumed", "rebuilt"])
async def test_an_image_in_a_late_result_is_shown_once(desk, model, home, is_lost):
    @tool(needs_approval=True)
    async def scan() -> ToolResult:
        return ToolResult("scanned", (Media(PIXEL, "image/png"),))

    desk.options["tools"] = [scan]
    turn, requests = await desk.park(call("scan"))
    if is_lost:
        rollout(home).unlink()
    await approve_and_finish(desk, turn, *requests)
    assert len(model.requests[-1].images) == 1
