"""Reads what a worker and the servers have used, from the kernel and from the servers."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

import psutil
from temporalio.client import Client

from benchmarks.cluster.bench import Bench
from benchmarks.servers import SESSION_WORKFLOW

Reading = Counter[str]

# A transaction ends with COMMIT, or is one message that starts with SET LOCAL. The server does not
# count a prepared BEGIN. A transaction's settings do not count as queries.
_STATEMENTS = """
    SELECT coalesce(sum(calls) FILTER (WHERE query ~ '^(COMMIT|SET LOCAL)'), 0),
        coalesce(sum(calls) FILTER (WHERE query !~ '^(BEGIN|SET|SELECT set_|COMMIT|ROLLBACK)'), 0),
        coalesce(sum(wal_bytes), 0)
    FROM pg_stat_statements JOIN pg_database ON oid = dbid WHERE datname = '{}'
"""
_STORED = """
    SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relkind = 'r' AND relnamespace = 'harness_host'::regnamespace
"""


def read(bench: Bench) -> Reading:
    """Totals that only rise. CPU time is in milliseconds."""
    postgres, worker = bench.servers.postgres, bench.worker.process
    [(transactions, queries, wal)] = postgres.sql(_STATEMENTS.format(bench.name))
    return Counter(
        seconds=time.monotonic(),
        worker_cpu=1000 * sum(worker.cpu_times()[:2]),
        codex_cpu=_cpu(worker.children(recursive=True)),
        postgres_cpu=_cpu(_tree(postgres.process.pid)),
        temporal_cpu=_cpu(_tree(bench.servers.temporal.process.pid)),
        transactions=int(transactions),
        queries=int(queries),
        wal_bytes=int(wal),
    )


def since(bench: Bench, before: Reading) -> Reading:
    (used := read(bench)).subtract(before)
    if not used["transactions"]:  # Even an idle worker renews its lease.
        raise RuntimeError("no transaction was counted, so the store's statements have changed")
    return used


def stored_bytes(bench: Bench) -> int:
    """The size of the store's tables and indexes, without the dead rows that a vacuum frees."""
    bench.servers.postgres.sql("VACUUM FULL", bench.name)
    return int(bench.servers.postgres.sql(_STORED, bench.name)[0][0])


async def history(bench: Bench, began: datetime) -> Reading:
    """The events and bytes in the histories of the sessions' workflows that began since then."""
    client, total = await Client.connect(bench.servers.temporal.address), Counter()
    query = f"WorkflowType = '{SESSION_WORKFLOW}' AND StartTime > '{began.isoformat()}'"
    async for workflow in client.list_workflows(query):
        handle = client.get_workflow_handle(workflow.id, run_id=workflow.run_id)
        info = (await handle.describe()).raw_info
        total.update(history_events=info.history_length, history_bytes=info.history_size_bytes)
    return total


def connections(process: psutil.Process, port: int) -> int:
    return sum(link.raddr[1:] == (port,) for link in process.net_connections("tcp"))


def memory_kib(processes: Iterable[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 1024


def _tree(pid: int) -> list[psutil.Process]:
    return [root := psutil.Process(pid), *root.children(recursive=True)]


def _cpu(processes: Iterable[psutil.Process]) -> float:
    """With that of their children that have ended."""
    seconds = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return 1000 * seconds
