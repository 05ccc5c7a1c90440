"""Our dispatch beside a bare Temporal activity, on the same server, in turns.

Each sample runs from just before the call that submits, until the work begins in a worker process.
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
                times[name].append(1000 * await take_sample())
                await anyio.sleep(SETTLE_SECONDS)
    cases: dict[str, Figures] = {"new": {}, "warm": {}}
    for (case, who), taken in times.items():
        cases[case][f"{who}_median"] = statistics.median(taken[WARM_UP:])
        cases[case][f"{who}_p95"] = statistics.quantiles(taken[WARM_UP:], n=20, method="inclusive")[
            -1
        ]
    for figures in cases.values():
        figures["ratio"] = figures["ours_median"] / figures["bare_median"]
    return cases


async def _ours(bench: Bench, session: Session) -> float:
    began = time.monotonic()
    turn = await session.submit("start")
    started = await bench.worker.next_start()
    await turn.wait()
    return started - began


async def _bare(client: Client, worker: Worker, id: str) -> float:
    began = time.monotonic()
    await bare.submit(client, id)
    return await worker.next_start() - began
