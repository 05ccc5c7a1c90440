"""One of the soak's processes, as the supervisor holds it."""

import socket
import subprocess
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

Popen = Callable[..., subprocess.Popen]


class GivenUp(Exception):
    """The run cannot go on, because a process hung or ended without being told to."""


class Member:
    """A running process. `ready` is set once a worker has opened its host."""

    def __init__(self, process: subprocess.Popen, stream: anyio.abc.SocketStream) -> None:
        self.process, self.ready = process, anyio.Event()
        self._stream, self._sending = stream, anyio.Lock()

    async def send(self, message: records.Setup | records.Order) -> None:
        async with self._sending:
            with suppress(anyio.BrokenResourceError):  # Its exit status tells of that.
                await self._stream.send(msgspec.json.encode(message) + b"\n")

    async def dismiss(self) -> None:
        """End its input."""
        async with self._sending:
            await self._stream.send_eof()

    async def listen(self, hear: Callable[[records.AnyRecord], None]) -> int:
        """Pass on its records until it has ended, and return its exit status."""
        lines = BufferedByteReceiveStream(self._stream)
        with suppress(anyio.IncompleteRead, anyio.BrokenResourceError):
            while True:
                line = await lines.receive_until(b"\n", LONGEST_LINE)
                hear(record := msgspec.json.decode(line, type=records.AnyRecord))
                if isinstance(record, records.Ready):
                    self.ready.set()
        while (status := self.process.poll()) is None:
            await anyio.sleep(0.01)
        return status


@asynccontextmanager
async def open_member(
    module: str, setup: records.Setup, popen: Popen = subprocess.Popen
) -> AsyncIterator[Member]:
    """Run a module of this package, with a bare environment. Leaving kills it."""
    folder, (ours, theirs) = Path(setup.folder), socket.socketpair()
    with theirs, (folder / "logs" / f"{setup.name}.log").open("ab") as log:
        process = popen(
            ["env", f"--chdir={programs.ROOT}", sys.executable, "-m", f"{__package__}.{module}"],
            stdin=theirs,
            stdout=theirs,
            stderr=log,
            env=bare_environment(folder),
        )
    try:
        async with await anyio.abc.UNIXSocketStream.from_socket(ours) as stream:
            await (member := Member(process, stream)).send(setup)
            yield member
    finally:
        process.kill()
        process.wait()
