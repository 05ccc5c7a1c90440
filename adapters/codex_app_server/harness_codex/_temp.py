"""A temp directory of the turn's own, for the commands of a turn with `os_sandbox`.

Codex would let them write anywhere in /tmp, which may hold other turns' workspaces and files.
"""

import os
import shutil
import tempfile
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from harness_protocol import Attempt, run_in_thread
from harness_protocol.errors import StorageError

_PREFIX = "harness-codex-temp-"


@asynccontextmanager
async def own_temp(attempt: Attempt) -> AsyncIterator[str | None]:
    """A new folder, which is removed after the block. None if the attempt needs none."""
    if not (attempt.os_sandbox and attempt.access != "read-only"):
        yield None
        return
    try:
        path = _make(attempt.session or attempt.id)
    except OSError as error:
        raise StorageError(f"cannot make a temp directory: {error}; set TMPDIR") from None
    try:
        yield path
    finally:
        with anyio.CancelScope(shield=True):
            await run_in_thread(lambda: shutil.rmtree(path, ignore_errors=True))


def _make(owner: str) -> str:
    """A session keeps one name while that is free, since with a new one its thread must load."""
    parent = os.path.realpath(tempfile.gettempdir())
    path = os.path.join(parent, f"{_PREFIX}{os.getpid()}-{zlib.crc32(ascii(owner).encode()):08x}")
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        return tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
    return path
