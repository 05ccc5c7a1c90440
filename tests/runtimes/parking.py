"""The runtimes on which turns are parked, and the ways to park one."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import psutil
import pytest

import programs
from acp_agents.real import gemini_config
from durable.support import until
from harness_host import events
from harness_host.testing import Gate, say, wait
from processes import is_running
from runtimes import service
from runtimes.support import ACP_AGENTS, CONFIGS, times_said

PROMPT = "Please refund order 7"


def _codex(release, name="gpt-5.5"):
    return lambda model: model.config("codex", programs.codex(release), model=name)


def _stdio(*flags):
    command = [sys.executable, str(Path(__file__).with_name("stdio_harness.py")), *flags]
    return lambda model: model.config("mine", command, harness={"kind": "stdio"})


RUNTIMES = CONFIGS | {
    "embedded-chat": lambda model: model.config("embedded", api="openai-completions"),
    "embedded-messages": lambda model: model.config("embedded", api="anthropic-messages"),
    "codex-scripts": _codex("extra", "gpt-6-sol"),
    "codex-0.125.0": _codex("0.125.0"),
    "codex-newest": _codex("newest"),
    "codex-newest-scripts": _codex("newest", "gpt-6-sol"),
    "gemini": gemini_config,
    "stdio": _stdio(),
    "stdio-plain": _stdio("--plain"),
}
TOLD_IN_A_MESSAGE = ("codex-0.125.0", "claude-cli", *ACP_AGENTS, "gemini", "stdio-plain")
_INSTALLED = ("embedded", "codex", "codex-scripts", "stdio")


def on(*names):
    """Run a test on these runtimes, or on all."""

    def case(name):
        is_installed = name in _INSTALLED or name.startswith(("embedded", "stdio"))
        return pytest.param(name, marks=[] if is_installed else [pytest.mark.natives])

    return pytest.mark.parametrize("runtime", [case(name) for name in names or RUNTIMES])


def no_reply():
    """A program that is being stopped may ask the model once more. That must use up no step."""
    return [wait(Gate()), say("Nobody should hear this.")]


async def eventually(check):
    """For what another task or process does in the store. Returns what `check` found."""
    with anyio.fail_after(90):
        while not (found := await check()):
            await anyio.sleep(0.02)
    return found


async def wait_requests(host, turn, count=1):
    async def enough():
        assert await turn.state() != "ended", turn.result
        requests = [request for request in await host.requests() if request.turn_id == turn.id]
        return requests if len(requests) >= count else None

    return await eventually(enough)


async def wait_parked(turn):
    async def is_parked():
        stored = await turn._tracker.look(turn.id)  # To a user, a parked turn is only `waiting`.
        return not stored.is_owned

    await eventually(is_parked)
    assert await turn.state() == "waiting"


@asynccontextmanager
async def worker(config, **options):
    """A worker in this process, which is drained when the block ends."""
    async with service.open_host(config, **options) as host, anyio.create_task_group() as tasks:
        tasks.start_soon(host.work)
        try:
            yield host
        finally:
            with anyio.CancelScope(shield=True):
                await host.aclose(drain=30)


def command(config, *arguments):
    return [sys.executable, "-P", service.__file__, json.dumps(config), *arguments]


@asynccontextmanager
async def worker_process(config):
    """A worker in a process of its own, which gets `kill -9` when the block ends."""
    process = subprocess.Popen(command(config, "work"))
    try:
        yield
    finally:
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()

    async def are_gone():
        return not any(map(is_running, children))

    await eventually(are_gone)


class Desk:
    """Parks turns of the session `s`, and has them go on. `host` runs no turn itself.

    `how` is `kill`, `drain` or `timer`. `options` are for the workers of this process.
    """

    def __init__(self, host, config, model, how):
        self.host, self.config, self.model, self._how = host, config, model, how
        self.options = {}

    async def park(self, *steps, requests=1, results=0):
        """Submit a turn with these replies. Returns it, parked, and its requests."""
        self.model.script(*steps)
        turn = await self.host.session("s").submit(PROMPT)
        return turn, await self.work_until_parked(turn, requests, results=results)

    async def work_until_parked(self, turn, requests=1, replies=0, results=0):
        """Park the turn once it has so many requests, model replies and stored tool results."""

        async def has_replies():
            return len(self.model.requests) >= replies

        config = self.config
        if self._how == "timer":
            defaults = config["agents"]["defaults"] | {"parkSeconds": 0.5}
            config = config | {"agents": {"defaults": defaults}}
        is_killed = self._how == "kill"
        async with worker_process(config) if is_killed else worker(config, **self.options):
            asked = await wait_requests(self.host, turn, requests)
            await eventually(has_replies)
            if results:
                with anyio.fail_after(90):
                    await until(turn, events.ToolFinished, results)
            if self._how == "timer":
                await wait_parked(turn)
        await wait_parked(turn)
        return asked

    async def finish(self, turn, *steps):
        """Have a new worker end the turn with these replies. Returns its result."""
        self.model.script(*steps)

        async def has_ended():
            assert await self.host.requests() == []
            return await turn.state() == "ended"

        async with worker(self.config, **self.options):
            await eventually(has_ended)
        result = await turn.wait()
        assert times_said(self.model.requests[-1], PROMPT) == 1
        assert_each_call_has_one_result(self.model.requests[-1])
        return result


def heard(request):
    """All that the model was told by the user, the host and the tools."""
    return "\n".join(text for role, text in request.messages if role in ("user", "tool"))


def assert_each_call_has_one_result(request):
    """Providers refuse anything else."""
    calls, results = Counter(), Counter()
    for item in request.body.get("input") or request.body.get("messages") or ():
        content = item.get("content")
        for part in (item, *(content if isinstance(content, list) else ())):
            kind = part.get("type", "")
            if id := part.get("tool_use_id") or part.get("tool_call_id"):
                results[id] += 1
            elif "call_id" in part:
                (results if kind.endswith("_output") else calls)[part["call_id"]] += 1
            elif kind == "tool_use":
                calls[part["id"]] += 1
            calls.update(each["id"] for each in part.get("tool_calls") or ())
    assert calls == results
    assert set(calls.values()) <= {1}
