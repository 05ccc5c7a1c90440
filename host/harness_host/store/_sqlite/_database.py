"""One SQLite connection, used from async code."""

import math
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import anyio
import anyio.lowlevel
import msgspec

from harness_host.store._sqlite._connection import Connection
from harness_host.store._sqlite._fork import close_before_fork
from harness_host.store._sqlite._format import LOCK_SECONDS
from harness_host.store._sqlite._locks import UpkeepError
from harness_host.store._sqlite._thread import QueryThread
from harness_protocol.errors import StorageError

T = TypeVar("T")
Args = TypeVarTuple("Args")

_POLL_SECONDS = 0.001
_TRY_SECONDS = 0.02  # A thread waits no longer for a lock, so that its caller can be cancelled.
_HURRIED_SECONDS = 0.5  # No write of ours holds the lock this long.
_UPKEEP_SECONDS = 600

_LOCKED = "another program holds its write lock; close that, and try again"
_UNWRITABLE = "make the state directory writable, or set HARNESS_HOST_HOME to another"
_DAMAGED = "restore it from a backup, or move it away to start afresh"
_REMEDIES = {
    sqlite3.SQLITE_FULL: "free some disk space, and try again",
    sqlite3.SQLITE_IOERR: "check that the disk works and is not full",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


class _Write(NamedTuple):
    query: Callable[[sqlite3.Connection], Any]
    outcome: Future[Any]


class _Patience:
    """How long one call waits for a lock: from `since`, or else from its first refusal."""

    def __init__(self, since: float | None = None) -> None:
        self._first = self._since = since

    def ends_with(self, refusal: BlockingIOError) -> bool:
        now = time.monotonic()
        self._first, self._since = self._first or now, self._since or now
        if isinstance(refusal, UpkeepError):
            self._since = now
            return now - self._first >= _UPKEEP_SECONDS
        return now - self._since >= LOCK_SECONDS


class Database:
    """Runs queries in a thread, each in a transaction. It connects when it is first used.

    Every failure is a `StorageError`. Cancelling a call ends its wait for a lock, but a query that
    has begun is finished. Writes that wait together share one commit, so that the time that the
    disk takes to flush does not limit the turns per second.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._pid = path, os.getpid()
        self._connection: Connection | None = None
        self._inode = 0
        self._closed = False
        self._writes: deque[_Write] = deque()
        self._committed: anyio.Event | None = None  # While some caller commits for all.
        self._thread = QueryThread()
        self._in_use = threading.Lock()  # A fork, from any thread, must wait for the running query.
        self._locked_since = self._locked_at = -math.inf
        self._insisting: dict[anyio.CancelScope, tuple[float, Callable[[], bool]]] = {}
        close_before_fork(self)

    @property
    def is_locked(self) -> bool:
        """Whether a write has just failed to get the lock."""
        return time.monotonic() - self._locked_at < _HURRIED_SECONDS

    async def read(self, query: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        def read() -> T:
            with self._connected().reading() as db:
                return query(db, *args)

        patience = _Patience()
        while True:
            try:
                return await self._in_thread(read)
            except BlockingIOError as refusal:
                if patience.ends_with(refusal):
                    raise self._locked_error() from None

    async def write(self, query: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        outcome, asked = Future[T](), time.monotonic()
        self._writes.append(_Write(lambda db: query(db, *args), outcome))
        try:
            while self._committed is not None and not outcome.done():
                await self._committed.wait()
            if not outcome.done():  # Else another caller's commit has taken it along.
                await self._commit_for_all(outcome, asked)
        finally:
            outcome.cancel()
        return outcome.result()

    @contextmanager
    def insisting(self, hurried: Callable[[], bool]) -> Iterator[None]:
        """Shield a block of writes, which then gives up only if the database stays locked.

        It gives up after `LOCK_SECONDS`, or sooner once `hurried` returns True.
        """
        with anyio.CancelScope(shield=True) as scope:
            self._insisting[scope] = time.monotonic() + LOCK_SECONDS, hurried
            try:
                yield
            finally:
                del self._insisting[scope]
        if scope.cancelled_caught:
            raise self._locked_error()

    async def empty_log(self) -> bool:
        """Empty the write-ahead log. False if someone is using it."""
        with suppress(BlockingIOError):
            await self._in_thread(lambda: self._connected().empty_log())
            return True
        return False

    async def aclose(self) -> None:
        was_open, self._closed = not self._closed, True
        if was_open and self._thread.is_running and self._pid == os.getpid():
            try:
                await self._thread.run(partial(self._keep_trying, self._disconnect))
            finally:
                self._thread.stop()

    @contextmanager
    def kept_closed(self) -> Iterator[None]:
        with self._in_use:
            self._disconnect()
            yield

    @property
    def _db(self) -> sqlite3.Connection:
        return self._connected().db

    async def _in_thread(self, work: Callable[[], T]) -> T:
        if self._pid != os.getpid():
            raise StorageError(f"{self._path} was opened before a fork; make a new Host")
        if self._closed:
            raise StorageError(f"cannot use {self._path}: the Host is closed")
        return await self._thread.run(partial(self._keep_trying, work))

    def _keep_trying(self, work: Callable[[], T]) -> T:
        """Run `work`, and again for a moment while it finds a lock taken (`BlockingIOError`)."""
        deadline = time.monotonic() + _TRY_SECONDS
        while True:
            try:
                with self._in_use, self._plain_errors():
                    return work()
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    async def _commit_for_all(self, own: Future[Any], asked: float) -> None:
        """Commit the writes that wait, until our `own` is among them. Then wake their callers."""
        self._committed, patience = anyio.Event(), None
        try:
            while not own.done():
                try:
                    await self._in_thread(self._commit_waiting)
                    self._locked_at = -math.inf
                except BlockingIOError as refusal:
                    self._note_locked()
                    # Time in our queue counts, or fifty callers would wait fifty times.
                    patience = patience or _Patience(max(asked, self._locked_since))
                    if patience.ends_with(refusal):
                        raise self._locked_error() from None
                    await anyio.lowlevel.checkpoint()  # Callers that have given up withdraw now.
        finally:
            self._committed.set()
            self._committed = None

    def _commit_waiting(self) -> None:
        with self._connected().writing() as db:
            # Only now that we have the lock, since until then a caller can withdraw.
            waiting = [self._writes.popleft() for _ in range(len(self._writes))]
            if wanted := [each for each in waiting if each.outcome.set_running_or_notify_cancel()]:
                self._commit(db, wanted)

    def _commit(self, db: sqlite3.Connection, writes: list[_Write]) -> None:
        try:
            with self._plain_errors(), db:
                if not db.in_transaction:
                    db.execute("BEGIN IMMEDIATE")
                results = [write.query(db) for write in writes]
        except Exception as error:
            if len(writes) == 1:
                locked = isinstance(error, BlockingIOError)
                writes[0].outcome.set_exception(self._locked_error() if locked else error)
                return
            for write in writes:  # All were rolled back, and one may be to blame.
                self._commit(db, [write])
        else:
            for write, result in zip(writes, results, strict=True):
                write.outcome.set_result(result)

    def _note_locked(self) -> None:
        now = time.monotonic()
        if not self.is_locked:
            self._locked_since = now
        self._locked_at = now
        if now - self._locked_since >= _HURRIED_SECONDS:
            for scope, (deadline, hurried) in self._insisting.items():
                if now >= deadline or hurried():
                    scope.cancel()

    def _locked_error(self) -> StorageError:
        return StorageError(f"cannot use {self._path}: database is locked; {_LOCKED}")

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Raise `BlockingIOError` for a lock that is taken, and else `StorageError`."""
        path = self._path
        try:
            yield
        except sqlite3.Error as error:
            if (code := getattr(error, "sqlite_errorcode", 0) & 0xFF) == sqlite3.SQLITE_BUSY:
                raise BlockingIOError from None
            remedy = _REMEDIES.get(code, _UNWRITABLE)
            raise StorageError(f"cannot use {path}: {error}; {remedy}") from None
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise StorageError(f"{path} holds a damaged row: {error}; {_DAMAGED}") from None
        except BlockingIOError:
            raise
        except OSError as error:
            raise StorageError(f"cannot use {path}: {error.strerror}; {_UNWRITABLE}") from None

    def _connected(self) -> Connection:
        if self._connection is None:
            self._connection = Connection(self._path, self._inode)
            self._inode = self._connection.inode
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()
