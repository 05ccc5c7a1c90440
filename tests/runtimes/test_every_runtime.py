"""The same session, tools and policy on every runtime."""

import pytest

from harness_host import Host, errors, events, tool
from harness_host.testing import Gate, call, fail, partial, say, shell, think, wait
from runtimes.support import CONFIGS, times_said

pytestmark = pytest.mark.anyio


@pytest.fixture
def open_host(runtime, model, workspace):
    def open_host(config=None, **options):
        return Host(CONFIGS[runtime](model) | (config or {}), workspace=workspace, **options)

    return open_host


async def watch(host, prompt):
    async with host.stream(prompt) as turn:
        seen = [event async for event in turn]
    return seen, turn.result


def only(kind, seen):
    return [event for event in seen if isinstance(event, kind)]


async def test_text_streams_and_ends_in_one_final_message(open_host, model, runtime):
    model.script(say("Grüße from the model"))
    async with open_host() as host:
        seen, result = await watch(host, "Say hello")
    assert (result.status, result.runtime) == ("completed", runtime)
    assert result.text == "Grüße from the model"
    assert "".join(delta.text for delta in only(events.TextDelta, seen)) == result.text
    assert [(m.phase, m.text) for m in only(events.Message, seen)] == [("final", result.text)]
    assert (seen[0].type, only(events.TurnEnded, seen)) == ("turn_started", seen[-1:])
    assert times_said(model.requests[0], "Say hello") == 1


async def test_reasoning_streams_apart_from_the_answer(open_host, model):
    model.script(think("Two and two."), say("Four"))
    async with open_host() as host:
        seen, result = await watch(host, "Add")
    assert "".join(delta.text for delta in only(events.ReasoningDelta, seen)) == "Two and two."
    assert result.text == "Four"


async def test_a_host_tool_runs_once_and_the_model_gets_its_result(open_host, model):
    asked = []

    @tool
    async def order_status(order_id: str) -> str:
        """Look up an order."""
        asked.append(order_id)
        return "shipped on Monday"

    model.script(call("order_status", order_id="7"), say("It has shipped."))
    async with open_host(tools=[order_status]) as host:
        seen, result = await watch(host, "Where is order 7?")
    [started], [finished] = only(events.ToolStarted, seen), only(events.ToolFinished, seen)
    assert (started.name, started.native, finished.status) == ("order_status", False, "completed")
    assert (asked, result.text, result.replay_safe) == (["7"], "It has shipped.", False)
    assert "shipped on Monday" in model.requests[-1].tool_results[0]


async def test_a_denied_approval_stops_the_command_but_not_the_turn(open_host, model, workspace):
    requests = []

    async def approve(request):
        requests.append(request)
        return False

    model.script(shell("touch made", approval="It writes a file"), say("I may not."))
    async with open_host(approve=approve) as host:
        seen, result = await watch(host, "Make a file")
    [request] = requests
    assert (request.tool, "touch made" in request.command) == ("exec", True)
    assert [event.approved for event in only(events.ApprovalDecided, seen)] == [False]
    assert [event.status for event in only(events.ToolFinished, seen)] == ["denied"]
    assert (result.text, (workspace / "made").exists()) == ("I may not.", False)


@pytest.mark.parametrize(("deny", "runs"), [([], True), (["exec"], False)], ids=["free", "denied"])
async def test_a_deny_rule_stops_a_command_under_full_access(
    open_host, model, workspace, deny, runs
):
    model.script(shell("touch made"), say("Done"))
    async with open_host({"tools": {"deny": deny}}, access="full") as host:
        result = await host.run("Make a file")
    assert (result.text, (workspace / "made").exists()) == ("Done", runs)


async def test_a_deny_rule_is_enforced_or_refused_as_the_contract_says(
    open_host, model, runtime, contracts
):
    async with open_host({"tools": {"deny": ["web_search"]}}) as host:
        if "denying read or web_search" in contracts[runtime].unsupported:
            with pytest.raises(errors.SelectionError, match="web_search"):
                await host.run("Search")
            assert model.requests == []
        else:
            await host.run("Search")
            assert [name for name in model.requests[0].tools if "web" in name.lower()] == []


async def test_an_interrupt_keeps_the_partial_text_and_the_session_goes_on(open_host, model):
    model.script(partial("Once upon a time "), wait(Gate()), say("never"), say("Next answer"))
    async with open_host() as host:
        session = host.session("s")
        async with session.stream("Tell a story") as turn:
            async for event in turn:
                if isinstance(event, events.TextDelta):
                    await turn.interrupt()
        assert (turn.result.status, turn.result.text[:4]) == ("interrupted", "Once")
        assert (await session.run("Another")).text == "Next answer"
    assert times_said(model.requests[-1], "Tell a story") == 1


async def test_a_session_resumes_after_a_restart(open_host, model):
    model.script(say("Noted: teal"), say("Teal"))
    async with open_host() as host:
        first = await host.session("s").run("I like teal")
    async with open_host() as host:
        second = await host.session("s").run("Which colour?")
    assert (first.thread, second.thread, second.text) == ("new", "resumed", "Teal")
    said = ("I like teal", "Noted: teal", "Which colour?")
    assert [times_said(model.requests[-1], text) for text in said] == [1, 1, 1]


@pytest.mark.parametrize(
    ("status", "error"), [(401, errors.AuthError), (429, errors.RateLimitError)]
)
async def test_a_refusal_of_the_provider_has_its_own_error(open_host, model, status, error):
    model.script(default=fail(status, retry_after=0.01))
    async with open_host() as host:
        with pytest.raises(error) as failure:
            await host.run("Hello")
    result = failure.value.result
    assert (result.status, result.text, result.replay_safe) == ("failed", "", True)
    assert model.api_key not in str(failure.value)
