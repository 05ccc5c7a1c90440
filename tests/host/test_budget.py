"""`max_tokens` and `max_tool_calls`, on a harness that the test plays."""

import anyio
import pytest
from msgspec.structs import replace

from durable.support import PUSH, parked, refund_tool, until, worker
from each_store import ON_EACH_STORE
from harness_host import DEFER, errors, events, tool
from harness_protocol import ToolCall
from puppet import ABLE, Puppet, events_of, host_of, of_type

pytestmark = ON_EACH_STORE

METERED = replace(ABLE, max_tokens=True, max_tool_calls=True)
MODELS = {"primary": "puppet/m1", "fallbacks": ["spare/m2"]}


def counter(ran):
    @tool
    async def count(n: int) -> str:
        """Count."""
        ran.append(n)
        return "counted"

    return count


def calling(times):
    async def play(attempt, host):
        for n in range(times):
            await host.call_tool(ToolCall(f"c{n}", "count", {"n": n}))
        host.emit(events.Message("m", "done"))

    return play


def spending(*totals, then=None):
    async def play(attempt, host):
        for total in totals:
            host.emit(events.Usage(input_tokens=total - 1, output_tokens=1))
            await anyio.lowlevel.checkpoint()
        return then and then.as_result(replay_safe=True)

    return play


async def failure(host, **options):
    with pytest.raises(errors.BudgetError) as raised:
        await host.run("go", **options)
    assert raised.value.kind == "budget"
    return raised.value


@pytest.mark.parametrize("limit", [0, 1, 3])
async def test_exactly_the_budget_of_calls_runs(limit):
    async with host_of(Puppet(calling(9)), tools=[counter(ran := [])]) as host:
        seen = await events_of(host.stream("go", max_tool_calls=limit))
    assert ran == list(range(limit))
    ends = [end.status for end in of_type(seen, events.ToolFinished)]
    assert ends == ["completed"] * limit + ["denied"]
    assert seen[-1].result.error.kind == "budget"
    assert f"max_tool_calls of {limit}" in seen[-1].result.error.message


async def test_a_turn_that_only_reaches_its_budgets_completes_and_the_next_starts_afresh():
    async def play(attempt, host):
        host.emit(events.Usage(total_tokens=500))
        await calling(3)(attempt, host)

    options = {"tools": [counter(ran := [])], "max_tool_calls": 3, "max_tokens": 500}
    async with host_of(Puppet(play, contract=METERED), **options) as host:
        for _ in range(2):
            assert (await host.session("s").run("go")).text == "done"
    assert len(ran) == 6


async def test_parallel_calls_within_the_budget_finish_before_the_turn_stops():
    finished, all_asked = [], anyio.Event()

    @tool
    async def slow(n: int) -> str:
        """Take a while."""
        await all_asked.wait()
        finished.append(n)
        return "done"

    async def play(attempt, host):
        async with anyio.create_task_group() as group:
            for n in range(5):
                group.start_soon(host.call_tool, ToolCall(f"c{n}", "slow", {"n": n}))
            await anyio.wait_all_tasks_blocked()
            all_asked.set()

    async with host_of(Puppet(play), tools=[slow]) as host:
        await failure(host, max_tool_calls=2)
    assert len(finished) == 2


async def test_native_calls_and_a_subagents_calls_share_the_budget():
    allowed = []

    async def play(attempt, host):
        assert attempt.check_tools
        assert attempt.max_tool_calls == 3
        await host.call_tool(ToolCall("c", "count", {"n": 0}))
        host.emit(events.ToolStarted("spawn", "agent"))
        for _ in range(2):  # One call that is checked twice counts once.
            await host.check_tool(ToolCall("spawn", "agent"))
        for id in "xyz":
            host.emit(events.ToolStarted(id, "exec", subagent="a1"))
            if (await host.check_tool(ToolCall(id, "exec", subagent="a1"))).allowed:
                allowed.append(id)
            host.emit(events.ToolFinished(id, "completed"))

    async with host_of(Puppet(play, contract=METERED), tools=[counter([])]) as host:
        with anyio.fail_after(5):  # It does not wait for the call that runs the subagent.
            await failure(host, max_tool_calls=3)
    assert allowed == ["x"]


async def test_calls_that_policy_denies_use_up_the_budget_too():
    config = {"tools": {"deny": ["count"]}}
    async with host_of(Puppet(calling(9)), config=config, tools=[counter([])]) as host:
        seen = await events_of(host.stream("go", max_tool_calls=2))
    assert (len(of_type(seen, events.ToolStarted)), seen[-1].result.error.kind) == (3, "budget")


@pytest.mark.parametrize("has_hooks", [True, False])
async def test_a_call_that_passes_no_gate_stops_the_turn_when_it_is_reported(has_hooks):
    reported = []

    async def play(attempt, host):
        for id in "abcd":
            host.emit(events.ToolStarted(id, "web_search"))
            host.emit(events.ToolFinished(id, "completed"))
            reported.append(id)
            await anyio.lowlevel.checkpoint()

    puppet = Puppet(play, contract=replace(METERED, native_tool_hooks=has_hooks))
    async with host_of(puppet) as host:
        await failure(host, max_tool_calls=2)
    assert reported == ["a", "b", "c"]


async def test_calls_from_behind_a_tool_search_count():
    async def play(attempt, host):
        for n in range(4):
            await host.call_tool(ToolCall(f"c{n}", "tool_call", {"id": "count", "args": {"n": n}}))

    config = {"tools": {"toolSearch": True}}
    async with host_of(Puppet(play), config=config, tools=[counter(ran := [])]) as host:
        await failure(host, max_tool_calls=2)
    assert ran == [0, 1]


async def test_the_first_report_past_max_tokens_stops_the_turn():
    puppet = Puppet(spending(100, 200, 300, 400), contract=METERED)
    async with host_of(puppet, defaults={"maxTokens": 200}) as host:
        error = await failure(host)
    assert error.result.usage.input_tokens == 299
    assert "used 300 tokens, and its max_tokens is 200" in error.message


async def test_a_fallback_model_gets_what_is_left_and_a_spent_budget_has_no_fallback():
    first = Puppet(spending(150, then=errors.OverloadedError("busy")), contract=METERED)
    second = Puppet(spending(100), id="spare", contract=METERED)
    async with host_of(first, second, defaults={"model": MODELS}) as host:
        await failure(host, max_tokens=200)
        assert [attempt.max_tokens for attempt in second.attempts] == [50]
        await failure(host, max_tokens=100)
        assert len(second.attempts) == 1


async def test_the_budget_spans_the_runs_of_a_parked_turn():
    async def play(attempt, host):
        if attempt.continuation is None:
            await host.call_tool(ToolCall("first", "count", {"n": -1}))
            await host.call_tool(ToolCall("second", "refund", {"order": 7}))
            await anyio.lowlevel.checkpoint()
        await calling(5)(attempt, host)

    tools = [counter(counted := []), refund_tool(refunded := [])]
    async with worker(play, park=0, tools=tools, approve=DEFER) as host:
        turn = await host.session("s").submit("go", max_tool_calls=3)
        asked = await until(turn, events.ApprovalRequested)
        await parked(host, turn)
        await host.answer(asked.id, True)
        with pytest.raises(errors.BudgetError):
            await turn.wait()
    assert (counted, refunded) == ([-1, 0], [7])


@pytest.mark.parametrize("option", ["max_tokens", "max_tool_calls"])
async def test_a_harness_that_cannot_count_is_refused(option):
    puppet = Puppet(contract=replace(ABLE, native_tool_hooks=False))
    async with host_of(puppet) as host:
        with pytest.raises(errors.SelectionError, match=option):
            await host.run("go", **{option: 5})
    assert not puppet.attempts


@pytest.mark.parametrize("is_native", [False, True])
async def test_calls_that_are_denied_while_the_turn_is_parked_count(is_native):
    async def play(attempt, host):
        call = ToolCall(attempt.id, "refund", {"order": 7})
        if is_native:
            host.emit(events.ToolStarted(call.id, "exec"))
            if (await host.check_tool(replace(call, name="exec"))).allowed:
                await host.approve(replace(PUSH, item_id=call.id))
        else:
            await host.call_tool(call)
        await anyio.lowlevel.checkpoint()

    async with worker(play, park=0, tools=[refund_tool([])], approve=DEFER) as host:
        turn, asked = await host.session("s").submit("go", max_tool_calls=3), 0
        async for _, event in turn.events():
            if isinstance(event, events.ApprovalRequested):
                assert (asked := asked + 1) <= 3
                await parked(host, turn)
                await host.answer(event.id, False)
        assert (asked, turn.result.error.kind) == (3, "budget")


async def test_a_native_call_that_is_approved_while_the_turn_is_parked_counts_once():
    async def play(attempt, host):
        for n in range(9):
            id = f"{attempt.id} {n}"
            host.emit(events.ToolStarted(id, "exec"))
            allowed = (await host.check_tool(ToolCall(id, "exec"))).allowed
            if allowed and await host.approve(replace(PUSH, item_id=id)):
                ran.append(id)
                host.emit(events.ToolFinished(id, "completed"))
            await anyio.lowlevel.checkpoint()

    ran = []
    async with worker(play, park=0, approve=DEFER) as host:
        turn = await host.session("s").submit("go", max_tool_calls=3)
        async for _, event in turn.events():
            if isinstance(event, events.ApprovalRequested):
                await parked(host, turn)
                await host.answer(event.id, True)
        assert (len(ran), turn.result.error.kind) == (3, "budget")
