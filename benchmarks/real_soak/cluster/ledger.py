"""What is known of a run on a cluster, beyond what is known of any run of submitted turns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.real_soak.durable.ledger import LAPSE, Fault, Ledger, Life, Story
from benchmarks.real_soak.durable.plan import Blow, Job

# For a worker that is back in touch to renew its lease, or to find that it has lost it.
RECOVERY_SECONDS = 2
# Less of a lease than this without PostgreSQL must do no harm, and so excuses nothing.
HARMLESS_SHARE = 0.5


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
        self.left_on_servers: list[str] = []
        self.told_to_temporal: set[str] = set()
        """The texts and keys that were found in Temporal's database."""

    def all_outages(self) -> list[Fault]:
        return [outage for outages in self.outages.values() for outage in outages]

    def faults_around(self, story: Story) -> Iterator[tuple[str, Fault]]:
        yield from super().faults_around(story)
        for server, outages in self.outages.items():
            yield from ((server, outage) for outage in outages)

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
