"""A service on a cluster: its model, its workers, and what can be seen of them from outside."""

import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest

import programs
from cluster.machine import PATIENCE, until
from cluster.rig import Cluster, cluster_config
from harness_host import Host, HostError, events
from harness_host.testing import Gate, ScriptedModel, say, shell, wait

MARKS = [pytest.mark.cluster, pytest.mark.anyio, pytest.mark.timeout(300)]
TAKEOVER_SECONDS = 15
_SHOP = Path(__file__).with_name("shop.py")


@asynccontextmanager
async def open_service(folder, postgres_url, temporal_address):
    """With no address, the service has PostgreSQL alone."""
    with ScriptedModel() as model:
        config = cluster_config(model, programs.codex(), postgres_url, temporal_address)
        with Cluster(folder, config) as cluster:
            async with Host(config) as host:
                try:
                    yield Service(cluster, model, host)
                finally:
                    print(cluster.report())  # pytest shows this if the test has failed.


class Service:
    """`host` is outside every machine, and runs no turn. The workers share `cluster.shared`."""

    def __init__(self, cluster, model, host):
        self.cluster, self.model, self.host, self.shared = cluster, model, host, cluster.shared
        self.scripts = {}
        """The model's steps for each prompt. To any other, it says `Answer to PROMPT`."""
        model.script(default=self._steps)

    def machine(self, name, config=None):
        return self.cluster.machines.get(name) or self.cluster.machine(name, config)

    async def worker(self, name, *flags):
        """Start a worker on that machine."""
        code = ("--tools", _SHOP, "--credentials", _SHOP)
        place = ("--cwd", self.shared, "--access", "workspace-write")
        machine = self.machine(name)
        return await machine.start_worker(*code, *place, *flags, env={"SHARED": self.shared})

    async def submit(self, session, prompt, *steps, **options):
        """Submit a turn in which the model takes these steps, and then gives its usual answer."""
        self.scripts[prompt] = [*steps, say(answer_to(prompt))]
        return await self.host.session(session).submit(prompt, **options)

    async def submit_gated(self, session, prompt, *steps, **options):
        """Submit a turn whose model waits before its steps. Returns it and its gate, once there."""
        turn = await self.submit(session, prompt, wait(gate := Gate()), *steps, **options)
        await gate.reached(timeout=PATIENCE)
        return turn, gate

    async def submit_held(self, session, prompt, machine, *steps):
        """Submit a turn that this machine takes, and holds before it can act, until `release`."""
        self.hold(session, machine)
        turn = await self.submit(session, prompt, *steps)
        await until(lambda: self.is_held(session, machine))
        return turn

    def is_held(self, session, machine):
        return (session, machine) in self._book("held")

    def hold(self, session, machine):
        (self.shared / f"hold-{session}-{machine}").touch()

    def release(self, machine):
        for path in self.shared.glob(f"hold-*-{machine}"):
            path.unlink()

    async def submit_ticking(self, session, prompt, *steps):
        """Submit a turn whose command appends to `ticks` for ever. Returns once it does."""
        loop = shell("while :; do date +%s.%N >> ticks; sleep 0.05; done")
        turn = await self.submit(session, prompt, loop, *steps)
        await until(self.ticks)
        return turn

    async def wait_ticking(self, seconds):
        """Wait until the command has gone on for so much longer."""
        goal = time.time() + seconds
        await until(lambda: self.ticks()[-1] > goal, seconds + 10)

    def ticks(self):
        return [float(tick) for (tick,) in self._book("ticks")]

    def ledger(self):
        """What the host tools have done, in order, each with the machine that did it."""
        return self._book("ledger")

    def requests_for(self, prompt):
        return [request for request in self.model.requests if request.prompt == prompt]

    def _book(self, name):
        with suppress(FileNotFoundError):
            return [tuple(line.split()) for line in (self.shared / name).read_text().splitlines()]
        return []

    def _steps(self, request):
        return self.scripts.get(request.prompt) or [say(answer_to(request.prompt))]


def answer_to(prompt):
    return f"Answer to {prompt}"


def conversation(*prompts):
    """What the model should be shown for the last of these prompts."""
    return [text for prompt in prompts for text in (prompt, answer_to(prompt))][:-1]


async def result_of(turn):
    """Its result, even if it has failed."""
    with anyio.fail_after(PATIENCE), suppress(HostError):
        await turn.wait()
    assert turn.result is not None
    return turn.result


async def completed(turn):
    result = await result_of(turn)
    assert (result.status, result.error) == ("completed", None)
    return result


async def crashed(turn):
    result = await result_of(turn)
    assert (result.status, result.error and result.error.kind) == ("failed", "crashed")
    assert not result.replay_safe


async def whole_log(turn):
    """The log of a turn, which must have one start and one end, as must each of its calls."""
    with anyio.fail_after(PATIENCE):
        log = [pair async for pair in turn.events()]
    numbers, seen = [seq for seq, _ in log], [event for _, event in log]
    assert numbers == sorted(set(numbers))
    assert only(events.TurnStarted, log) == seen[:1]
    assert only(events.TurnEnded, log) == seen[-1:]
    started = Counter(event.item_id for event in only(events.ToolStarted, log))
    assert Counter(event.item_id for event in only(events.ToolFinished, log)) == started
    assert set(started.values()) <= {1}
    return log


def only(kind, log):
    return [event for _, event in log if isinstance(event, kind)]


def restarts(log):
    return sum(notice.kind == "retry" for notice in only(events.Notice, log))


async def next_request(turn):
    with anyio.fail_after(PATIENCE):
        async for _, event in turn.events():
            if isinstance(event, events.ApprovalRequested):
                return event
    raise AssertionError(f"the turn asked for nothing: {turn.result}")


async def ran_on(worker, turn):
    """The result of a turn, which that worker must have completed."""
    result = await completed(turn)
    with suppress(TimeoutError):
        await until(lambda: worker.news("ended", turnId=turn.id), 10)
    assert worker.news("ended", turnId=turn.id, status="completed"), "another worker ran the turn"
    return result


async def stop(worker):
    worker.drain()
    assert await worker.wait() == 0
