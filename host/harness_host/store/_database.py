"""One connection to the database: async, one transaction per call, and clear errors."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import anyio
import anyio.to_thread
import msgspec

from harness_host.store._format import LOCK_SECONDS, connect
from harness_protocol.errors import StorageError

T = TypeVar("T")
Args = TypeVarTuple("Args")

_UNWRITABLE = "make the state directory writable, or set HARNESS_HOST_HOME to another"
_DAMAGED = "restore it from a backup, or move it away to start afresh"
_REMEDIES = {
    sqlite3.SQLITE_BUSY: "another program holds its write lock; close that, and try again",
    sqlite3.SQLITE_FULL: "free some disk space, and try again",
    sqlite3.SQLITE_IOERR: "check that the disk works and is not full",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


class Database:
    """Connects when first used. Every failure is a `StorageError`.

    A call that has begun is finished even if its caller is cancelled.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._patience = LOCK_SECONDS
        # Our own limiter: users' blocking tools can exhaust the default one.
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def read(self, query: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        return await self._submit("BEGIN", lambda db: query(db, *args))

    async def write(self, query: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        return await self._submit("BEGIN IMMEDIATE", lambda db: query(db, *args))

    async def empty_log(self) -> None:
        """Empty the write-ahead log, unless someone is reading it."""
        await anyio.to_thread.run_sync(self._checkpoint, limiter=self._one_at_a_time)

    async def aclose(self) -> None:
        if self._db is not None:
            await anyio.to_thread.run_sync(self._db.close, limiter=self._one_at_a_time)

    async def _submit(self, begin: str, query: Callable[[sqlite3.Connection], T]) -> T:
        return await anyio.to_thread.run_sync(
            self._transact, begin, query, time.monotonic(), limiter=self._one_at_a_time
        )

    def _transact(self, begin: str, query: Callable[[sqlite3.Connection], T], asked: float) -> T:
        path = self._path
        try:
            db = self._connected()
            # Time in our own queue counts, or fifty callers would wait for a lock fifty times.
            self._wait_for_locks(db, max(LOCK_SECONDS - int(time.monotonic() - asked), 0))
            with db:
                db.execute(begin)
                return query(db)
        except sqlite3.Error as error:
            remedy = _REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, _UNWRITABLE)
            raise StorageError(f"cannot use {path}: {error}; {remedy}") from None
        except msgspec.MsgspecError as error:
            raise StorageError(f"{path} holds a damaged row: {error}; {_DAMAGED}") from None
        except OSError as error:
            raise StorageError(f"cannot use {path}: {error.strerror}; {_UNWRITABLE}") from None

    def _connected(self) -> sqlite3.Connection:
        if self._db is None:
            self._db, self._inode = connect(self._path), os.stat(self._path).st_ino
        # SQLite would go on writing to the unlinked file, and all of that would be lost.
        with suppress(FileNotFoundError):
            if os.stat(self._path).st_ino == self._inode:
                return self._db
        raise StorageError(f"{self._path} was removed or replaced while in use; restart the host")

    def _wait_for_locks(self, db: sqlite3.Connection, seconds: int) -> None:
        if seconds != self._patience:
            db.execute(f"PRAGMA busy_timeout = {max(seconds * 1000, 100)}")
            self._patience = seconds

    def _checkpoint(self) -> None:
        assert self._db is not None
        with suppress(sqlite3.Error):
            self._wait_for_locks(self._db, 0)
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
