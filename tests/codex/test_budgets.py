"""What the host needs to hold a turn to its budget, and to tell a subagent's calls apart."""

import pytest

from codex.support import ON_SCRIPT_MODELS, events_of, hooking, is_subagent, only, outcomes
from harness_host import events
from harness_host.testing import call, say, shell, usage
from harness_protocol.errors import BudgetError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def delegate(model, release, *theirs):
    """Have a subagent play these steps. On 0.125.0, a budget or a hook turns subagents off."""
    ours = [call("spawn_agent", message="Delegated."), call("wait_agent"), say("Ours.")]
    is_alone = release == "0.125.0"
    model.script(default=lambda request: list(theirs) if is_alone or is_subagent(request) else ours)


async def test_a_subagents_calls_count(open_host, model, release, workspace):
    delegate(model, release, *(shell(f"touch {n}") for n in range(5)), say("Hm."))
    async with open_host(access="workspace-write") as host:
        with pytest.raises(BudgetError):
            await host.run("go", max_tool_calls=2 if release == "0.125.0" else 4)
    assert sorted(path.name for path in workspace.glob("[0-9]")) == ["0", "1"]


async def test_a_subagents_tokens_count(open_host, model, release, workspace):
    steps = usage(9000, 0), shell("true"), shell("true"), shell("touch late"), say("Hm.")
    delegate(model, release, *steps)
    async with open_host(access="workspace-write") as host:
        with pytest.raises(BudgetError):
            await host.run("go", max_tokens=5000)
    assert not (workspace / "late").exists()


@pytest.mark.parametrize("hooked", [False, True])
async def test_a_subagents_calls_name_it(open_host, model, release, hooked):
    checked = []
    hook = hooking("before_tool_call", lambda event: checked.append(event.call))
    hooked &= release != "0.125.0"
    delegate(model, None, shell("echo a"), shell("echo b"), say("Hm."))
    async with open_host(access="full", plugins=[hook] if hooked else []) as host:
        started = only(events.ToolStarted, await events_of(host))
    by = {(event.name, event.subagent) for event in started}
    (subagent,) = {who for name, who in by if name == "exec"}
    assert subagent
    assert by == {("spawn_agent", None), ("wait_agent", None), ("exec", subagent)}
    if hooked:
        reported = {(event.item_id, event.subagent) for event in started}
        assert {(each.id, each.subagent or None) for each in checked} == reported


@ON_SCRIPT_MODELS
async def test_under_a_budget_a_call_that_has_no_item_is_reported(open_host, model):
    model.script(call("list_agents"), call("sleep", duration_ms=1), say("Done."))
    async with open_host() as host:
        seen = await events_of(host, max_tool_calls=5)
    assert outcomes(seen) == [("list_agents", "completed"), ("sleep", "completed")]
    assert seen[-1].result.text == "Done."
