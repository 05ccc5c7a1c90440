"""Our dispatch beside a bare Temporal activity, on the same server, in turns.

Each sample runs from just before the call that submits, until the work begins in a worker process.
Ours has two such moments: when the activity reaches the host, and when the harness has the attempt.
"""

import os
import statistics
import time

import anyio
from temporalio.client import Client

from benchmarks.cluster import bare
from benchmarks.cluster.bench import Bench, Worker, open_worker
from benchmarks.cluster.costs import Figures
from harness_host import Session

TARGET = 1.5
STAGES = ("the activity starts", "the harness runs")
WARM_UP = 5
SETTLE_SECONDS = 0.15  # So that no sample pays for what follows the end of the one before.


async def measure(bench: Bench, samples: int) -> dict[str, Figures]:
    """A new session starts a workflow, and a warm one signals the one that is running."""
    address = bench.servers.temporal.address
    async with open_worker(bench.servers, "bare", address) as other:
        client, warm = await Client.connect(address), bench.new_session()
        contestants = {
            ("new", "ours"): lambda: _ours(bench, bench.new_session()),
            ("new", "bare"): lambda: _bare(client, other, os.urandom(8).hex()),
            ("warm", "ours"): lambda: _ours(bench, warm),
            ("warm", "bare"): lambda: _bare(client, other, "warm"),
        }
        times = {name: [] for name in contestants}
        for _ in range(WARM_UP + samples):
            for name, take_sample in contestants.items():
                times[name].append([1000 * seconds for seconds in await take_sample()])
                await anyio.sleep(SETTLE_SECONDS)
    return {
        f"{case} session, until {stage}": _compare(
            [sample[n] for sample in times[case, "ours"][WARM_UP:]],
            [sample[0] for sample in times[case, "bare"][WARM_UP:]],
        )
        for n, stage in enumerate(STAGES)
        for case in ("new", "warm")
    }


def _compare(ours: list[float], bare: list[float]) -> Figures:
    figures = {"ratio": statistics.median(ours) / statistics.median(bare)}
    for who, taken in (("ours", ours), ("bare", bare)):
        figures[f"{who}_median"] = statistics.median(taken)
        figures[f"{who}_p95"] = statistics.quantiles(taken, n=20, method="inclusive")[-1]
    return figures


async def _ours(bench: Bench, session: Session) -> list[float]:
    began = time.monotonic()
    turn = await session.submit("start")
    started = await bench.worker.next_start()
    await turn.wait()
    return [at - began for at in started]


async def _bare(client: Client, worker: Worker, id: str) -> list[float]:
    began = time.monotonic()
    await bare.submit(client, id)
    return [at - began for at in await worker.next_start()]
