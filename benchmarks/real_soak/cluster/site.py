"""The servers and the machines that the soak runs on."""

import re
import signal
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import anyio
from temporalio.client import Client, WorkflowExecutionStatus

from benchmarks.real_soak.words import PATTERN
from benchmarks.servers import PASSWORD, SESSION_WORKFLOW, Postgres, Server, Temporal
from harness_host.testing import ScriptedModel
from harness_protocol import run_in_thread
from tests.cluster.machine import Machine

CRASH_SIGNALS = {"postgres": signal.SIGQUIT, "temporal": signal.SIGKILL}
# Prompts, results and answers; the sessions' keys; the model's key; the database's password.
PRIVATE = "|".join([PATTERN, r"session-\d+", ScriptedModel.api_key, PASSWORD])
_LEFT_IN_POSTGRES = {
    "connections": """SELECT count(*) FROM pg_stat_activity
        WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()""",
    "live hosts": "SELECT count(*) FROM harness_host.live_hosts",
}


class Site:
    """PostgreSQL, Temporal and some machines, all of which reach the servers and the model."""

    def __init__(self, stack: ExitStack, folder: Path, model: ScriptedModel, count: int) -> None:
        # A server ends with the thread that started it, so one thread does all restarts.
        self._operator = stack.enter_context(ThreadPoolExecutor(1))
        self._postgres = stack.enter_context(Postgres())
        self._temporal = stack.enter_context(Temporal())
        self.servers: dict[str, Server] = {"postgres": self._postgres, "temporal": self._temporal}
        ports = {name: server.port for name, server in self.servers.items()}
        ports["model"] = urlsplit(model.url).port
        self.machines: list[Machine] = []
        for number in range(count):
            machine = Machine(folder / "machines" / f"machine-{number}", ports, {}, folder / "logs")
            stack.callback(machine.close)
            machine.boot()
            self.machines.append(machine)

    def config(self, lease: float) -> dict[str, object]:
        return {
            "store": {"url": self._postgres.url(), "leaseSeconds": lease},
            "engine": {"temporal": {"address": self._temporal.address}},
        }

    async def operate(self, step: Callable[..., None], *arguments: object) -> None:
        """Stop or start a server or a machine, which blocks."""
        await run_in_thread(self._operator.submit(step, *arguments).result)

    async def restless_workflows(self, patience: float) -> list[str]:
        """Once every turn has ended, each session's workflow must come to rest, or have ended."""
        client = await Client.connect(self._temporal.address)
        deadline = time.monotonic() + patience
        while (found := [text async for text in _restless(client)]) and time.monotonic() < deadline:
            await anyio.sleep(1)
        return found

    def left_in_postgres(self, patience: float) -> list[str]:
        """What the server still holds for hosts that have all gone, after a wait for it to go."""
        deadline = time.monotonic() + patience
        while (found := list(self._left_in_postgres())) and time.monotonic() < deadline:
            time.sleep(1)
        return found

    def search_temporal(self, pattern: str) -> set[str]:
        """The matches in the raw files of its database."""
        files = (path.read_bytes() for path in self._temporal.folder.glob("temporal.db*"))
        return {hit[0].decode() for data in files for hit in re.finditer(pattern.encode(), data)}

    def _left_in_postgres(self) -> Iterator[str]:
        for what, query in _LEFT_IN_POSTGRES.items():
            if count := self._postgres.sql(query)[0][0]:
                yield f"PostgreSQL still has {count} {what}"


async def _restless(client: Client) -> AsyncIterator[str]:
    runs = [run async for run in client.list_workflows(f"WorkflowType = '{SESSION_WORKFLOW}'")]
    if not runs:
        yield "Temporal has no session's workflow, so it scheduled nothing"
    for run in runs:
        if run.status is WorkflowExecutionStatus.RUNNING:
            state = (await client.get_workflow_handle(run.id).describe()).raw_description
            if state.pending_activities or state.HasField("pending_workflow_task"):
                yield f"the workflow {run.id} is still at work"
        elif run.status.name not in ("COMPLETED", "CONTINUED_AS_NEW"):
            yield f"the workflow {run.id} is {run.status.name}"


@contextmanager
def open_site(folder: Path, model: ScriptedModel, machines: int) -> Iterator[Site]:
    with ExitStack() as stack:
        yield Site(stack, folder, model, machines)
