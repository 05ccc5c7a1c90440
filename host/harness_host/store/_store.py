"""The store as the host uses it."""

import sqlite3
from collections.abc import Mapping
from pathlib import Path

from harness_host.store import _sql
from harness_host.store._budget import fit
from harness_host.store._database import Database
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

Entries = Mapping[int, Entry]
Bindings = Mapping[str, StoredBinding]


class Store:
    """Each call is atomic, and cancelling does not stop it. It may raise `StorageError`."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "sessions.db"
        self.leases = Leases(state_dir)
        # Two connections, so that a slow search or a long transcript holds up no turn.
        self._turns, self._browsing = Database(self.path), Database(self.path)

    async def session_state(self, key: str) -> SessionState:
        return await self._turns.read(_sql.session_state, key)

    async def sessions(self) -> list[SessionInfo]:
        return await self._browsing.read(_sql.sessions)

    async def transcript(self, key: str, *, archived: bool) -> list[TranscriptEntry]:
        def read(db: sqlite3.Connection) -> list[TranscriptEntry]:
            return _sql.transcript(db, key, archived, self.leases.is_held(key))

        return await self._browsing.read(read)

    async def search(self, words: str, *, session: str | None, limit: int) -> list[SearchHit]:
        return await self._browsing.read(_sql.search, words, session, limit)

    async def history(
        self, turn: int, *, after: int, tokens: int, summaries_of: str | None
    ) -> History:
        """The newest entries between two turns that fit in `tokens`."""

        def read(db: sqlite3.Connection) -> History:
            return fit(_sql.entries_before(db, turn, after), tokens, summaries_of=summaries_of)

        return await self._turns.read(read)

    async def set_model(self, key: str, model: str | None) -> None:
        await self._turns.write(_sql.set_model, key, model)

    async def add_turn(self, key: str, id: str, entries: Entries) -> int:
        return await self._turns.write(_sql.add_turn, key, id, entries)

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
        """The turn's number, and its session just before. The caller holds the session's lease."""
        return await self._turns.write(
            _sql.begin_turn, key, id, number, channel, model, runtime, entries
        )

    async def put_entries(self, turn: int, entries: Entries) -> None:
        await self._turns.write(_sql.put_entries, turn, entries)

    async def put_bindings(self, turn: int, bindings: Bindings) -> None:
        await self._turns.write(_sql.put_bindings, turn, bindings)

    async def end_turn(
        self, turn: int, entries: Entries, bindings: Bindings, result: TurnResult, *, heard: bool
    ) -> None:
        await self._turns.write(_sql.end_turn, turn, entries, bindings, result, heard)

    async def reset(self, key: str) -> dict[str, Binding] | None:
        return await self._turns.write(_sql.reset, key)

    async def delete(self, key: str) -> dict[str, Binding] | None:
        dropped = await self._turns.write(_sql.delete, key)
        await self._turns.empty_log()  # The deleted text is still in there.
        return dropped

    async def aclose(self) -> None:
        await self._turns.aclose()
        await self._browsing.aclose()
