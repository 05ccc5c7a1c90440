"""No session can stall or sink another on the same child."""

import anyio
import pytest

from faults.support import failure, open_host, text_of
from harness_codex.testing import FakeCodex, Gate, fault, partial, say, wait

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("faults", [[], [fault("deaf")]], ids=["stops", "ignores-interrupt"])
@pytest.mark.slow
async def test_a_session_that_times_out_takes_no_other_with_it(faults):
    gate = Gate()
    fake = FakeCodex(wait(gate), say("finished"), *faults, wait(Gate()), say("never"))
    async with open_host(fake, {"requestTimeoutSeconds": 2}) as host:
        neighbour = await host.session("a").start("hi")
        await gate.reached()
        assert (await failure(host.session("b").run("hi", timeout=0.5))).kind == "timeout"
        gate.open()
        assert (await neighbour.wait()).text == "finished"
    assert len(fake.launches) == 1


async def test_a_stream_that_is_not_read_holds_up_nobody_and_loses_nothing():
    gate, words = Gate(), "word " * 50_000
    fake = FakeCodex(partial(words), wait(gate), say("end"), say("mine"))
    async with open_host(fake) as host, host.session("a").stream("hi") as unread:
        await gate.reached()
        assert (await host.session("b").run("hi")).text == "mine"
        gate.open()
        seen = [event async for event in unread]
    assert text_of(seen) == words + "end"
    assert len(seen) < 25_000  # The waiting deltas were merged.


async def test_a_cancelled_caller_stops_its_own_turn_and_no_other():
    held, gate = Gate(), Gate()
    fake = FakeCodex(wait(gate), say("finished"), wait(held), say("never"))
    async with open_host(fake) as host:
        neighbour = await host.session("a").start("hi")
        await gate.reached()
        async with anyio.create_task_group() as group:
            group.start_soon(host.session("b").run, "hi")
            await held.reached()
            group.cancel_scope.cancel()
        (interrupt,) = await fake.received("turn/interrupt")
        gate.open()
        assert (await neighbour.wait()).text == "finished"
    assert interrupt["threadId"] == fake.turns[1].thread_id
