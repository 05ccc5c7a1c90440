"""Runs a helper process that talks in lines, such as an MCP server or the code sandbox."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import anyio

from harness_protocol import Tasks, open_tasks
from harness_protocol.errors import ProtocolError
from harness_protocol.transport import Child, LinePipe, Watchdog


class LineProcess:
    """A running helper process that reads and writes one message per line.

    `write` sends it a line. `lines` yields the lines that it prints, until it closes its output.
    """

    def __init__(self, child: Child, tasks: Tasks) -> None:
        self._child = child
        self._pipe = LinePipe(child.stdout, child.stdin, tasks)
        self._sink, self.lines = anyio.create_memory_object_stream[bytes](math.inf)
        self._violation: str | None = None
        self.write = self._pipe.write

    async def stop(self, grace: float = 0.5) -> str:
        """Close the program's input, wait briefly for its exit, and describe how it ended."""
        self._pipe.close_sink()
        with anyio.move_on_after(grace):
            await self._child.exited.wait()
        status = self._child.status
        fate = "it closed its output" if status is None else f"it exited with status {status}"
        return ": ".join(filter(None, (self._violation or fate, self._child.stderr_tail)))

    def close(self) -> None:
        self._pipe.close_sink()
        self.lines.close()

    async def read(self) -> None:
        """Feed `lines` until the output ends. One task must run this."""
        with self._sink, suppress(anyio.BrokenResourceError):
            try:
                await self._pipe.read(self._deliver)
            except ProtocolError as error:
                self._violation = error.message

    def _deliver(self, lines: list[bytes]) -> None:
        for line in filter(None, lines):
            self._sink.send_nowait(line)


@asynccontextmanager
async def open_process(
    command: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: str | None = None,
    watchdog: Watchdog | None = None,
) -> AsyncIterator[LineProcess]:
    """Start a program. Leaving the block kills it and every process that it started."""
    async with open_tasks() as tasks:
        child = Child(command, env=env, cwd=cwd, watchdog=watchdog)
        program = LineProcess(child, tasks)
        tasks.spawn(child.watch)
        tasks.spawn(program.read)
        try:
            yield program
        finally:
            program.close()
