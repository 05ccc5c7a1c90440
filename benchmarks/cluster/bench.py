"""The servers, and the worker processes, that the measurements run on."""

import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
import psutil
from anyio.streams.buffered import BufferedByteReceiveStream

from benchmarks.cluster.worker import PLUGIN
from benchmarks.real_soak.supervisor import bare_environment
from benchmarks.servers import Postgres, Temporal
from harness_host import Host
from harness_host.testing import ScriptedModel
from tests import programs

NO_OP, CODEX = "nowhere/no-op", "local/gpt-5.5"
PARK_SECONDS = 1
PATIENCE_SECONDS = 60


class Servers(NamedTuple):
    postgres: Postgres
    temporal: Temporal
    model: ScriptedModel
    folder: Path


@contextmanager
def open_servers(folder: Path) -> Iterator[Servers]:
    """Both servers flush each commit to the disk, as they would in production."""
    with (
        Postgres(fsync="on", shared_preload_libraries="pg_stat_statements") as postgres,
        Temporal("--sqlite-pragma", "synchronous=FULL") as temporal,
        ScriptedModel() as model,
    ):
        postgres.sql("CREATE EXTENSION pg_stat_statements")
        (folder / "home").mkdir()
        yield Servers(postgres, temporal, model, folder)


class Worker(NamedTuple):
    process: psutil.Process
    lines: BufferedByteReceiveStream

    async def next_start(self) -> list[float]:
        """When each stage of its next work began, by `time.monotonic`, which processes share."""
        with anyio.fail_after(PATIENCE_SECONDS):
            return list(map(float, (await self.lines.receive_until(b"\n", 100)).split()))


@asynccontextmanager
async def open_worker(servers: Servers, module: str, *arguments: str) -> AsyncIterator[Worker]:
    """Run a module of this package, with a bare environment. Leaving kills it."""
    async with await anyio.open_process(
        [sys.executable, "-m", f"{__package__}.{module}", *arguments],
        stdin=subprocess.DEVNULL,
        stderr=None,
        cwd=programs.ROOT,
        env=bare_environment(servers.folder),
    ) as process:
        try:
            yield Worker(psutil.Process(process.pid), BufferedByteReceiveStream(process.stdout))
        finally:
            if process.returncode is None:
                process.kill()


class Bench(NamedTuple):
    """A database and a task queue, both called `name`, with one worker and a host to submit to."""

    servers: Servers
    name: str
    worker: Worker
    host: Host

    def new_session(self, model: str = NO_OP):
        return self.host.session(os.urandom(8).hex(), model=model, workspace=self.servers.folder)


@asynccontextmanager
async def open_bench(servers: Servers, name: str) -> AsyncIterator[Bench]:
    servers.postgres.sql(f"CREATE DATABASE {name}")
    config = servers.model.config("codex", programs.codex())
    config["models"]["providers"]["nowhere"] = {"agentRuntime": {"id": PLUGIN.id}}
    config["agents"]["defaults"]["parkSeconds"] = PARK_SECONDS
    config["store"] = {"url": servers.postgres.url(name)}
    config["engine"] = {"temporal": {"address": servers.temporal.address, "taskQueue": name}}
    (path := servers.folder / f"{name}.json").write_text(json.dumps(config))
    async with (
        open_worker(servers, "worker", str(path)) as worker,
        Host(config, state_dir=servers.folder / "submitter", plugins=[PLUGIN]) as host,
    ):
        yield Bench(servers, name, worker, host)
