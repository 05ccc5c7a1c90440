"""The same script gives the same turn on every model that Codex knows."""

import anyio
import pytest

from codex.support import ON_EACH_RELEASE, answering, events_of, is_subagent, only, outcomes
from harness_host import events, tool
from harness_host.testing import call, patch, plan, question, say, shell, together

pytestmark = [pytest.mark.anyio, pytest.mark.slow, ON_EACH_RELEASE]


async def test_every_step_works_on_every_model_of_the_catalogue(open_host, model, workspace):
    @tool(name="find-card")
    def find_card(city: str, copies: int = 1) -> str:
        """Find a card.

        ### `Cards`

        Args:
            city: Where its owner lives.
        """
        return f"{city}: 4111"

    steps = [
        plan("look"),
        together(call("find-card", city="Oslo"), shell("echo hi; sleep 0.2; exit 3")),
        patch("note.txt", "hello\n"),
        question("Which colour?", "Red", "Blue"),
        say("Ours."),
    ]
    model.script(default=steps)
    async with open_host(tools=[find_card], access="full", ask=answering("2")) as host:
        (codex,) = (info for info in await host.harnesses() if info.id == "codex")
        assert len(codex.models) > 3
        for name in codex.models:
            seen = await events_of(host, model=f"local/{name}")
            request = model.requests[-1]
            assert sorted(outcomes(seen)) == [
                ("apply_patch", "completed"),
                ("exec", "failed"),
                ("find-card", "completed"),
            ], name
            assert (seen[-1].result.text, len(only(events.PlanUpdated, seen))) == ("Ours.", 1)
            (workspace / "note.txt").unlink()
            assert [text for role, text in request.messages if role == "call"] == [
                "update_plan",
                "find-card",
                "exec_command",
                "apply_patch",
                "request_user_input",
            ]
            _, card, command, _, answer = request.tool_results
            assert (card, "Blue" in answer) == ("Oslo: 4111", True)
            assert "exited with code 3" in command
            assert {"exec", "wait", "exec_command"} & request.tools.keys() == {"exec_command"}
            schema = request.tools["find-card"]
            assert schema["required"] == ["city"]
            assert schema["properties"]["city"] == {
                "type": "string",
                "description": "Where its owner lives.",
            }


@pytest.mark.parametrize("name", ["gpt-5.5", "gpt-5.6-luna", "gpt-6-sol"])
async def test_the_same_steps_start_either_kind_of_subagent(open_host, model, name):
    ours = [call("spawn_agent", message="Delegated."), call("wait_agent"), say("Ours.")]
    theirs = [shell("echo hi"), say("Theirs.")]
    model.script(default=lambda request: theirs if is_subagent(request) else ours)
    async with open_host(access="full") as host:
        seen = await events_of(host, model=f"local/{name}")
    assert {request.prompt for request in model.requests} == {"go", "Delegated."}
    assert ("exec", "completed") in outcomes(seen)
    assert "Theirs." in str(model.requests[-1].messages)
    assert seen[-1].result.text == "Ours."


async def test_calls_made_together_run_at_once_in_a_script(open_host, model, release):
    both = anyio.Semaphore(0)

    @tool
    async def meet(first: bool) -> str:
        """Wait for the other call."""
        if first and release != "0.125.0":  # It has no scripts, and makes one call at a time.
            await both.acquire()
        both.release()
        return "" if first else "met"

    model.script(together(call("meet", first=True), call("meet", first=False)))
    async with open_host(tools=[meet]) as host:
        await host.run("go", model="local/gpt-6-sol")
    assert model.requests[-1].tool_results == ["", "met"]
