"""The servers and the machines that the soak runs on."""

import json
import re
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.real_soak.words import PATTERN
from benchmarks.servers import PASSWORD, Postgres, Server, Temporal
from harness_host.testing import ScriptedModel
from harness_protocol import run_in_thread
from tests.cluster.machine import Machine

CRASH_SIGNALS = {"postgres": signal.SIGQUIT, "temporal": signal.SIGKILL}
# Prompts, results and answers; the sessions' keys; the model's key; the database's password.
_PRIVATE = "|".join([PATTERN, r"session-\d+", ScriptedModel.api_key, PASSWORD]).encode()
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

    def leftovers(self, patience: float) -> list[str]:
        """What the servers still hold for hosts that have all gone, after a wait for it to go."""
        deadline = time.monotonic() + patience
        while (found := list(self._leftovers())) and time.monotonic() < deadline:
            time.sleep(1)
        return found

    def private_texts_in_temporal(self) -> set[str]:
        files = self._temporal.folder.glob("temporal.db*")
        return {hit[0].decode() for f in files for hit in re.finditer(_PRIVATE, f.read_bytes())}

    def _leftovers(self) -> Iterator[str]:
        for what, query in _LEFT_IN_POSTGRES.items():
            if count := self._postgres.sql(query)[0][0]:
                yield f"PostgreSQL still has {count} {what}"
        broken = "ExecutionStatus IN ('Failed', 'Terminated', 'TimedOut')"
        for workflow in self._ask_temporal("workflow", "list", "--query", broken):
            yield f"the workflow {workflow['execution']['workflowId']} is {workflow['status']}"

    def _ask_temporal(self, *words: str) -> list | dict:
        done = self._temporal.cli(*words, "--output", "json")
        done.check_returncode()
        return json.loads(done.stdout)


@contextmanager
def open_site(folder: Path, model: ScriptedModel, machines: int) -> Iterator[Site]:
    with ExitStack() as stack:
        yield Site(stack, folder, model, machines)
