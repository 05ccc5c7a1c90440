"""Workers that die, freeze or are cut off, at the default timings."""

import time

import psycopg
import pytest

from cluster.machine import until
from cluster.support import (
    MARKS,
    TAKEOVER_SECONDS,
    crashed,
    ran_on,
    restarts,
    seconds_since,
    stop,
    whole_log,
)
from harness_host.testing import Gate, call, wait

pytestmark = MARKS


def has_ended(url, turn):
    """Asks the database, since a reader of the turn would itself end an abandoned one."""
    with psycopg.connect(url) as connection:
        query = "SELECT 1 FROM harness_host.turns WHERE id = %s AND state = 'ended'"
        return connection.execute(query, [turn.id]).fetchone()


@pytest.mark.parametrize(
    ("engine", "death"), [("temporal", "kill"), ("temporal", "power-off"), ("postgres", "kill")]
)
async def test_a_dead_workers_turns_end_or_run_again_with_nobody_watching(
    service, postgres_url, death
):
    doomed = await service.worker("doomed")
    acted = await service.submit_ticking("acted", "Tick", wait(Gate()))
    unbegun = await service.submit_held("unbegun", "First", "doomed", call("mark", name="first"))
    behind = await service.submit("unbegun", "Second", call("mark", name="second"))
    # The host knows when `embedded` acts, so its turn is safe to repeat even after its prompt.
    thinking, gate = await service.submit_gated("thinking", "Think", runtime="embedded")
    (service.shared / "hold-unbegun-heir").touch()
    heir = await service.worker("heir")

    died = time.time()
    doomed.kill() if death == "kill" else service.machine("doomed").power_off()
    await until(lambda: has_ended(postgres_url, acted))
    await until(lambda: service.is_held("unbegun", "heir"))
    await gate.reached(2)
    assert seconds_since(died) < TAKEOVER_SECONDS

    service.release()
    gate.open()
    await crashed(acted)
    for turn in (unbegun, behind, thinking):
        await ran_on(heir, turn)
    assert service.ledger() == [("first", "heir"), ("second", "heir")]
    logs = [await whole_log(turn) for turn in (acted, unbegun, behind, thinking)]
    assert restarts(logs[0]) == restarts(logs[2]) == 0
    assert restarts(logs[3]) == 1
    assert sum(not request.tool_results for request in service.requests_for("Tick")) == 1
    assert service.machine("doomed").processes() == []
    assert (await ran_on(heir, await service.submit("acted", "Go on"))).thread == "rebuilt"


FAULTS = {
    "worker-frozen": lambda machine, worker: worker.freeze(),
    "machine-frozen": lambda machine, worker: machine.freeze(),
    "cut-off": lambda machine, worker: machine.cut("postgres", "temporal"),
    "cut-off-from-postgres": lambda machine, worker: machine.cut("postgres"),
}


@pytest.mark.parametrize(
    ("engine", "fault"), [*(("temporal", fault) for fault in FAULTS), ("postgres", "worker-frozen")]
)
async def test_a_worker_that_returns_writes_nothing_and_runs_nothing_more(service, fault):
    absent, machine = await service.worker("absent"), service.machine("absent")
    later = Gate()
    acted = await service.submit_ticking("acted", "Tick", wait(later), call("mark", name="late"))
    unbegun = await service.submit_held("unbegun", "Begin", "absent", call("mark", name="begun"))
    thinking, gate = await service.submit_gated(
        "thinking", "Think", call("mark", name="thought"), runtime="embedded"
    )
    turns = (acted, unbegun, thinking)
    heir = await service.worker("heir")

    left = time.time()
    FAULTS[fault](machine, absent)
    await crashed(acted)
    taken_over, ticks = time.time(), service.ticks()
    assert taken_over - left < TAKEOVER_SECONDS
    if fault != "machine-frozen":
        assert ticks[-1] > left + 1, "the loop should have outlived the fault, for a while"
    await ran_on(heir, unbegun)
    await gate.reached(2)
    gate.open()
    await ran_on(heir, thinking)
    await stop(heir)
    assert service.ticks() == ticks

    async def everything():
        sessions = [service.host.session(key) for key in ("acted", "unbegun", "thinking")]
        return (
            [await whole_log(await service.host.turn(turn.id)) for turn in turns],
            [await session.transcript() for session in sessions],
            [len(service.requests_for(prompt)) for prompt in ("Tick", "Begin", "Think")],
        )

    before = await everything()
    later.open()  # All that its turns were waiting for is there when it returns.
    service.release()
    returned = time.time()
    machine.mend()
    machine.thaw()
    await ran_on(absent, await service.submit("new", "Hello", call("mark", name="new")))
    assert await everything() == before
    # Its own thread of that session has a turn which the others saw end otherwise.
    await ran_on(absent, await service.submit("unbegun", "Again"))
    assert service.requests_for("Again")[-1].texts == ["Begin", "Answer to Begin", "Again"]
    await stop(absent)

    assert service.ledger() == [("begun", "heir"), ("thought", "heir"), ("new", "absent")]
    assert [absent.news("ended", turnId=turn.id, status="completed") for turn in turns] == [[]] * 3
    if fault == "machine-frozen":  # Its guardian wakes with the loop, and cannot be ahead of it.
        assert service.ticks()[-1] < returned + 2
    else:
        assert service.ticks() == ticks
