"""Keeps some workers running, and kills, freezes and drains them."""

import itertools
import signal
import time
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path

import anyio
import anyio.abc
import psutil
from msgspec.structs import replace

from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.ledger import Fault, Ledger, Life
from benchmarks.real_soak.durable.member import GivenUp, Member, open_member
from benchmarks.real_soak.durable.plan import Blow

# The workers take these in turn. A drain of 30 s lets every running turn finish.
LOOPS = ("asyncio", "trio")
DRAINS = (30, 0, 30, 0.5, 30)
AIM_SECONDS = 2
_WRITE_LOCK = " 120 120\n"  # Its byte in the -shm file, from https://sqlite.org/walformat.html.


class Fleet:
    """Runs its workers in `group`. One that is killed or drained is replaced at once."""

    def __init__(self, ledger: Ledger, setup: records.Setup, group: anyio.abc.TaskGroup) -> None:
        self._ledger, self._setup, self._group = ledger, setup, group
        self._numbers = itertools.count()
        self._running: dict[str, Member | None] = {}

    def hire(self, place: int) -> None:
        number = next(self._numbers)
        life = Life(f"worker-{number}", DRAINS[number % len(DRAINS)], place)
        self._ledger.lives[life.name], self._running[life.name] = life, None
        self._group.start_soon(self._live, life, LOOPS[number % len(LOOPS)])

    async def torment(self, blows: Iterable[Blow]) -> None:
        for blow in blows:
            while len(self._ledger.ended) < blow.turns:
                await anyio.sleep(0.05)
            await anyio.sleep(blow.pause)
            life, member = await self._choose_victim(blow)
            with anyio.CancelScope(shield=True):  # Or a worker could be left frozen.
                await self._strike(life, member, blow)

    async def retire(self) -> None:
        """Drain every worker, as soon as it is well, and wait until all have gone."""
        while self._running:
            for life, member in self._well():
                self._signal(life, member, "drain", signal.SIGTERM)
            await anyio.sleep(0.05)

    async def _choose_victim(self, blow: Blow) -> tuple[Life, Member]:
        while not (well := self._well()):
            await anyio.sleep(0.05)
        return well[int(blow.victim * len(well))]

    def _open(self, life: Life, setup: records.Setup) -> AbstractAsyncContextManager[Member]:
        return open_member("worker", setup)

    def _well(self) -> list[tuple[Life, Member]]:
        now, lives = time.time(), self._ledger.lives
        return [
            (lives[name], member)
            for name, member in self._running.items()
            if member and member.ready.is_set() and all(f.until < now for f in lives[name].faults)
        ]

    async def _live(self, life: Life, loop: str) -> None:
        setup = replace(self._setup, name=life.name, loop=loop, drain=life.drain)
        async with self._open(life, setup) as member:
            self._running[life.name] = member
            try:
                status = await member.listen(partial(self._ledger.add, life.name))
            except anyio.get_cancelled_exc_class():  # The run is given up, so its turns will crash.
                life.faults.append(Fault("kill", time.time()))
                for fault in life.faults:
                    fault.until = min(fault.until, time.time())
                raise
        del self._running[life.name]
        if not (member.ready.is_set() or life.ending):
            raise GivenUp(f"{life.name} could not start")
        if life.ending is None:
            self._ledger.mishaps.append(f"{life.name} ended by itself, with status {status}")
            self.hire(life.place)
        elif life.ending.kind == "drain" and status != 0:
            self._ledger.mishaps.append(f"{life.name} ended its drain with status {status}")
        for fault in life.faults:
            fault.until = min(fault.until, time.time())

    async def _strike(self, life: Life, member: Member, blow: Blow) -> None:
        kind = blow.kind.split()[0]
        if "commit" in blow.kind and await _stop_in_a_commit(member):
            kind = blow.kind
        self._hit(life, member, kind, blow.seconds)
        self._ledger.dealt[kind] += 1

    def _hit(self, life: Life, member: Member, kind: str, seconds: float) -> None:
        if kind.startswith("freeze"):
            fault = self._signal(life, member, kind, signal.SIGSTOP)
            self._group.start_soon(self._thaw, member, fault, seconds)
        else:
            self._signal(life, member, kind, signal.SIGTERM if kind == "drain" else signal.SIGKILL)
            self.hire(life.place)

    def _signal(self, life: Life, member: Member, kind: str, sent: signal.Signals) -> Fault:
        life.faults.append(fault := Fault(kind, time.time()))
        _send(member, sent)
        return fault

    async def _thaw(self, member: Member, fault: Fault, seconds: float) -> None:
        await anyio.sleep(seconds)
        _send(member, signal.SIGCONT)
        fault.until = time.time()


async def _stop_in_a_commit(member: Member) -> bool:
    """Stop a worker while it holds SQLite's write lock. False if it was not caught with that."""
    with suppress(psutil.NoSuchProcess, OSError), anyio.move_on_after(AIM_SECONDS):
        process = psutil.Process(member.process.pid)
        descriptors = [file.fd for file in process.open_files() if file.path.endswith("-shm")]
        infos = [Path(f"/proc/{process.pid}/fdinfo/{fd}") for fd in descriptors]

        def has_lock() -> bool:
            return any(_WRITE_LOCK in info.read_text() for info in infos)

        while True:
            if has_lock():
                _send(member, signal.SIGSTOP)
                time.sleep(0.02)  # A thread that is flushing stops only after that.
                if has_lock():
                    return True
                _send(member, signal.SIGCONT)
            await anyio.sleep(0.001)
    return False


def _send(member: Member, sent: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        member.process.send_signal(sent)
