"""The checks that a cluster adds to those of submitted turns."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from benchmarks.real_soak.cluster.ledger import RECOVERY_SECONDS, ClusterLedger, Size
from benchmarks.real_soak.durable.checks import JOB_CHECKS, RUN_CHECKS, Checks, slow_drain
from benchmarks.real_soak.durable.clients import RESTLESS
from benchmarks.real_soak.durable.ledger import Fault, Story
from benchmarks.real_soak.durable.supervisor import SUBMITTERS

# A process that was sampled less often than this was still warming up.
FEWEST_SAMPLES = 40
SLACK = Size(descriptors=16, threads=16, memory_mib=32)


def is_silent_once_lost(ledger: ClusterLedger, story: Story) -> Iterator[str]:
    """A worker that is out of touch can still reach the model, which hears of it if it runs on."""
    was_lost = any(run.lost_at < story.end for run in story.runs)
    if was_lost and story.outcome != "interrupted" and story.requests:
        late = story.requests[-1].at - story.end
        if late > 0:
            yield f"the model was asked {late:.2f} s after the turn's end"


def waits_only_for_an_outage(ledger: ClusterLedger) -> Iterator[str]:
    outages, first_runs = ledger.all_outages(), {}
    for run in (run for story in ledger.submitted() for run in story.runs):
        first_runs[run.worker.name] = min(run.at, first_runs.get(run.worker.name, math.inf))
    for sender, error in ledger.lockouts:
        if first_runs.get(sender, math.inf) < error.at:
            yield f"at {error.at:.3f}, {sender} stopped working: {error.message}"
        elif not any(
            f.at < error.at < f.until + RECOVERY_SECONDS for f in _excuses(ledger, sender)
        ):
            yield f"at {error.at:.3f}, with no outage to excuse it, {sender} got: {error.message}"
    for life in ledger.lives.values():
        yield from slow_drain(life, [*outages, *(f for f in life.faults if f.kind != "drain")])


def _excuses(ledger: ClusterLedger, sender: str) -> list[Fault]:
    """A host bears with a short outage only of a server that it has reached before."""
    if sender in ledger.lives:
        return [*ledger.all_outages(), *ledger.lives[sender].faults]
    if sender == RESTLESS:  # Every few seconds, it opens a new host.
        return ledger.outages["postgres"]
    began = ledger.first_submits.get(sender, math.inf if sender in SUBMITTERS else 0)
    return [*ledger.long_outages(), *(o for o in ledger.outages["temporal"] if o.at < began)]


def growths(ledger: ClusterLedger) -> Iterator[tuple[str, Size]]:
    for name, sizes in ledger.sizes.items():
        if len(sizes) >= FEWEST_SAMPLES:
            yield name, Size(*map(_steady_growth, zip(*sizes, strict=True)))


def _steady_growth(samples: Sequence[float]) -> float:
    """The growth from the second quarter to the last, at the pace of the slower of its two steps.

    What a process holds rises and falls with its work, so each quarter counts with its least. A
    single step is no leak: a host loads Temporal's client, for one, only when it first needs it.
    """
    count = len(samples) // 4
    second, third, last = (min(samples[n * count : (n + 1) * count]) for n in (1, 2, 3))
    return 2 * min(third - second, last - third)


def does_not_leak(ledger: ClusterLedger) -> Iterator[str]:
    yield from ledger.left_on_servers
    for name, growth in growths(ledger):
        for what, grown, slack in zip(Size._fields, growth, SLACK, strict=True):
            if grown > slack:
                yield f"{name} grew by {grown:.0f} in {what}"


def tells_temporal_nothing(ledger: ClusterLedger) -> Iterator[str]:
    if texts := sorted(ledger.told_to_temporal):
        yield f"Temporal's database holds {len(texts)} private texts, such as {texts[0]}"


def deals_its_faults(ledger: ClusterLedger) -> Iterator[str]:
    for kind, count in (Counter(blow.kind for blow in ledger.blows) - ledger.dealt).items():
        yield f"{count} faults of the kind {kind!r} were never dealt"


CHECKS = Checks(
    {**JOB_CHECKS, "A worker that lost a turn does not ask the model": is_silent_once_lost},
    {
        "Only an outage fails a call or prolongs a drain": waits_only_for_an_outage,
        "Nothing piles up in a process or a server": does_not_leak,
        "Temporal is told no text and no key": tells_temporal_nothing,
        "Every planned fault is dealt": deals_its_faults,
        **RUN_CHECKS,
    },
)
