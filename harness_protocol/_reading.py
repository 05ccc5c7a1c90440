"""Reading a descriptor as cheaply as each event loop allows."""

import os
from collections.abc import Callable

import anyio
import anyio.lowlevel
import sniffio

_READ_BYTES = 1 << 16


async def read_to_end(source: int, on_data: Callable[[bytes], None]) -> None:
    """Hand over each read of a non-blocking descriptor. Other tasks run between any two."""
    # What has never blocked may be a regular file, which cannot be polled.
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
    """Read in the loop's own callback. `wait_readable` would register anew and wake a task for
    each read, which is half the cost of a delta."""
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
