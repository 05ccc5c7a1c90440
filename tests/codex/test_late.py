"""Codex's newer models do not wait for answers or slow calls, and must still hear of them."""

import json

import anyio
import pytest

from codex.support import ON_SCRIPT_MODELS, answering, events_of, hooking, only, outcomes, until
from harness_host import events, tool
from harness_host.testing import Gate, call, say, wait
from harness_protocol.hooks import ToolDecision

pytestmark = [pytest.mark.anyio, pytest.mark.slow, ON_SCRIPT_MODELS]

ASKING = call(
    "request_user_input_async",
    questions=[{"title": "Which colour?", "options": ["Red", "Blue"]}, {"title": "Your name?"}],
)
SLEEPING = call("sleep", duration_ms=3_600_000)


def impatient(name, given):
    """A script that hands control back to the model at once, as any does after 30 s."""
    return call("exec", f"const r = tools.{name}({json.dumps(given)}); yield_control(); await r")


@pytest.fixture
def record(home):
    return home / "record"


@pytest.fixture
def codex_is_done(record):
    """Waits until Codex has ended its own turn."""
    return lambda: until(lambda: "turn/completed" in record.read_text())


async def test_an_answer_joins_the_turn_while_the_model_waits(open_host, model):
    asked = []

    async def ask(request):
        asked.append(request)
        await until(lambda: len(model.requests) == 2)
        return "2\nAda"

    model.script(ASKING, default=lambda r: say(r.prompt) if "Ada" in r.prompt else [SLEEPING] * 2)
    async with open_host(ask=ask, config={"tools": {"deny": ["exec"]}}) as host:
        result = await host.run("go")
    assert result.text == "> Which colour?\nBlue\n\n> Your name?\nAda"
    assert [[o.label for o in q.options] for q in asked[0].questions] == [["Red", "Blue"], []]


async def test_the_policy_can_forbid_a_question_that_does_not_block(open_host, model):
    asked = []
    for rules in ({"allow": ["exec"]}, {"deny": [ASKING.name]}):
        model.script(ASKING, say("Red, then."))
        async with open_host(ask=answering("1", asked), config={"tools": rules}) as host:
            assert outcomes(await events_of(host)) == [(ASKING.name, "denied")]
    assert asked == []


async def test_a_turn_waits_for_an_answer_that_its_model_did_not(
    open_host, model, record, codex_is_done
):
    async def ask(request):
        await codex_is_done()
        return "1\nAda"

    model.script(ASKING, say("Tell me."), say("Red it is."))
    async with open_host(ask=ask, record=record) as host:
        seen = await events_of(host.session("s"))
        following = await host.session("s").run("more")
    assert "Red" in model.requests[2].prompt
    assert [(e.text, e.phase) for e in only(events.Message, seen)][1:] == [
        ("Tell me.", "commentary"),
        ("Red it is.", "final"),
    ]
    assert (seen[-1].result.usage.input_tokens, following.usage.input_tokens) == (300, 100)
    assert following.thread == "resumed"


async def test_an_answer_is_heard_whenever_it_comes(open_host, model):
    async def ask(request):
        await anyio.sleep(delay)
        return "1\nAda"

    model.script(default=lambda r: say("Heard.") if "Ada" in r.prompt else [ASKING, say("Well?")])
    async with open_host(ask=ask) as host:
        for delay in range(0, 60, 6):
            delay /= 1000
            assert (await host.run("go")).text == "Heard."


async def test_an_unanswered_question_neither_holds_the_turn_nor_lets_it_sleep(open_host, model):
    async with open_host() as host:
        model.script(ASKING, say("Red, then."))
        assert (await host.run("go")).text == "Red, then."
        model.script(ASKING, SLEEPING, default=lambda request: say(request.prompt))
        assert "no answer will come" in (await host.run("go")).text


async def test_a_turn_that_waits_for_an_answer_can_be_interrupted(
    open_host, model, record, codex_is_done
):
    model.script(ASKING, say("Tell me."))
    async with open_host(ask=lambda _: anyio.sleep_forever(), record=record) as host:
        turn = await host.session("s").start("go")
        await codex_is_done()
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
        following = await host.session("s").run("more")
    assert (following.text, following.thread, len(model.requests)) == ("ok", "resumed", 3)


async def test_a_host_tool_that_outlasts_the_models_turn_is_heard(
    open_host, model, record, codex_is_done
):
    gate = Gate()

    @tool
    async def refund() -> str:
        """Refund the order."""
        gate.open()
        await codex_is_done()
        return "refunded 7"

    model.script(impatient("refund", {}), wait(gate), say("Under way."), say("Refunded."))
    async with open_host(tools=[refund], record=record) as host:
        seen = await events_of(host.session("s"))
        transcript = await host.session("s").transcript()
    assert model.requests[-1].tool_results[-1].endswith("\nrefunded 7")
    assert (seen[-1].result.text, outcomes(seen)) == ("Refunded.", [("refund", "completed")])
    assert [entry.text for entry in transcript if entry.call] == ["refunded 7"]


async def test_a_host_tool_that_never_returns_is_stopped_with_its_turn(
    open_host, model, record, codex_is_done
):
    gate = Gate()

    @tool
    async def refund() -> str:
        """Refund the order."""
        gate.open()
        await anyio.sleep_forever()

    model.script(impatient("refund", {}), wait(gate), say("Under way."))
    async with open_host(tools=[refund], record=record) as host:
        turn = await host.session("s").start("go")
        await codex_is_done()
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
        transcript = await host.session("s").transcript()
    assert [entry.status for entry in transcript if entry.call] == ["unknown"]


@pytest.mark.parametrize("allowed", [True, False])
async def test_a_check_that_outlasts_the_models_turn_still_decides(
    open_host, model, workspace, record, codex_is_done, allowed
):
    gate = Gate()

    async def check(event):
        gate.open()
        await codex_is_done()
        return ToolDecision(block=not allowed, reason="not today")

    running = impatient("exec_command", {"cmd": "touch made; echo touched"})
    model.script(running, wait(gate), say("Under way."), say("Heard."))
    plugins = [hooking("before_tool_call", check)]
    async with open_host(plugins=plugins, record=record, access="workspace-write") as host:
        seen = await events_of(host)
    assert outcomes(seen) == [("exec", "completed" if allowed else "denied")]
    assert ("touched" if allowed else "not today") in model.requests[-1].tool_results[-1]
    assert (seen[-1].result.text, (workspace / "made").exists()) == ("Heard.", allowed)


async def test_a_command_that_was_approved_as_its_script_yielded_gets_to_finish(
    open_host, model, workspace, record, codex_is_done
):
    command = "touch begun; until [ -e go ]; do sleep 0.05; done; echo finished"
    given = {"cmd": command, "sandbox_permissions": "require_escalated", "justification": "why"}
    gate = Gate()
    model.script(impatient("exec_command", given), wait(gate), say("Under way."), say("Done."))
    async with open_host(approve=answering(True), record=record) as host:
        turn = await host.session("s").start("go")
        await until((workspace / "begun").exists)
        gate.open()
        await codex_is_done()
        (workspace / "go").touch()
        assert (await turn.wait()).text == "Done."
        transcript = await host.session("s").transcript()
    assert [entry.status for entry in transcript if entry.call] == ["completed"]
    assert model.requests[-1].tool_results[-1].endswith("finished\n")
