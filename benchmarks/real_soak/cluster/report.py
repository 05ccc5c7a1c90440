"""The figures that a cluster adds to those of submitted turns."""

import statistics
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.real_soak.cluster.checks import growths
from benchmarks.real_soak.cluster.ledger import ClusterLedger, Size
from benchmarks.real_soak.durable import report
from benchmarks.real_soak.durable.ledger import Fault


def figures(ledger: ClusterLedger) -> Iterator[str]:
    """The lines of a summary in Markdown."""
    yield from report.figures(ledger)
    places = (
        [run.worker.place for story in stories for run in story.runs] for stories in ledger.sessions
    )
    moves = sum(here != there for own in places for here, there in pairwise(own))
    results = (story.result for story in ledger.submitted() if story.result)
    yield (
        f"Moves of a session to another machine: {moves}. "
        f"Threads rebuilt: {sum(result.thread == 'rebuilt' for result in results)}. "
        f"Model requests: {sum(len(story.requests) for story in ledger.submitted())}. "
        f"Host tools that took one step as their worker woke: {len(ledger.last_steps)}."
    )
    if waits := list(_waits_after_a_kill(ledger)):
        yield (
            "From a kill until a turn ended as crashed, if both servers stayed up: "
            f"{statistics.median(waits):.1f} s in the median and {max(waits):.1f} s at most, of "
            f"{len(waits)} turns."
        )
    for server, outages in ledger.outages.items():
        yield f"Outages of {server}: {', '.join(f'{o.seconds:.1f} s' for o in outages) or 'none'}."
    if grown := [growth for _, growth in growths(ledger)]:
        most = Size(*map(max, zip(*grown, strict=True)))
        yield (
            f"Most steady growth in any of {len(grown)} long-lived processes: {most.descriptors} "
            f"descriptors, {most.threads} threads, {most.memory_mib:.1f} MiB."
        )


def _waits_after_a_kill(ledger: ClusterLedger) -> Iterator[float]:
    for story in ledger.submitted():
        if story.outcome == "crashed" and story.runs:
            run = story.runs[-1]
            if run.lost_at == run.worker.first("kill") < story.end:
                wait = Fault("wait", run.lost_at, story.end)
                if not any(map(wait.overlaps, ledger.all_outages())):
                    yield wait.seconds
