"""Lines over a pair of pipes: read in batches, written without waiting."""

import os
import select
from collections.abc import Callable
from typing import IO

import anyio
import anyio.lowlevel
import sniffio

from harness_protocol._kit.forks import keep_from_forks
from harness_protocol._kit.tasks import Tasks
from harness_protocol.errors import ProtocolError

MAX_LINE_BYTES = 64 << 20
MAX_UNSENT_BYTES = 4 * MAX_LINE_BYTES

_READ_BYTES = 1 << 16


class LineSplitter:
    """Cuts bytes into lines. Only the newline byte ends one."""

    def __init__(self, limit: int = MAX_LINE_BYTES) -> None:
        self._limit = limit
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes. Raises `ProtocolError` past the limit."""
        lines = data.split(b"\n")
        if len(self._unfinished) + len(lines[0]) > self._limit:
            self._unfinished.clear()
            raise ProtocolError(f"a line is over the limit of {self._limit >> 20} MiB")
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = b"".join((self._unfinished, lines[0]))
            self._unfinished.clear()
        self._unfinished += rest
        return lines


class LinePipe:
    """Reads and writes lines on two unbuffered files, which it owns and closes.

    A write never waits: what the pipe cannot take yet is buffered, and sent by a background task.
    """

    def __init__(self, source: IO[bytes], sink: IO[bytes], tasks: Tasks) -> None:
        self._source, self._sink = keep_from_forks(source), keep_from_forks(sink)
        self._tasks = tasks
        self._unsent = bytearray()
        self._flushed: anyio.Event | None = None
        os.set_blocking(source.fileno(), False)
        os.set_blocking(sink.fileno(), False)

    async def read(self, on_lines: Callable[[list[bytes]], None]) -> None:
        """Hand over the lines of each read, until end of input."""
        feed = LineSplitter().feed
        with self._source:
            await read_to_end(self._source.fileno(), lambda data: on_lines(feed(data)))
            on_lines(feed(b"\n"))  # The last line may have no newline.

    def write(self, line: bytes) -> None:
        """Send a line now, or queue it. Raises `ProtocolError` past the size limits.

        If the other side is gone, the line is dropped, and the reader sees the end of input.
        """
        if len(line) > MAX_LINE_BYTES:
            raise ProtocolError(f"a message is over the limit of {MAX_LINE_BYTES >> 20} MiB")
        if len(self._unsent) > MAX_UNSENT_BYTES:
            raise ProtocolError(f"the other side has left {MAX_UNSENT_BYTES >> 20} MiB unread")
        if self._sink.closed:
            return
        self._unsent += line
        self._unsent += b"\n"
        if self._flushed is None and self._write_some():
            self._flushed = anyio.Event()
            self._tasks.spawn(self._flush, self._flushed)

    @property
    def is_deserted(self) -> bool:
        """Whether the other side has closed its input, which is the first sign of its death."""
        if self._sink.closed:
            return True
        poller = select.poll()
        poller.register(self._sink, 0)  # Errors and hang-ups are always reported.
        return bool(poller.poll(0))

    async def drain(self) -> None:
        """Wait until the other side has taken all that was written."""
        if self._flushed is not None:
            await self._flushed.wait()

    def close_sink(self) -> None:
        """Signal end of input, dropping whatever is unsent."""
        if not self._sink.closed:
            if self._flushed is not None:
                anyio.notify_closing(self._sink)
            self._sink.close()
            self._unsent.clear()

    def _write_some(self) -> bool:
        try:
            del self._unsent[: os.write(self._sink.fileno(), self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        return bool(self._unsent)

    async def _flush(self, flushed: anyio.Event) -> None:
        try:
            while not self._sink.closed and self._write_some():
                await anyio.wait_writable(self._sink)
        except anyio.ClosedResourceError:
            pass
        finally:
            self._flushed = None
            flushed.set()


async def read_to_end(source: int, on_data: Callable[[bytes], None]) -> None:
    """Pass each read of a non-blocking descriptor to `on_data`, letting other tasks run between."""
    # Poll only after a read would block. Until then this may be a regular file, which cannot be
    # polled.
    while data := _read(source):
        on_data(data)
        await anyio.lowlevel.checkpoint()
    if data is None:
        poll = _poll_on_asyncio if sniffio.current_async_library() == "asyncio" else _poll
        await poll(source, on_data)


def _read(source: int) -> bytes | None:
    try:
        return os.read(source, _READ_BYTES)
    except BlockingIOError:
        return None
    except OSError:  # A reset socket, or a terminal that hung up.
        return b""


async def _poll(source: int, on_data: Callable[[bytes], None]) -> None:
    while True:
        await anyio.wait_readable(source)
        if data := _read(source):
            on_data(data)
        elif data is not None:
            return


async def _poll_on_asyncio(source: int, on_data: Callable[[bytes], None]) -> None:
    """Like `_poll`, but read in a callback of the asyncio loop.

    `wait_readable` would register the descriptor again and wake a task for each read, which is half
    the cost of handling a delta.
    """
    import asyncio

    def on_readable() -> None:
        if ended.done():
            return
        # Outside a task, anyio cannot tell which loop is running unless it is told.
        before, library.name = library.name, "asyncio"
        try:
            if data := _read(source):
                on_data(data)
            elif data is not None:
                ended.set_result(None)
        except Exception as error:
            ended.set_exception(error)
        finally:
            library.name = before

    loop, library = asyncio.get_running_loop(), sniffio.thread_local
    ended: asyncio.Future[None] = loop.create_future()
    loop.add_reader(source, on_readable)
    try:
        await ended
    finally:
        loop.remove_reader(source)
