"""One of the soak's processes, as the supervisor holds it."""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import anyio.abc
import msgspec
from anyio.streams.buffered import BufferedByteReceiveStream

from benchmarks.real_soak.durable import records
from benchmarks.real_soak.supervisor import bare_environment
from tests import programs

LONGEST_LINE = 1 << 24


class GivenUp(Exception):
    """The run cannot go on, because a process hung or ended without being told to."""


class Member:
    """A running process. `ready` is set once a worker has opened its host."""

    def __init__(self, process: anyio.abc.Process) -> None:
        self.process, self.ready = process, anyio.Event()
        self._sending = anyio.Lock()

    async def send(self, message: records.Setup | records.Order) -> None:
        async with self._sending:
            with suppress(anyio.BrokenResourceError):  # Its exit status tells of that.
                await self.process.stdin.send(msgspec.json.encode(message) + b"\n")

    async def listen(self, hear: Callable[[records.AnyRecord], None]) -> int:
        """Pass on its records until it has ended, and return its exit status."""
        lines = BufferedByteReceiveStream(self.process.stdout)
        with suppress(anyio.IncompleteRead):
            while True:
                line = await lines.receive_until(b"\n", LONGEST_LINE)
                hear(record := msgspec.json.decode(line, type=records.AnyRecord))
                if isinstance(record, records.Ready):
                    self.ready.set()
        return await self.process.wait()


@asynccontextmanager
async def open_member(module: str, setup: records.Setup) -> AsyncIterator[Member]:
    """Run a module of this package, with a bare environment. Leaving kills it."""
    folder = Path(setup.folder)
    with (folder / "logs" / f"{setup.name}.log").open("ab") as log:
        process = await anyio.open_process(
            [sys.executable, "-m", f"{__package__}.{module}"],
            stderr=log,
            cwd=programs.ROOT,
            env=bare_environment(folder),
        )
    async with process:
        try:
            await (member := Member(process)).send(setup)
            yield member
        finally:
            if process.returncode is None:
                process.kill()
