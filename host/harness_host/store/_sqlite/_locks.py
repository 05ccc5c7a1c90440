"""Locks that back up SQLite's own.

SQLite uses POSIX locks, and a process loses all of those on a file when any of its code closes
that file, as a backup with `shutil.copy` does. Another process would then take itself to be alone,
and remove or overwrite the write-ahead log. The locks here belong to a descriptor, so they stay.

None of them waits: a lock that is taken raises `BlockingIOError`.
"""

import fcntl
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from harness_host.store._sqlite._fork import close_descriptor, open_descriptor

# The start and length of SQLite's locks, from https://sqlite.org/walformat.html.
DATABASE_IN_USE = (0x40000002, 510)  # In the database. Keeps the log from being removed.
_INDEX_IN_USE = (128, 1)  # In the -shm file. Keeps that file from being emptied.
_NO_CHECKPOINT = (123, 1)  # In the -shm file. Keeps the pages that a reader sees as they are.

# Closing a descriptor would cost the program's other connections their POSIX locks. So, like
# SQLite, we keep it for reuse for as long as anyone has the database open.
_spare: list[tuple[str, int]] = []
_spare_lock = threading.Lock()
os.register_at_fork(after_in_child=_spare.clear)


class UpkeepError(BlockingIOError):
    """A migration or a checkpoint has the lock. On a large store, those take long."""


class Locks:
    """The locks of one connection to the database at `path`, which is created if it is missing."""

    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)  # SQLite puts its side files beside the real one.
        self._database = _borrow(self._path, os.O_CREAT)  # The side files get its mode too.
        self._index: int | None = None
        self._folder = open_descriptor(os.path.dirname(self._path), os.O_RDONLY)
        self._inodes: dict[str, int] = {}

    def is_in_wal_mode(self) -> bool:
        return os.pread(self._database, 1, 18) == b"\x02"

    def hold_database(self) -> None:
        """Call this before SQLite opens the log."""
        _set_lock(self._database, fcntl.F_RDLCK, DATABASE_IN_USE)

    def hold_log(self) -> None:
        """Call this once SQLite has opened the log."""
        self._index = _borrow(f"{self._path}-shm")
        _set_lock(self._index, fcntl.F_RDLCK, _INDEX_IN_USE)
        self._inodes = {name: inode_of(name) for name in (f"{self._path}-wal", f"{self._path}-shm")}

    def replaced_file(self) -> str | None:
        """A side file that is no longer the one that SQLite has open."""
        return next((name for name, inode in self._inodes.items() if inode_of(name) != inode), None)

    @contextmanager
    def reading(self) -> Iterator[None]:
        assert self._index is not None
        try:
            _set_lock(self._index, fcntl.F_RDLCK, _NO_CHECKPOINT)
        except BlockingIOError:
            raise UpkeepError from None
        try:
            yield
        finally:
            _set_lock(self._index, fcntl.F_UNLCK, _NO_CHECKPOINT)

    @contextmanager
    def writing(self) -> Iterator[None]:
        # Not on SQLite's own byte, since an exclusive lock there would keep out our connection.
        fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def let_go(self) -> None:
        """Allow the last connection that closes to fold the log into the database."""
        _set_lock(self._database, fcntl.F_UNLCK, DATABASE_IN_USE)
        if self._index is not None:
            _set_lock(self._index, fcntl.F_UNLCK, _INDEX_IN_USE)

    def close(self) -> None:
        self.let_go()
        close_descriptor(self._folder)
        with _spare_lock:
            _spare.append((self._path, self._database))
            if self._index is not None:
                _spare.append((f"{self._path}-shm", self._index))
            for path, descriptor in list(_spare):
                in_use = inode_of(f"{path.removesuffix('-shm')}-shm")
                if not (in_use and _is_file(descriptor, path)):
                    _spare.remove((path, descriptor))
                    close_descriptor(descriptor)


def inode_of(path: str | os.PathLike[str]) -> int:
    """The file's inode, or 0 if there is no such file."""
    with suppress(OSError):
        return os.stat(path).st_ino
    return 0


def _borrow(path: str, flags: int = 0) -> int:
    with _spare_lock:
        for spare in _spare:
            if spare[0] == path and _is_file(spare[1], path):
                _spare.remove(spare)
                return spare[1]
    return open_descriptor(path, os.O_RDONLY | flags)


def _is_file(descriptor: int, path: str) -> bool:
    return os.fstat(descriptor).st_ino == inode_of(path)


def _set_lock(descriptor: int, kind: int, place: tuple[int, int]) -> None:
    if sys.platform == "linux":  # Open file description locks are Linux's own.
        request = struct.pack("hhqqi0q", kind, os.SEEK_SET, *place, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
