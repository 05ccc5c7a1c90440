"""The real CLI's subagents: their calls, their tokens and their end."""

import pytest

from claude_cli.support import Approver, eventually, only, real_host, watch
from harness_host import errors, events, tool
from harness_host.testing import ScriptedModel, call, plan, say, shell, usage
from processes import descendants

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


def spawn(**more):
    return call("Agent", description="Look", prompt="the task", **more)


@tool
def weigh() -> str:
    """Weigh it."""
    return "3 kg"


async def test_a_subagents_calls_are_checked_approved_and_recorded(workspace):
    inner = spawn(subagent_type="Explore"), shell("touch approved"), say("deep")
    outer = (
        spawn(),
        call("weigh"),
        plan("mine"),
        call("Write", file_path=str(workspace / "a"), content="x"),
        *inner,
        say("sub"),
    )
    config = {"tools": {"deny": ["apply_patch"]}}
    with ScriptedModel(*outer, say("ok")) as model:
        async with real_host(model, workspace, config=config, tools=[weigh]) as host:
            session = host.session("s")
            seen, result = await watch(session, "go", approve=(approve := Approver(True)))
            stored = [entry.call.name for entry in await session.transcript() if entry.call]
    started = only(events.ToolStarted, seen)
    names = ["spawn_agent", "weigh", "apply_patch", "spawn_agent", "exec"]
    assert [event.name for event in started] == names
    assert sorted(stored) == sorted(names)
    main, first, *same, second = (event.subagent for event in started)
    assert (main, same) == (None, [first, first])
    assert len({None, first, second}) == 3
    finished = {event.item_id: event.status for event in only(events.ToolFinished, seen)}
    assert [finished[event.item_id] for event in started] == ["completed"] * 2 + ["denied"] + [
        "completed"
    ] * 2
    assert [request.command for request in approve.requests] == ["touch approved"]
    assert [path.name for path in workspace.iterdir()] == ["approved"]
    assert [message.text for message in only(events.Message, seen)] == [result.text] == ["ok"]
    assert only(events.PlanUpdated, seen) == []
    assert {request.model for request in model.requests} == {"claude-sonnet-4-5"}


async def test_the_policy_can_forbid_subagents_under_either_name_and_none_is_isolated(workspace):
    old_name = call("Task", description="Look", prompt="the task")
    with ScriptedModel(
        spawn(), old_name, say("ok"), spawn(isolation="worktree"), say("ok")
    ) as model:
        async with real_host(model, workspace, config={"tools": {"deny": ["spawn_agent"]}}) as host:
            forbidden, _ = await watch(host, "go")
        async with real_host(model, workspace, access="full") as host:
            isolated, _ = await watch(host, "go")
    finished = only(events.ToolFinished, forbidden + isolated)
    assert [(event.name, event.status) for event in finished] == [("spawn_agent", "denied")] * 3
    assert "the task" not in [request.prompt for request in model.requests]


async def test_usage_follows_each_model_call_and_the_cost_is_the_turns_own(workspace):
    turn = (
        *(usage(1000, 100), spawn()),
        *(usage(2000, 200), shell("echo a"), usage(3000, 300), say("sub")),
        *(usage(4000, 400), say("ok")),
    )
    with ScriptedModel(*turn * 3) as model:
        async with real_host(model, workspace) as host:
            # A new thread, the same child, and a new child that resumes the thread.
            for instructions in ("a", "a", "b"):
                seen, result = await watch(host.session("s"), "go", instructions=instructions)
                readings = [event.total_tokens for event in only(events.Usage, seen)]
                assert list(dict.fromkeys(readings)) == [1100, 3300, 6600, 11000]
                assert result.usage.cost_usd == pytest.approx(10_000 * 3e-6 + 1000 * 15e-6)


@pytest.mark.parametrize("budget", [{"max_tokens": 2500}, {"max_tool_calls": 3}])
async def test_a_budget_stops_a_subagent(workspace, budget):
    calls = [step for n in range(5) for step in (usage(10, 990), shell(f"touch {n}"))]
    with ScriptedModel(usage(10, 990), spawn(), *calls, say("sub"), say("ok")) as model:
        async with real_host(model, workspace, access="full") as host:
            with pytest.raises(errors.BudgetError) as raised:
                await host.run("go", **budget)
    assert sorted(path.name for path in workspace.iterdir()) == ["0", "1"]
    assert len(model.requests) == (3 if "max_tokens" in budget else 4)
    used = raised.value.result.usage
    assert used.input_tokens == 10 * len(model.requests)
    # A call over the budget can stop its reply before the provider has counted that one's output.
    assert 990 * 3 <= used.output_tokens <= 990 * len(model.requests)


async def test_a_subagent_never_runs_in_the_background_nor_after_an_interrupt(workspace):
    steps = spawn(run_in_background=True), shell("touch began; sleep 987; touch late")
    with ScriptedModel(*steps) as model:
        async with (
            real_host(model, workspace, access="full") as host,
            host.session("s").stream("go") as turn,
        ):
            await eventually((workspace / "began").exists)
            await turn.interrupt()
            seen = [event async for event in turn]
            assert descendants(lambda argv: argv == ["sleep", "987"]) == []
    assert turn.result.status == "interrupted"
    assert [event.status for event in only(events.ToolFinished, seen)] == ["unknown"] * 2
    assert len(model.requests) == 2
