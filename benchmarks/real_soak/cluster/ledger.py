"""What is known of a run on a cluster, beyond what is known of any run of submitted turns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.ledger import LAPSE, Fault, Ledger, Life, Story
from benchmarks.real_soak.durable.plan import Blow, Job

# For a worker that is back in touch to renew its lease, or to find that it has lost it.
RECOVERY_SECONDS = 2
# Less of a lease than this without PostgreSQL must do no harm, and so excuses nothing.
HARMLESS_SHARE = 0.5
WAKING_SECONDS = 1


class Size(NamedTuple):
    """What a process holds at one moment."""

    descriptors: int
    threads: int
    memory_mib: float


class ClusterLedger(Ledger):
    """Adds the planned `blows`, the servers' outages and the evidence of leaks."""

    def __init__(self, plan: list[list[Job]], blows: list[Blow], lease: float) -> None:
        super().__init__(plan)
        self.blows, self.lease = blows, lease
        self.outages: dict[str, list[Fault]] = {"postgres": [], "temporal": []}
        self.sizes: dict[str, list[Size]] = defaultdict(list)
        """For each process, samples that were taken at a steady rate."""
        self.first_submits: dict[str, float] = {}
        self.left_on_servers: list[str] = []
        self.told_to_temporal: set[str] = set()
        """The texts and keys that were found in Temporal's database."""
        self.last_steps: set[str] = set()
        """The calls of host tools that went on to their next `await` as their worker woke."""

    def all_outages(self) -> list[Fault]:
        return [outage for outages in self.outages.values() for outage in outages]

    def long_outages(self) -> list[Fault]:
        """Those of PostgreSQL that a call need not outlast."""
        merged = _merged(self.outages["postgres"])
        return [outage for outage in merged if outage.seconds > HARMLESS_SHARE * self.lease]

    def faults_around(self, story: Story) -> Iterator[tuple[str, Fault]]:
        yield from super().faults_around(story)
        for server, outages in self.outages.items():
            yield from ((server, outage) for outage in outages)

    def add(self, sender: str, record: records.AnyRecord) -> None:
        super().add(sender, record)
        if isinstance(record, records.Submitted):
            self.first_submits.setdefault(sender, record.at)

    def add_mark(self, call_id: str, tick: int, at: float) -> None:
        """Nothing can keep a host tool that is under way from one step as its worker wakes.

        So that step is counted apart. It is never a call's start, and a call has at most one.
        """
        story = self.story_of(call_id)
        is_native = any(call.id == call_id and call.is_native for call in story.job.calls)
        freezes = (f for run in story.runs for f in run.worker.faults if f.kind == "freeze")
        is_waking = any(
            f.at < story.end < at and abs(at - f.until) < WAKING_SECONDS for f in freezes
        )
        if is_waking and tick > 0 and not is_native and call_id not in self.last_steps:
            self.last_steps.add(call_id)
        else:
            super().add_mark(call_id, tick, at)

    def add_lapses(self) -> None:
        """Once the run is over, work out when each worker may have lost its lease."""
        for life in self.lives.values():
            life.faults += list(self._lapses_of(life))

    def _lapses_of(self, life: Life) -> Iterator[Fault]:
        own = (f for f in life.faults if f.kind == "freeze" or "postgres" in f.kind)
        for silence in _merged([*own, *self.outages["postgres"]]):
            # A worker that is closing does not wait for the store, and leaves as if it had died.
            was_closing = life.ending and silence.overlaps(
                Fault("closing", life.closes_at, life.ending.until)
            )
            if was_closing or silence.seconds > HARMLESS_SHARE * self.lease:
                yield Fault(LAPSE, silence.at, silence.until + RECOVERY_SECONDS)


def _merged(faults: Iterable[Fault]) -> list[Fault]:
    """Faults with no time to recover between them count as one."""
    merged: list[Fault] = []
    for fault in sorted(faults, key=lambda each: each.at):
        if merged and fault.at < merged[-1].until + RECOVERY_SECONDS:
            merged[-1].until = max(merged[-1].until, fault.until)
        else:
            merged.append(Fault("silence", fault.at, fault.until))
    return merged
