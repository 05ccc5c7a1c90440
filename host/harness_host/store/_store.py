"""The store as the host uses it: async, one transaction per call, and clear errors."""

import sqlite3
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import anyio
import anyio.to_thread
import msgspec

from harness_host.store import _sql
from harness_host.store._budget import fit
from harness_host.store._format import LOCK_SECONDS, connect
from harness_host.store._lease import Leases
from harness_host.store._records import (
    History,
    SearchHit,
    SessionInfo,
    SessionState,
    StoredBinding,
    TranscriptEntry,
)
from harness_protocol import Binding, Entry, TurnResult
from harness_protocol.errors import StorageError

T = TypeVar("T")
Args = TypeVarTuple("Args")
Entries = Mapping[int, Entry]
Bindings = Mapping[str, StoredBinding | None]

_UNWRITABLE = "make the state directory writable, or set HARNESS_HOST_HOME to another"
_DAMAGED = "restore it from a backup, or move it away to start afresh"
_REMEDIES = {
    sqlite3.SQLITE_BUSY: "another program holds its write lock; close that, and try again",
    sqlite3.SQLITE_FULL: "free some disk space, and try again",
    sqlite3.SQLITE_IOERR: "check that the disk works and is not full",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


class Store:
    """Opens its database when first used. Every failure is a `StorageError`.

    A call that has begun is finished even if its caller is cancelled.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "sessions.db"
        self.leases = Leases(state_dir)
        self._db: sqlite3.Connection | None = None
        self._patience = LOCK_SECONDS
        # Our own limiter: users' blocking tools can exhaust the default one.
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def session_state(self, key: str) -> SessionState:
        return await self._read(_sql.session_state, key)

    async def sessions(self) -> list[SessionInfo]:
        return await self._read(_sql.sessions)

    async def transcript(self, key: str, *, archived: bool) -> list[TranscriptEntry]:
        def read(db: sqlite3.Connection) -> list[TranscriptEntry]:
            return _sql.transcript(db, key, archived, self.leases.is_held(key))

        return await self._read(read)

    async def search(self, words: str, *, session: str | None, limit: int) -> list[SearchHit]:
        return await self._read(_sql.search, words, session, limit)

    async def history(
        self, turn: int, *, after: int, tokens: int, summaries_of: str | None
    ) -> History:
        """The newest entries between two turns that fit in `tokens`."""

        def read(db: sqlite3.Connection) -> History:
            return fit(_sql.entries_before(db, turn, after), tokens, summaries_of=summaries_of)

        return await self._read(read)

    async def set_model(self, key: str, model: str | None) -> None:
        await self._write(_sql.set_model, key, model)

    async def add_turn(self, key: str, id: str, entries: Entries) -> int:
        return await self._write(_sql.add_turn, key, id, entries)

    async def begin_turn(
        self,
        key: str,
        id: str,
        number: int,
        channel: str | None,
        model: str,
        runtime: str,
        entries: Entries,
    ) -> int:
        """Returns the turn's number. The caller holds the session's lease."""
        return await self._write(_sql.begin_turn, key, id, number, channel, model, runtime, entries)

    async def put_entries(self, turn: int, entries: Entries) -> None:
        await self._write(_sql.put_entries, turn, entries)

    async def put_bindings(self, turn: int, bindings: Bindings) -> None:
        await self._write(_sql.put_bindings, turn, bindings)

    async def end_turn(
        self, turn: int, entries: Entries, bindings: Bindings, result: TurnResult, *, heard: bool
    ) -> None:
        await self._write(_sql.end_turn, turn, entries, bindings, result, heard)

    async def reset(self, key: str) -> dict[str, Binding] | None:
        return await self._write(_sql.reset, key)

    async def delete(self, key: str) -> dict[str, Binding] | None:
        dropped = await self._write(_sql.delete, key)
        await anyio.to_thread.run_sync(self._empty_log, limiter=self._one_at_a_time)
        return dropped

    async def aclose(self) -> None:
        if self._db is not None:
            await anyio.to_thread.run_sync(self._db.close, limiter=self._one_at_a_time)

    async def _read(self, query: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        return await self._submit("BEGIN", lambda db: query(db, *args))

    async def _write(self, query: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        return await self._submit("BEGIN IMMEDIATE", lambda db: query(db, *args))

    async def _submit(self, begin: str, query: Callable[[sqlite3.Connection], T]) -> T:
        return await anyio.to_thread.run_sync(
            self._transact, begin, query, time.monotonic(), limiter=self._one_at_a_time
        )

    def _transact(self, begin: str, query: Callable[[sqlite3.Connection], T], asked: float) -> T:
        try:
            db = self._db = self._db or connect(self.path)
            # Time in our own queue counts, or fifty callers would wait for a lock fifty times.
            self._wait_for_locks(db, max(LOCK_SECONDS - int(time.monotonic() - asked), 0))
            with db:
                db.execute(begin)
                return query(db)
        except sqlite3.Error as error:
            remedy = _REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, _UNWRITABLE)
            raise StorageError(f"cannot use {self.path}: {error}; {remedy}") from None
        except msgspec.MsgspecError as error:
            raise StorageError(f"{self.path} holds a damaged row: {error}; {_DAMAGED}") from None
        except OSError as error:
            raise StorageError(f"cannot use {self.path}: {error.strerror}; {_UNWRITABLE}") from None

    def _wait_for_locks(self, db: sqlite3.Connection, seconds: int) -> None:
        if seconds != self._patience:
            db.execute(f"PRAGMA busy_timeout = {max(seconds * 1000, 100)}")
            self._patience = seconds

    def _empty_log(self) -> None:
        """Deleted text stays in the write-ahead log until that is emptied."""
        assert self._db is not None
        with suppress(sqlite3.Error):  # The deletion itself is committed.
            self._wait_for_locks(self._db, 0)
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
