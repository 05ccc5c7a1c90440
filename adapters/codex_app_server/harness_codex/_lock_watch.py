"""Noticing that another program wants a thread that we have loaded. This works only on Linux.

A user's own `codex resume` cannot ask us for the thread, and neither can an older host. But each
opens the thread's lock file in order to try the lock, and inotify tells us of that.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

import anyio

from harness_protocol import delay_forks, keep_from_forks

_CLOSED, _OPENED = 0x10, 0x20  # IN_CLOSE_NOWRITE and IN_OPEN
_EVENT = struct.Struct("iIII")


async def watch_locks(home: Path, unload: Callable[[str], None]) -> None:
    """Give `unload` the id of each thread whose lock is tried. Returns only if it cannot watch."""
    if (events := _watch(home / "thread-writer-locks")) is None:
        return
    is_listed = False
    with events:
        while True:
            await anyio.wait_readable(events)
            for mask, name in _parse(events.read(1 << 16) or b""):
                if not name:
                    is_listed = bool(mask & _OPENED)
                # A Codex that starts tries every lock while it lists the folder, to tidy it up.
                elif mask & _OPENED and not is_listed:
                    unload(name.removesuffix(".lock"))


@delay_forks()
def _watch(folder: Path) -> FileIO | None:
    libc = ctypes.CDLL(None)
    if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        return None
    events = keep_from_forks(FileIO(descriptor))
    if libc.inotify_add_watch(descriptor, bytes(folder), _OPENED | _CLOSED) < 0:
        events.close()
        return None
    return events


def _parse(data: bytes) -> Iterator[tuple[int, str]]:
    """Each event's mask, and the name of its file. The folder itself has no name."""
    end = 0
    while end < len(data):
        _, mask, _, length = _EVENT.unpack_from(data, end)
        end += _EVENT.size + length
        yield mask, os.fsdecode(data[end - length : end].rstrip(b"\0"))
