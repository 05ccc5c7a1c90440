"""Removing the empty `.git`, `.codex` and the like that Codex's Linux sandbox leaves behind.

Where such a name is missing from a writable folder, Codex makes it and mounts over it, so that no
command can make it. It tidies up afterwards, but not in 0.125.0, nor if the command was killed.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import anyio

from harness_codex._profiles import PROTECTED
from harness_protocol import run_in_thread

# A command that has just been killed keeps its mounts for a moment.
_PAUSES_SECONDS = (0, 0.02, 0.1)
_ESCAPE = re.compile(rb"\\([0-7]{3})")


class Litter:
    """Notes which of those names the folders lack before a turn."""

    def __init__(self, folders: Iterable[str]) -> None:
        paths = (os.path.join(folder, name) for folder in folders for name in PROTECTED)
        self._absent = [path for path in paths if not os.path.lexists(path)]

    async def remove(self) -> None:
        """Remove those that have appeared since and are empty. This is brief, and is shielded."""
        if appeared := [path for path in self._absent if os.path.exists(path)]:
            with anyio.CancelScope(shield=True):
                await run_in_thread(_remove, appeared)


def _remove(paths: list[str]) -> None:
    """Leave one that is still mounted over. Removing it would let that command make a real one."""
    left = {os.path.realpath(path) for path in paths if not os.path.islink(path)}
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        mounted = left.intersection(_mount_points())
        for path in left - mounted:
            with suppress(OSError):
                if os.path.isdir(path):
                    os.rmdir(path)
                elif not os.path.getsize(path):
                    os.unlink(path)
        if not (left := mounted):
            return


def _mount_points() -> Iterator[str]:
    for table in Path("/proc").glob("[0-9]*/mountinfo"):
        with suppress(OSError):
            for line in table.read_bytes().splitlines():
                path = _ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4])
                yield os.fsdecode(path)
