"""Keeps a worker on each machine, and deals the faults to workers, links and servers."""

import signal
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import anyio.abc
import psutil
from msgspec.structs import replace

from benchmarks.real_soak.cluster.ledger import ClusterLedger
from benchmarks.real_soak.cluster.plan import KINDS
from benchmarks.real_soak.cluster.site import CRASH_SIGNALS, Site
from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.fleet import AIM_SECONDS, Fleet
from benchmarks.real_soak.durable.ledger import Fault, Life
from benchmarks.real_soak.durable.member import Member, open_member
from benchmarks.real_soak.durable.plan import Blow
from benchmarks.real_soak.supervisor import ORPHAN_SECONDS
from tests.processes import is_running


class ClusterFleet(Fleet):
    """A worker that is killed or drained is replaced on its own machine."""

    _ledger: ClusterLedger

    def __init__(
        self, ledger: ClusterLedger, setup: records.Setup, group: anyio.abc.TaskGroup, site: Site
    ) -> None:
        super().__init__(ledger, setup, group)
        self._site = site
        self._deploying = anyio.Lock()
        self._processes: dict[str, psutil.Process] = {}

    def members(self) -> dict[str, Member]:
        """The workers that are ready, and have not been told to end."""
        return {
            name: member
            for name, member in self._running.items()
            if member and member.ready.is_set() and not self._ledger.lives[name].ending
        }

    async def retire(self) -> None:
        async with self._deploying:
            patience = 6 * self._ledger.lease  # The last fault may only just have begun.
            self._ledger.left_on_servers += await self._site.restless_workflows(patience)
            await super().retire()

    @asynccontextmanager
    async def _open(self, life: Life, setup: records.Setup) -> AsyncIterator[Member]:
        def popen(*arguments: object, **options: object) -> subprocess.Popen:
            process = machine.popen(*arguments, **options)
            self._processes[life.name] = psutil.Process(process.pid)
            return process

        machine = self._site.machines[life.place]
        setup = replace(setup, state_dir=str(machine.state_dir))
        async with open_member("worker", setup, popen) as member:
            yield member
        del self._processes[life.name]
        self._group.start_soon(self._see_orphans_end, life)

    async def _see_orphans_end(self, life: Life) -> None:
        """A machine may soon be powered off, which would hide what a worker had left on it."""
        try:
            orphans = set(self._site.machines[life.place].processes())
        except psutil.NoSuchProcess:  # The machine is going down.
            return
        for worker in self._processes.values():
            with suppress(psutil.NoSuchProcess):
                orphans -= {worker, *worker.children(recursive=True)}
        with anyio.move_on_after(ORPHAN_SECONDS):
            while any(map(is_running, orphans)):
                await anyio.sleep(0.1)
        for orphan in filter(is_running, orphans):
            with suppress(psutil.NoSuchProcess):
                self._ledger.survivors.append(f"{' '.join(orphan.cmdline())[:200]} of {life.name}")

    async def _choose_victim(self, blow: Blow) -> tuple[Life, Member]:
        """If it can be had, a worker that has just taken a turn, or better one that is long."""
        with anyio.move_on_after(AIM_SECONDS):
            while True:
                fresh = [
                    story
                    for story in self._ledger.submitted()
                    if story.runs
                    and story.job.id not in self._ledger.ended
                    and time.time() - story.runs[-1].at < AIM_SECONDS
                ]
                long = [story for story in fresh if any(c.is_long for c in story.job.calls)]
                busy = {story.runs[-1].worker.name for story in long or fresh}
                if aims := [(life, member) for life, member in self._well() if life.name in busy]:
                    return aims[int(blow.victim * len(aims))]
                await anyio.sleep(0.1)
        return await super()._choose_victim(blow)

    async def _strike(self, life: Life, member: Member, blow: Blow) -> None:
        match (kind := KINDS[blow.kind]).action:
            case "kill" | "drain" | "freeze":
                self._hit(life, member, kind.action, blow.seconds)
            case "power off":
                await self._power_off(life.place)
            case "deploy":
                self._group.start_soon(self._deploy)
            case "cut":
                self._cut(life.place, kind.servers, blow.seconds)
            case "stop" | "crash":
                await self._take_down(kind.servers[0], kind.action, blow.seconds)
        self._ledger.dealt[blow.kind] += 1

    def _befall(self, place: int, kind: str) -> list[Fault]:
        """Enter a fault for each worker of a machine. One that drains may be beside its heir."""
        faults = []
        for life in (self._ledger.lives[name] for name in self._running):
            if life.place == place:
                life.faults.append(fault := Fault(kind, time.time()))
                faults.append(fault)
        return faults

    async def _power_off(self, place: int) -> None:
        machine = self._site.machines[place]
        self._befall(place, "kill with its machine")
        await self._site.operate(machine.power_off)
        await self._site.operate(machine.boot)
        self.hire(place)

    def _cut(self, place: int, servers: tuple[str, ...], seconds: float) -> None:
        """The model stays in reach, so that its ledger would show a worker that ran on."""

        async def mend() -> None:
            await anyio.sleep(seconds)
            machine.mend()
            for fault in faults:
                fault.until = min(fault.until, time.time())

        machine = self._site.machines[place]
        faults = self._befall(place, f"cut from {' and '.join(servers)}")
        machine.cut(*servers)
        self._group.start_soon(mend)

    async def _take_down(self, name: str, action: str, seconds: float) -> None:
        server = self._site.servers[name]
        self._ledger.outages[name].append(outage := Fault(action, time.time()))
        await self._site.operate(server.stop, CRASH_SIGNALS[name] if action == "crash" else None)
        await anyio.sleep(seconds)
        await self._site.operate(server.start)
        outage.until = time.time()

    async def _deploy(self) -> None:
        """On one machine after another, drain the worker, and start a new one once it has gone."""
        async with self._deploying:
            for place in range(len(self._site.machines)):
                life, member = await self._wait_well(place)
                self._signal(life, member, "drain", signal.SIGTERM)
                while life.name in self._running:
                    await anyio.sleep(0.05)
                self.hire(place)
                await self._wait_well(place)

    async def _wait_well(self, place: int) -> tuple[Life, Member]:
        while not (found := [pair for pair in self._well() if pair[0].place == place]):
            await anyio.sleep(0.05)
        return found[0]
