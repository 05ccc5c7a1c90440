"""Whatever a harness reorders, repeats or leaves out, every turn ends exactly once."""

from contextlib import suppress

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from harness_host import Host, HostError, events, tool

TURN = [
    "event('reasoning_delta', itemId='r', text='hm')",
    "event('tool_started', itemId='t', name='exec')",
    "event('tool_output', itemId='t', text='out')",
    "event('tool_finished', itemId='t')",
    "{'id': attempt, 'method': 'tool/call',"
    " 'params': {'attemptId': attempt, 'call': {'id': 'c', 'name': 'count'}}}",
    "event('text_delta', itemId='m', text=attempt)",
    "event('message', itemId='m', text=attempt)",
    "event('usage', inputTokens=1)",
    "{'id': id, 'result': {}}",
]
BROKEN = "event('message', itemId='m', text=None)"
EXTRAS = [
    "event('message_discarded', itemId='m')",
    BROKEN,
    "{'id': id, 'result': {'status': 'interrupted'}}",
    "b'noise\\n'",
]
DISORDERS = st.permutations(TURN) | st.lists(st.sampled_from(TURN + EXTRAS), max_size=14)


async def run(host, lines, batched):
    calls = []

    @tool
    async def count() -> None:
        """Count."""
        calls.append(1)

    sends = [", ".join(lines)] if batched else lines
    prompt = "".join(f"write({send})\n" for send in sends)
    prompt += "interrupted.wait(); end(status='interrupted')" if BROKEN in lines else "forget()"
    seen = []
    with anyio.fail_after(20), suppress(HostError):
        async with host.stream(prompt, tools=[count]) as turn:
            async for event in turn:
                seen.append(event)
    return seen, len(calls), turn


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_every_turn_ends_exactly_once(puppet, backend):
    @seed(1)
    @settings(
        max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(DISORDERS, st.booleans())
    def check(lines, batched):
        seen, calls, turn = portal.call(run, host, lines, batched)
        ends = [event for event in seen if isinstance(event, events.TurnEnded)]
        assert ends == seen[-1:] == [events.TurnEnded(turn.result)]
        started = [e.item_id for e in seen if isinstance(e, events.ToolStarted)]
        finished = [e.item_id for e in seen if isinstance(e, events.ToolFinished)]
        assert sorted(started) == sorted(finished) == sorted(set(started))
        assert calls <= 1
        own_id = puppet.params("turn/run")[-1]["attemptId"]
        assert turn.result.text.replace(own_id, "") == ""

    config = puppet.config({"hostTools": True, "turnsPerChild": 2}, probeSeconds=0.02)
    with start_blocking_portal(backend) as portal:  # noqa: SIM117
        with portal.wrap_async_context_manager(Host(config)) as host:
            check()
