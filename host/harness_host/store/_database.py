"""One SQLite connection, used from async code."""

import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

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


class _Write(NamedTuple):
    query: Callable[[sqlite3.Connection], Any]
    asked: float
    outcome: Future[Any]


class Database:
    """Runs queries in a thread, each in a transaction. It connects when it is first used.

    Every failure is a `StorageError`. A call that has begun is finished even if its caller is
    cancelled. Writes that wait together share one commit, so that the time that the disk takes to
    flush does not limit the turns per second.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._patience = LOCK_SECONDS
        self._writes: deque[_Write] = deque()
        self._committer = anyio.Lock(fast_acquire=True)
        # Our own limiter: users' blocking tools can exhaust the default one.
        self._one_at_a_time = anyio.CapacityLimiter(1)
        # asyncio's own cancel() frees that limiter while the thread is still at work.
        self._in_use = threading.Lock()

    async def read(self, query: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        asked = time.monotonic()
        return await self._in_thread(
            lambda: self._transact("BEGIN", lambda db: query(db, *args), asked)
        )

    async def write(self, query: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        outcome = Future[T]()
        self._writes.append(_Write(lambda db: query(db, *args), time.monotonic(), outcome))
        try:
            with anyio.CancelScope(shield=True):  # Another caller's commit may take it along.
                async with self._committer:
                    if not outcome.done():
                        await self._in_thread(self._commit_waiting)
        finally:
            outcome.cancel()
        return outcome.result()

    async def empty_log(self) -> None:
        """Empty the write-ahead log, unless someone is reading it."""
        await self._in_thread(self._checkpoint)

    async def aclose(self) -> None:
        if self._db is not None:
            await self._in_thread(self._db.close)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        def alone() -> T:
            with self._in_use:
                return work()

        return await anyio.to_thread.run_sync(alone, limiter=self._one_at_a_time)

    def _commit_waiting(self) -> None:
        waiting = [self._writes.popleft() for _ in range(len(self._writes))]
        if wanted := [write for write in waiting if write.outcome.set_running_or_notify_cancel()]:
            self._commit(wanted)

    def _commit(self, writes: list[_Write]) -> None:
        try:
            results = self._transact(
                "BEGIN IMMEDIATE", lambda db: [write.query(db) for write in writes], writes[0].asked
            )
        except Exception as error:
            if len(writes) == 1:
                writes[0].outcome.set_exception(error)
                return
            for write in writes:  # All were rolled back, and one may be to blame.
                self._commit([write])
        else:
            for write, result in zip(writes, results, strict=True):
                write.outcome.set_result(result)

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
