"""The figures as tables in Markdown."""

from collections.abc import Iterator

from benchmarks.cluster import costs, sizing
from benchmarks.cluster.costs import Figures
from benchmarks.cluster.dispatch import TARGET
from benchmarks.cluster.sizing import number
from benchmarks.cluster.worker import DELTAS_PER_SECOND
from benchmarks.real_soak.report import row

_USED = {
    "worker_cpu": "Worker's CPU, ms",
    "postgres_cpu": "PostgreSQL's CPU, ms",
    "temporal_cpu": "Temporal's CPU, ms",
    "transactions": "Transactions",
    "queries": "Queries",
    "wal_bytes": "Write-ahead log, bytes",
}
_OF_A_TURN = {
    **_USED,
    "codex_cpu": "Codex's CPU, ms",
    "stored_bytes": "Stored, bytes",
    "history_events": "History events",
    "history_bytes": "History, bytes",
}
_OF_A_SECOND = {
    **_USED,
    "worker_to_postgres": "Worker's open connections to PostgreSQL",
    "submitter_to_postgres": "Submitter's open connections to PostgreSQL",
    "worker_to_temporal": "Worker's open connections to Temporal",
}


def dispatch_table(cases: dict[str, Figures]) -> Iterator[str]:
    yield from _head("Dispatch", "Ours: median, p95", "Bare: median, p95", "Ratio", "Target", "Met")
    for name, case in cases.items():
        times = (
            f"{number(case[f'{who}_median'])} ms, {number(case[f'{who}_p95'])} ms"
            for who in ("ours", "bare")
        )
        met = "yes" if case["ratio"] <= TARGET else "**no**"
        yield row(name.capitalize(), *times, f"{case['ratio']:.2f}x", f"≤ {TARGET}x", met)


def cost_tables(found: dict[str, Figures]) -> Iterator[str]:
    turns = {"No-op harness": found["no-op turn"], "Real Codex": found["codex turn"]}
    yield from _table("For each turn", _OF_A_TURN, turns)
    states = {
        "Idle": found["idle"],
        f"{costs.PARKED} parked turns": found["parked"],
        f"{costs.STREAMING} turns of {DELTAS_PER_SECOND} deltas a second": found["streaming"],
    }
    yield from _table("In each second, with one worker", _OF_A_SECOND, states)
    yield from _head("Resident memory", "MiB")
    for what, kib in {
        "An idle worker": found["idle"]["worker_kib"],
        "Each running turn in it": found["streaming"]["worker_kib"],
        "A Codex child with one thread, and its guardian": found["threads"]["child_kib"],
        "Each further loaded thread": found["threads"]["thread_kib"],
    }.items():
        yield row(what, number(kib / 1024))


def sizing_tables(found: dict[str, Figures]) -> Iterator[str]:
    for load in sizing.LOADS:
        yield (
            f"\n{load.name}: each of {load.sessions:,} sessions starts a turn on Codex every "
            f"{load.period:g} s, which streams for {load.seconds:g} s."
        )
        yield from _head("Needs", "Amount", "Arithmetic")
        for line in sizing.work_out(found, load):
            yield row(line.what, number(line.value), line.arithmetic)


def _table(title: str, names: dict[str, str], columns: dict[str, Figures]) -> Iterator[str]:
    yield from _head(title, *columns)
    for name, label in names.items():
        yield row(label, *(number(figures[name]) for figures in columns.values()))


def _head(*titles: str) -> Iterator[str]:
    yield f"\n{row(*titles)}"
    yield "|---|" + "--:|" * (len(titles) - 1)
