"""Private folders that last no longer than a turn, even if its process is killed."""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_PREFIX = "harness-host-turn-"
_LOCKED_AFTER_SECONDS = 60  # A younger, empty folder may be one that its owner has yet to lock.


class Scratch:
    """A new folder in `parent`, which is locked until `close` removes it. Both calls block.

    A folder that nobody has locked was left by a dead process. Making a new one removes those.
    """

    def __init__(self, parent: Path) -> None:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
        self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def remove_abandoned(parent: Path) -> None:
    """Remove the folders that dead processes have left in `parent`. This blocks."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            _remove_if_abandoned(folder)


def _remove_if_abandoned(folder: Path) -> None:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        found = os.fstat(lock)
        is_old = time.time() - found.st_mtime > _LOCKED_AFTER_SECONDS
        if found.st_uid == os.getuid() and (is_old or os.listdir(lock)):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    finally:
        os.close(lock)
