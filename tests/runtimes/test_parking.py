"""A turn that waits for a person outlives its worker, on every runtime with its real program."""

import anyio
import pytest

from harness_host import events
from harness_host.testing import ScriptedModel, call, patch, question, say, shell, together
from processes import descendants, is_running
from runtimes.parking import (
    PROMPT,
    RUNTIMES,
    TOLD_IN_A_MESSAGE,
    Desk,
    assert_each_call_has_one_result,
    command,
    eventually,
    heard,
    no_reply,
    on,
    wait_parked,
    wait_requests,
    worker,
    worker_process,
)
from runtimes.service import ledger, open_host
from runtimes.support import ACP_AGENTS, times_said

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(300)]

REFUND = call("refund", order="7")
MAIN = ("embedded", "codex", "codex-scripts", "claude-cli")
CODEXES = ("codex", "codex-scripts", "codex-newest", "codex-newest-scripts")


def by(*ways):
    return pytest.mark.parametrize("how", ways)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def model():
    with ScriptedModel(default=no_reply()) as model:
        yield model


@pytest.fixture
def config(runtime, model, workspace):
    return RUNTIMES[runtime](model)


@pytest.fixture
def how():
    return "drain"


@pytest.fixture
async def desk(config, model, how):
    async with open_host(config) as host:
        yield Desk(host, config, model, how)


def only(kind, seen):
    return [event for _, event in seen if isinstance(event, kind)]


def assert_told_of_the_refund(request, runtime):
    assert times_said(request, PROMPT) == 1
    assert_each_call_has_one_result(request)
    if runtime in TOLD_IN_A_MESSAGE:
        assert "receipt R-7" in request.prompt
    else:
        said = [text for text in request.texts if not text.startswith("<turn_aborted>")]
        assert (said, request.messages[-1]) == ([PROMPT], ("tool", "receipt R-7"))


@on()
async def test_a_refund_survives_the_death_of_its_worker(config, model, runtime):
    model.script(REFUND)
    async with open_host(config) as web:
        turn, twin = [await web.session("s").submit(PROMPT, idempotency_key="k") for _ in "12"]
        async with worker_process(config):
            seen = []
            async for seq, event in turn.events():
                seen.append((seq, event))
                if isinstance(event, events.ApprovalRequested):
                    break
        [request] = await web.requests()
        assert (twin.id, request.turn_id, await turn.state()) == (turn.id, turn.id, "waiting")
    assert (request.tool, request.arguments, ledger()) == ("refund", {"order": "7"}, [])

    approver = await anyio.run_process(command(config, "approve", request.id))
    assert (approver.stdout, ledger()) == (b"True\n", [])

    model.script(say("Refunded."), say("Order 7."))
    async with open_host(config) as web, worker_process(config):
        turn = await web.turn(turn.id)
        seen += [each async for each in turn.events(after=seen[-1][0])]
        assert (turn.result.status, turn.result.text) == ("completed", "Refunded.")
        assert_told_of_the_refund(model.requests[-1], runtime)
        assert seen == [each async for each in turn.events()]
        assert (await (await web.session("s").submit("Which order?")).wait()).text == "Order 7."
    assert (ledger(), only(events.TurnEnded, seen)) == (["7"], [seen[-1][1]])
    assert [(end.name, end.status) for end in only(events.ToolFinished, seen)] == [
        ("refund", "completed")
    ]
    assert [len(only(kind, seen)) for kind in (events.TurnStarted, events.ToolStarted)] == [1, 1]
    later = model.requests[-1]
    assert [times_said(later, text) for text in (PROMPT, "Refunded.", "Which order?")] == [1, 1, 1]
    assert "receipt R-7" in heard(later)
    assert_each_call_has_one_result(later)


@on()
async def test_a_refund_survives_the_draining_of_its_worker(desk, model, runtime):
    turn, [request] = await desk.park(REFUND)
    assert await desk.host.answer(request.id, True)
    result = await desk.finish(turn, say("Refunded."))
    assert (result.text, ledger()) == ("Refunded.", ["7"])
    assert_told_of_the_refund(model.requests[-1], runtime)
    following = await desk.host.session("s").submit("Which order?")
    assert (await desk.finish(following, say("Order 7."))).thread == "resumed"
    assert "receipt R-7" in heard(model.requests[-1])
    assert times_said(model.requests[-1], "Refunded.") == 1


@on(*MAIN, "codex-0.125.0", "opencode", "stdio")
async def test_a_worker_parks_a_turn_after_park_seconds_and_later_goes_on(config, model, runtime):
    config["agents"]["defaults"]["parkSeconds"] = 0.1
    model.script(REFUND)
    async with worker(config) as host:
        turn = await host.session("s").submit(PROMPT)
        [request] = await wait_requests(host, turn)
        await wait_parked(turn)
        model.script(say("Refunded."))
        await host.answer(request.id, True)
        result = await turn.wait()
    assert (result.text, result.thread, ledger()) == ("Refunded.", "resumed", ["7"])
    assert_told_of_the_refund(model.requests[-1], runtime)


@on("claude-cli", "opencode")
async def test_a_waiting_turn_gives_up_its_child_when_another_session_needs_one(
    config, model, runtime
):
    config["harnesses"][runtime]["maxChildren"] = 1
    config["agents"]["defaults"]["parkSeconds"] = 3600
    model.script(REFUND)
    async with worker(config) as host:
        turn = await host.session("s").submit(PROMPT)
        [request] = await wait_requests(host, turn)
        [guardian] = descendants(lambda argv: any(a.endswith("_guardian.py") for a in argv))
        model.script(default=lambda asked: say("Hello.") if asked.prompt == "Hi" else no_reply())
        assert (await (await host.session("other").submit("Hi")).wait()).text == "Hello."
        await wait_parked(turn)

        async def is_gone():
            return not is_running(guardian)

        await eventually(is_gone)
        model.script(say("Refunded."))
        await host.answer(request.id, True)
        assert ((await turn.wait()).text, ledger()) == ("Refunded.", ["7"])
    assert_told_of_the_refund(model.requests[-1], runtime)


@on(*MAIN)
@by("kill", "drain")
async def test_a_refund_that_is_denied_late_never_runs(desk, model):
    turn, [request] = await desk.park(REFUND)
    await desk.host.answer(request.id, False)
    assert (await desk.finish(turn, say("I may not."))).text == "I may not."
    [end] = only(events.ToolFinished, [each async for each in turn.events()])
    assert (end.status, ledger()) == ("denied", [])
    assert end.output in heard(model.requests[-1])


def appending(name):
    return shell(f"echo ran >> {name}", approval="It writes a file")


@on()
@by("kill", "drain")
async def test_a_command_that_is_approved_late_runs_once_when_it_is_repeated(
    desk, model, workspace
):
    turn, [request] = await desk.park(appending("log"))
    await desk.host.answer(request.id, True)
    assert not (workspace / "log").exists()
    assert (await desk.finish(turn, appending("log"), say("Done."))).text == "Done."
    assert (workspace / "log").read_text() == "ran\n"
    assert "echo ran >> log" in model.requests[-2].prompt


@on(*MAIN, "codex-0.125.0")
@by("kill", "drain")
async def test_a_late_approval_covers_one_call_and_no_other(desk, model, workspace):
    turn, [request] = await desk.park(appending("log"))
    await desk.host.answer(request.id, True)
    model.script(appending("other"))
    [request] = await desk.work_until_parked(turn)
    assert request.command == "echo ran >> other"
    await desk.host.answer(request.id, False)
    model.script(appending("log"), appending("log"))
    [request] = await desk.work_until_parked(turn)
    assert request.command == "echo ran >> log"
    await desk.host.answer(request.id, False)
    await desk.finish(turn, say("Done."))
    assert ((workspace / "log").read_text(), (workspace / "other").exists()) == ("ran\n", False)


@on("embedded", *CODEXES, "codex-0.125.0", "claude-cli", "stdio")
@by("kill", "drain")
async def test_a_command_that_a_hook_holds_under_full_access_waits_for_its_approval(
    desk, workspace, monkeypatch
):
    monkeypatch.setenv("CAREFUL", "1")
    desk.config["agents"]["defaults"]["access"] = "full"
    turn, [request] = await desk.park(step := shell("echo ran >> log"))
    assert not (workspace / "log").exists()
    await desk.host.answer(request.id, True)
    await desk.finish(turn, step, say("Done."))
    assert (workspace / "log").read_text() == "ran\n"


@on("codex", "codex-scripts", "codex-0.125.0", "claude-cli", "opencode", "claude-acp", "gemini")
async def test_an_edit_that_is_approved_late_is_made_when_it_is_repeated(desk, workspace):
    edit = patch(f"{workspace}/note.txt", "kept\n")
    turn, [request] = await desk.park(edit)
    await desk.host.answer(request.id, True)
    assert not (workspace / "note.txt").exists()
    await desk.finish(turn, edit, say("Done."))
    assert (workspace / "note.txt").read_text() == "kept\n"


@on("codex", "codex-scripts", "codex-0.125.0", "claude-cli", "claude-acp")
@by("kill", "drain")
async def test_a_question_is_answered_late(desk, model):
    turn, [request] = await desk.park(question("To which account?", "Card", "Voucher"))
    await desk.host.answer(request.id, "2")
    assert (await desk.finish(turn, say("Done."))).text == "Done."
    assert heard(model.requests[-1]).count("> To which account?\nVoucher") == 1


@on("embedded", "embedded-chat", "embedded-messages", *CODEXES, "opencode")
@by("kill", "drain")
async def test_parallel_calls_each_get_their_result(desk, model, runtime):
    calls = together(REFUND, call("look_up", order="7"), call("refund", order="8"))
    turn, requests = await desk.park(calls, requests=2, results=1)
    await desk.host.answer(requests[0].id, True)
    assert await turn.state() == "waiting"
    await desk.host.answer(requests[1].id, True)
    await desk.finish(turn, say("Both are refunded."))
    assert sorted(ledger()) == ["7", "8"]
    last = model.requests[-1]
    told = heard(last) if runtime in TOLD_IN_A_MESSAGE else last.tool_results
    assert [text in told for text in ("receipt R-7", "parcel P-7", "receipt R-8")] == [True] * 3


@on("claude-cli", "codex-0.125.0")
@by("kill", "drain")
async def test_a_runtime_that_runs_parallel_calls_in_turn_parks_at_each(desk, model):
    calls = {order: call("refund", order=order) for order in "78"}
    turn, [request] = await desk.park(together(*calls.values()))
    await desk.host.answer(request.id, True)
    del calls[request.arguments["order"]]  # Either may come first.
    model.script(*calls.values())
    [request] = await desk.work_until_parked(turn)
    await desk.host.answer(request.id, True)
    await desk.finish(turn, say("Both are refunded."))
    assert sorted(ledger()) == ["7", "8"]
    assert [f"receipt R-{order}" in heard(model.requests[-1]) for order in "78"] == [True, True]


@on(*MAIN, *ACP_AGENTS)
@by("kill", "timer")
async def test_earlier_turns_and_a_steer_reach_the_model_once(desk, model):
    session = desk.host.session("s")
    model.script(say("Noted: teal"))
    async with worker(desk.config):
        await (await session.submit("I like teal")).wait()
    turn, [request] = await desk.park(call("look_up", order="7"), REFUND)
    assert await turn.steer("Be brief about it")
    await desk.host.answer(request.id, True)
    await desk.finish(turn, say("Done."))
    last = model.requests[-1]
    once = ("I like teal", "parcel P-7", "Be brief about it")
    assert [heard(last).count(text) for text in once] == [1, 1, 1]
    assert "receipt R-7" in heard(last)
