"""Workers that die, freeze or are cut off, at the default timings."""

import time

import psycopg
import pytest

from cluster.machine import until
from cluster.support import (
    MARKS,
    TAKEOVER_SECONDS,
    conversation,
    crashed,
    next_request,
    ran_on,
    restarts,
    stop,
    whole_log,
)
from harness_host.testing import Gate, call, wait

pytestmark = MARKS

LEASE_SECONDS = 10

FAULTS = {
    "killed": lambda machine, worker: worker.kill(),
    "powered-off": lambda machine, worker: machine.power_off(),
    "worker-frozen": lambda machine, worker: worker.freeze(),
    "machine-frozen": lambda machine, worker: machine.freeze(),
    "cut-off": lambda machine, worker: machine.cut("postgres", "temporal"),
    "cut-off-from-postgres": lambda machine, worker: machine.cut("postgres"),
}


class Takeover:
    """The machine `lost` has a turn of each kind when a fault strikes it, and `heir` is idle."""

    _GOING_ON = ("unbegun", "thinking", "waiting")

    def __init__(self, service):
        self._service, self.machine = service, service.machine("lost")
        self.later = Gate()
        """Keeps the turn that has acted from its next call."""

    async def begin(self):
        service = self._service
        self.lost = await service.worker("lost")
        self.acted = await service.submit_ticking(
            "acted", "Tick", wait(self.later), call("mark", name="late")
        )
        self.unbegun = await service.submit_held("unbegun", "Go", "lost", call("mark", name="go"))
        self.behind = await service.submit("unbegun", "Next", call("mark", name="next"))
        # The host knows when `embedded` acts, so its turn is safe to repeat even after its prompt.
        self.thinking, self._thought = await service.submit_gated(
            "thinking", "Think", call("mark", name="thought"), runtime="embedded"
        )
        self.waiting = await service.submit("waiting", "Refund", call("refund", order=7))
        self._request = await next_request(self.waiting)
        self.turns = (self.acted, self.unbegun, self.behind, self.thinking, self.waiting)
        for session in self._GOING_ON:
            service.hold(session, "heir")
        self.heir = await service.worker("heir")

    async def strike(self, fault):
        """Cause the fault, and wait for the rule to be applied, with no reader on any turn.

        `ticks` then has the command's ticks up to when its turn had ended.
        """
        service, self.struck = self._service, time.time()
        FAULTS[fault](self.machine, self.lost)
        assert await service.host.answer(self._request.id, True)  # It is sent to the lost worker.
        await until(lambda: has_ended(service.cluster.config["store"]["url"], self.acted))
        self.ticks = service.ticks()
        await until(lambda: all(service.is_held(session, "heir") for session in self._GOING_ON))
        print(f"The takeover took {(seconds := time.time() - self.struck):.1f} s.")
        assert seconds < TAKEOVER_SECONDS

    async def finish(self):
        service = self._service
        await crashed(self.acted)
        service.release("heir")
        for turn in (self.unbegun, self.behind, self.waiting):
            await ran_on(self.heir, turn)
        await self._thought.reached(2)
        self._thought.open()
        await ran_on(self.heir, self.thinking)
        marks = service.ledger()
        marks.remove(("refund-7", "heir"))
        assert marks == [("go", "heir"), ("next", "heir"), ("thought", "heir")]
        logs = [await whole_log(turn) for turn in (self.acted, self.behind, self.thinking)]
        assert list(map(restarts, logs)) == [0, 0, 1]
        assert sum(not request.tool_results for request in service.requests_for("Tick")) == 1
        assert service.ticks() == self.ticks

    async def traces(self):
        """All that the turns have left in the store, at the model and through their tools."""
        service, host = self._service, self._service.host
        return (
            [await whole_log(await host.turn(turn.id)) for turn in self.turns],
            [await host.session(key).transcript() for key in ("acted", *self._GOING_ON)],
            [each.texts for each in service.model.requests if each.prompt != "Hello"],
            service.ledger(),
        )


def has_ended(url, turn):
    """Asks the database, since a reader of the turn would itself end an abandoned one."""
    with psycopg.connect(url) as connection:
        query = "SELECT 1 FROM harness_host.turns WHERE id = %s AND state = 'ended'"
        return connection.execute(query, [turn.id]).fetchone()


@pytest.fixture
async def takeover(service):
    await (takeover := Takeover(service)).begin()
    return takeover


@pytest.mark.parametrize(
    ("engine", "fault"),
    [("temporal", "killed"), ("temporal", "powered-off"), ("postgres", "killed")],
)
async def test_a_dead_workers_turns_end_or_run_again_by_the_rule(service, takeover, fault):
    await takeover.strike(fault)
    await takeover.finish()
    assert takeover.machine.processes() == []
    result = await ran_on(takeover.heir, await service.submit("acted", "Go on"))
    assert (result.thread, service.model.requests[-1].texts.count("Tick")) == ("rebuilt", 1)


@pytest.mark.parametrize(
    ("engine", "fault"),
    [
        ("temporal", "worker-frozen"),
        ("temporal", "machine-frozen"),
        ("temporal", "cut-off"),
        ("temporal", "cut-off-from-postgres"),
        ("postgres", "worker-frozen"),
    ],
)
async def test_a_worker_that_returns_writes_nothing_and_runs_nothing_more(service, takeover, fault):
    await takeover.strike(fault)
    if fault != "machine-frozen":
        assert takeover.ticks[-1] > takeover.struck + 1, "the fault alone has stopped the command"
    await takeover.finish()
    await stop(takeover.heir)
    traces = await takeover.traces()

    takeover.later.open()  # All that its turns were waiting for is there when it returns.
    service.release("lost")
    returned = time.time()
    takeover.machine.mend()
    takeover.machine.thaw()
    await ran_on(takeover.lost, await service.submit("new", "Hello"))
    assert await takeover.traces() == traces

    await ran_on(takeover.lost, await service.submit("unbegun", "Again"))
    assert service.model.requests[-1].texts == conversation("Go", "Next", "Again")
    await stop(takeover.lost)
    assert service.ledger() == traces[-1]
    # These lines come from an `agent_end` hook.
    assert [ended["session"] for ended in takeover.lost.news("ended")] == ["new", "unbegun"]
    if fault == "machine-frozen":  # The guardian wakes with the command, and not ahead of it.
        assert service.ticks()[-1] < returned + 2
    else:
        assert service.ticks() == takeover.ticks


async def test_new_turns_go_round_a_worker_that_reaches_only_temporal(service):
    await service.worker("lost")
    await service.worker("heir")
    service.machine("lost").cut("postgres")
    keys, began = [f"s{number}" for number in range(4)], time.time()
    for key in keys:
        service.hold(key, "heir")
        await service.submit(key, "Hello")
    await until(lambda: all(service.is_held(key, "heir") for key in keys))
    assert time.time() - began < LEASE_SECONDS
