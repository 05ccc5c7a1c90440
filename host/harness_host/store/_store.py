"""Every operation on the stored sessions."""

import math
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import TypeVar, TypeVarTuple

import anyio

from harness_host.store import _erasing, _reading, _writing
from harness_host.store._connection import require_room
from harness_host.store._content import Entries, batches, is_small, pack, spaced
from harness_host.store._database import Database
from harness_host.store._lease import Leases
from harness_host.store._records import (
    Erasure,
    History,
    Leftovers,
    Omission,
    SearchHit,
    SessionInfo,
    SessionState,
    TranscriptEntry,
)
from harness_host.store._words import match_query
from harness_host.store._writing import Bindings
from harness_protocol import Binding, TurnResult, run_in_thread
from harness_protocol.errors import StorageError

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SHORTEST_REST_SECONDS = 0.002  # Longer than another process takes to notice that the lock is free.
_LONGEST_REST_SECONDS = 0.1
_LOG_WAIT_SECONDS = 1
_LOG_ROOM_BYTES = 6 << 20  # What the log grows to before SQLite copies it to the database.


class Store:
    """The sessions of one state directory.

    The work runs in threads. A method is one transaction, unless its work has no bound: then it
    goes in short steps, and other sessions' turns come between them. Any method may raise
    `StorageError`. A `key` names a session, and `turn` is a turn's number.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "sessions.db"
        self.leases = Leases(state_dir)
        # Two connections, so that a slow search or a long transcript holds up no turn.
        self._turns, self._browsing = Database(self.path), Database(self.path)
        self._stepping, self._rested_at = anyio.Lock(), -math.inf
        self._threads = anyio.CapacityLimiter(2)

    @property
    def is_locked(self) -> bool:
        """Whether another program's lock has just kept a write out."""
        return self._turns.is_locked

    def insisting(self, hurried: Callable[[], bool]) -> AbstractContextManager[None]:
        """Shield a block of writes. It waits less for a lock once `hurried` returns True."""
        return self._turns.insisting(hurried)

    async def check_writable(self) -> None:
        await self._turns.write(lambda _: None)

    async def session_state(self, key: str) -> SessionState:
        return await self._turns.read(_reading.session_state, key)

    async def sessions(self) -> list[SessionInfo]:
        """Every session, the one used last first."""
        return await self._browsing.read(_reading.sessions)

    async def transcript(self, key: str, *, archived: bool) -> list[TranscriptEntry]:
        """A session's entries, oldest first. `archived` adds those from before each reset.

        A turn whose process died is still stored as running. It is reported as interrupted, unless
        someone holds the session and the turn is its latest or waits behind that.
        """
        pages = _reading.TranscriptPages(key, self.leases.is_held, archived=archived)
        while await self._browsing.read(pages.read_next):
            pass
        return pages.entries

    async def search(self, words: str, *, session: str | None, limit: int) -> list[SearchHit]:
        """The entries that hold all the words, newest first."""
        if not (query := await self._browsing.read(lambda _: match_query(words))):
            return []
        phrases = [spaced(phrase) for phrase in query]
        pages = _reading.SearchPages(phrases, session, limit)
        while await self._browsing.read(pages.read_next):
            pass
        return pages.hits

    async def history(
        self,
        turn: int,
        *,
        after: int,
        tokens: int,
        summaries_of: str | None,
        omissions: Sequence[Omission] = (),
        data_of: str | None = None,
    ) -> History:
        """The newest entries between two turns that fit in `tokens`, less the `omissions`.

        Only the entries of the runtime `data_of` keep their `provider_data`.
        """
        query = (turn, after, tokens, summaries_of, omissions, data_of)
        with suppress(_reading.TooLongError):
            return await self._turns.read(_reading.history, *query, True)
        return await self._browsing.read(_reading.history, *query, False)

    async def first_failure(self, turn: int, kind: str) -> int | None:
        """The first turn to fail with this kind, between the last completed turn and `turn`."""
        return await self._browsing.read(_reading.first_failure, turn, kind)

    async def set_model(self, key: str, model: str | None) -> None:
        """Store the model for a session's later turns, or with None forget it."""
        await self._turns.write(_writing.set_model, key, model)

    async def add_turn(self, key: str, id: str, entries: Entries) -> int:
        """Store a turn that has not begun, and return its number.

        This needs no lease, because no model is shown the turn until it begins.
        """
        if is_small(entries):
            return await self._turns.write(_writing.add_turn, key, id, pack(entries))
        turn = await self._turns.write(_writing.add_turn, key, id, {})
        await self.put_entries(turn, entries)
        return turn

    async def begin_turn(
        self,
        key: str,
        id: str,
        number: int,
        channel: str | None,
        model: str,
        runtime: str,
        entries: Entries,
    ) -> tuple[int, SessionState]:
        """Make a turn its session's latest. The caller holds the session's lease.

        `number` is the one that `add_turn` gave it, or 0. Returns its number, which may have
        changed, and the session as it was just before.
        """
        rows = pack(entries) if is_small(entries) else None
        while not (
            begun := await self._turns.write(
                _writing.begin_turn, key, id, number, channel, model, runtime, rows
            )
        ):
            number = await self.add_turn(key, id, entries)
        return begun

    async def put_entries(self, turn: int, entries: Entries) -> None:
        """Add or replace a turn's entries. A deleted turn stays deleted.

        A large entry appears only once all its pieces are stored.
        """
        if is_small(entries):
            await self._turns.write(_writing.put_entries, turn, pack(entries))
            return
        failure = None
        for batch in batches(entries):
            async with self._step():
                rows = await run_in_thread(pack, batch, limiter=self._threads)
            try:
                # Each piece is a commit, so an entry that does not fit would leave the disk full.
                if size := sum(row.size for row in rows.values()):
                    require_room(self.path, size + _LOG_ROOM_BYTES, "store a large entry")
            except StorageError as error:
                failure = error  # The other entries may still fit.
                continue
            for row in rows.values():
                for part, data in row.pieces():
                    await self._write_step(_writing.put_piece, turn, row.content, part, data)
            for content in await self._write_step(_writing.replace_entries, turn, rows):
                while await self._write_step(_writing.drop_piece, turn, content):
                    pass
        if failure is not None:
            raise failure

    async def put_bindings(self, turn: int, bindings: Bindings, *, key: str | None = None) -> None:
        """Store bindings, unless the session has been reset or deleted since the turn began.

        In that case they become erasures of the session `key`.
        """
        await self._turns.write(_writing.put_bindings, key, turn, bindings)

    async def end_turn(
        self,
        turn: int,
        entries: Entries,
        bindings: Bindings,
        result: TurnResult,
        *,
        heard: bool,
        key: str | None = None,
        omissions: Sequence[Omission] = (),
    ) -> bool:
        """Store a turn's result and its last changes. It is in later history only if `heard`.

        Returns False if the session has been reset or deleted since the turn began. `key` is as
        for `put_bindings`. Any `omissions` replace the session's.
        """
        if not is_small(entries):
            await self.put_entries(turn, entries)
            entries = {}
        changes = (pack(entries), bindings, omissions)
        return await self._turns.write(_writing.end_turn, key, turn, *changes, result, heard)

    async def reset(self, key: str, runtimes: Iterable[str] = ()) -> dict[str, Binding] | None:
        """Start afresh. Returns the dropped bindings, or None if there is no such session.

        This records an erasure for each binding, and for each of `runtimes` that has none.
        """
        return await self._turns.write(_erasing.reset, key, runtimes)

    async def hide(self, key: str, runtimes: Iterable[str] = ()) -> int | None:
        """The quick half of `delete`. Returns the session's id for `wipe`, if there was one."""
        return await self._turns.write(_erasing.hide, key, runtimes)

    async def delete(self, key: str) -> dict[str, Binding] | None:
        """Remove a session. Returns the dropped bindings, or None if there is no such session."""
        bindings = await self.reset(key)
        if (session := await self.hide(key)) is not None:
            await self.wipe(session)
        return bindings

    async def wipe(self, session: int) -> bool:
        """Take a deleted session's text off the disk. False if a reader keeps some of it there."""
        while await self._write_step(_erasing.wipe_some, session):
            pass
        if not await self.empty_log():
            return False
        await self._turns.write(_erasing.forget, session)
        return True

    async def empty_log(self) -> bool:
        """Empty the write-ahead log, which keeps deleted rows. False if a reader prevents that."""
        deadline = anyio.current_time() + _LOG_WAIT_SECONDS
        while True:
            async with self._step():
                if await self._turns.empty_log():
                    return True
            if anyio.current_time() > deadline:
                return False

    async def erasures(self, key: str) -> tuple[Erasure, ...]:
        return await self._turns.read(_erasing.erasures, key)

    async def clear_erasures(self, done: Iterable[Erasure]) -> None:
        await self._turns.write(_erasing.clear_erasures, done)

    async def leftovers(self) -> Leftovers:
        return await self._turns.read(_erasing.leftovers)

    async def aclose(self) -> None:
        await self._turns.aclose()
        await self._browsing.aclose()

    async def _write_step(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        async with self._step():
            return await self._turns.write(query, *args)

    @asynccontextmanager
    async def _step(self) -> AsyncIterator[None]:
        """One step of some long work. Steps run one at a time, with a rest after each.

        The rest leaves the write lock to other processes, and the GIL to the event loop.
        """
        async with self._stepping:
            await anyio.sleep_until(self._rested_at)
            began = anyio.current_time()
            yield
            now = anyio.current_time()
            rest = min(max((now - began) / 2, _SHORTEST_REST_SECONDS), _LONGEST_REST_SECONDS)
            self._rested_at = now + rest
