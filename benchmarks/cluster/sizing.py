"""Works out from the measured costs what many sessions need. It extrapolates; it is not a test."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.cluster.costs import STREAMING, Figures

KIB_IN_A_GIB = 2**20
DAY_SECONDS = 86_400


class Load(NamedTuple):
    """Each session starts a turn every `period` seconds, which streams for all its `seconds`."""

    name: str
    sessions: int
    period: float
    seconds: float


LOADS = (Load("Chat", 10_000, 60, 15), Load("All busy", 10_000, 60, 60))


class Line(NamedTuple):
    what: str
    value: float
    arithmetic: str


def work_out(costs: dict[str, Figures], load: Load) -> Iterator[Line]:
    """The turns run on real Codex, and a stream is priced as on the no-op harness.

    A busy worker stores deltas in fewer, larger batches. So a stream's price holds only for as many
    streams in a process as were measured. Each core of other work adds a process, since Python uses
    one core. Each process has one Codex child.
    """
    turn, idle, streaming = costs["codex turn"], costs["idle"], costs["streaming"]
    rate, running = load.sessions / load.period, load.sessions * load.seconds / load.period
    yield Line("Turns a second", rate, f"{load.sessions:,} / {load.period:g} s")
    yield Line("Running turns", running, f"{number(rate)} x {load.seconds:g} s")

    def line(what: str, name: str, unit: float = 1) -> Line:
        each, stream = turn[name] / unit, max(streaming[name] - idle[name], 0) / STREAMING / unit
        arithmetic = f"{number(rate)} x {number(each)} + {number(running)} x {number(stream)}"
        return Line(what, rate * each + running * stream, arithmetic)

    yield line("Workers' cores", "worker_cpu", 1000)
    workers = math.ceil(running / STREAMING + rate * (each := turn["worker_cpu"] / 1000))
    arithmetic = f"{number(running)} / {STREAMING} + {number(rate)} x {number(each)}"
    yield Line("Worker processes", workers, arithmetic)
    yield _memory("workers", workers, idle["worker_kib"], running, streaming["worker_kib"])
    yield _product("Codex's cores, without its streams and tools", rate, turn["codex_cpu"] / 1000)
    threads = costs["threads"]
    yield _memory("Codex", workers, threads["child_kib"], running, threads["thread_kib"])
    yield line("PostgreSQL's cores", "postgres_cpu", 1000)
    yield line("PostgreSQL's transactions a second", "transactions")
    yield _product("Workers' connections to PostgreSQL", workers, streaming["worker_to_postgres"])
    yield _product("Stored in a day, GiB", rate * DAY_SECONDS, turn["stored_bytes"], 2**30)
    yield line("Temporal's cores", "temporal_cpu", 1000)
    yield _product("History events a second", rate, turn["history_events"])


def _product(what: str, count: float, each: float, unit: float = 1) -> Line:
    arithmetic = f"{number(count)} x {number(each)}{' B' if unit > 1 else ''}"
    return Line(what, count * each / unit, arithmetic)


def _memory(whose: str, processes: int, base: float, running: float, each: float) -> Line:
    parts = ((processes, base), (running, each))
    arithmetic = " + ".join(f"{number(count)} x {number(kib / 1024)} MiB" for count, kib in parts)
    total = sum(count * kib for count, kib in parts) / KIB_IN_A_GIB
    return Line(f"Memory of {whose}, GiB", total, arithmetic)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
