import json
import sys
from pathlib import Path

import anyio
import psutil

from programs import NODE, ROOT

HERE = Path(__file__).parent
ECHO_PY = [sys.executable, str(ROOT / "examples" / "echo_harness.py")]
ECHO_NODE = [NODE or "node", str(ROOT / "examples" / "echo_harness.mjs")]
ALL_ACCESS = ["read-only", "workspace-write", "full"]


def config(command, **settings):
    """Pins `acme/m1` to the command."""
    return {
        "agents": {"defaults": {"model": "acme/m1"}},
        "models": {"providers": {"acme": {"agentRuntime": {"id": "mine"}}}},
        "harnesses": {
            "mine": {"kind": "stdio", "command": command, "providers": ["acme"], **settings}
        },
    }


def write_json(path, value):
    path.write_text(json.dumps(value))
    return str(path)


class Strings:
    """Configures puppet.py, and reads back what it was sent."""

    def __init__(self, folder):
        self._log = folder / "puppet.jsonl"
        self._log.touch()

    def command(self, contract=None, **hello):
        hello["contract"] = {"access": ALL_ACCESS, **(contract or {})}
        return [sys.executable, "-S", str(HERE / "puppet.py"), json.dumps(hello), str(self._log)]

    def config(self, contract=None, **settings):
        return config(self.command(contract), **settings)

    @property
    def heard(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    def params(self, method):
        return [message["params"] for message in self.heard if message.get("method") == method]

    def pids(self, method="initialize"):
        return [message["pid"] for message in self.heard if message.get("method") == method]


async def wait_until(condition):
    """For what another process does, which has no event to wait on."""
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.01)


async def wait_gone(*pids):
    await wait_until(lambda: not any(map(psutil.pid_exists, pids)))


async def until(turn, type):
    async for event in turn:
        if isinstance(event, type):
            return event
    raise AssertionError(f"the turn had no {type.__name__}")
