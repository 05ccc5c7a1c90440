"""Every operation on the stored sessions, each with its SQL."""

import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from sqlite3 import Connection

import msgspec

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
from harness_host.store._words import index_words, match_query
from harness_protocol import Binding, Entry, TurnResult, entry_text

Entries = Mapping[int, Entry]
"""Some of a turn's entries, by their position in the turn."""
Bindings = Mapping[str, StoredBinding]
"""Some of a session's bindings, by runtime."""

_decode_entry = msgspec.json.Decoder(Entry).decode


class Store:
    """The sessions of one state directory.

    Each method is one transaction, which runs in a thread. Cancelling its caller does not stop it.
    Any of them may raise `StorageError`. A `key` names a session, and `turn` is a turn's number.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "sessions.db"
        self.leases = Leases(state_dir)
        # Two connections, so that a slow search or a long transcript holds up no turn.
        self._turns, self._browsing = Database(self.path), Database(self.path)

    async def session_state(self, key: str) -> SessionState:
        return await self._turns.read(_session_state, key)

    async def sessions(self) -> list[SessionInfo]:
        """Every session, the one used last first."""

        def read(db: Connection) -> list[SessionInfo]:
            rows = db.execute(
                """SELECT key, channel, model, runtime, turns, created_at, updated_at
                   FROM sessions ORDER BY updated_at DESC"""
            )
            return [
                SessionInfo(key, channel, model, runtime, turns, _date(created), _date(updated))
                for key, channel, model, runtime, turns, created, updated in rows
            ]

        return await self._browsing.read(read)

    async def transcript(self, key: str, *, archived: bool) -> list[TranscriptEntry]:
        """A session's entries, oldest first. `archived` adds those from before each reset.

        A turn whose process died is still stored as running. It is reported as interrupted, unless
        someone holds the session and the turn is its latest or waits behind that.
        """

        def read(db: Connection) -> list[TranscriptEntry]:
            busy = self.leases.is_held(key)
            rows = db.execute(
                """SELECT body, turns.id, time, turns.model, turns.runtime, status,
                          json_extract(result, '$.error'), turns.epoch < sessions.epoch,
                          last_turn AND number >= last_turn
                   FROM sessions JOIN turns ON session = key JOIN entries ON turn = number
                   WHERE key = ? AND (? OR turns.epoch = sessions.epoch)
                   ORDER BY number, position""",
                [key, archived],
            )
            return [
                msgspec.convert(
                    msgspec.json.decode(body)
                    | {
                        "turnId": turn_id,
                        "time": _date(at),
                        "model": model,
                        "runtime": runtime,
                        "turnStatus": _turn_status(status, may_be_alive=busy and last),
                        "turnError": error and msgspec.json.decode(error),
                        "archived": bool(old),
                    },
                    TranscriptEntry,
                )
                for body, turn_id, at, model, runtime, status, error, old, last in rows
            ]

        return await self._browsing.read(read)

    async def search(self, words: str, *, session: str | None, limit: int) -> list[SearchHit]:
        """The entries that hold all the words, newest first."""

        def read(db: Connection) -> list[SearchHit]:
            if not (query := match_query(words)):
                return []
            rows = db.execute(
                """SELECT key, turns.id, body, time, turns.epoch < sessions.epoch
                   FROM search CROSS JOIN entries ON entries.id = search.rowid
                        CROSS JOIN turns ON number = turn CROSS JOIN sessions ON key = session
                   WHERE search MATCH :query AND (:key IS NULL OR key = :key)
                   ORDER BY search.rowid DESC LIMIT :limit""",
                {"query": query, "key": session, "limit": limit},
            )
            return [
                SearchHit(key, turn_id, entry.role, entry_text(entry), _date(at), bool(old))
                for key, turn_id, body, at, old in rows
                for entry in [_decode_entry(body)]
            ]

        return await self._browsing.read(read)

    async def history(
        self, turn: int, *, after: int, tokens: int, summaries_of: str | None
    ) -> History:
        """The newest entries between two turns that fit in `tokens`."""

        def read(db: Connection) -> History:
            return fit(_entries_before(db, turn, after), tokens, summaries_of=summaries_of)

        return await self._turns.read(read)

    async def set_model(self, key: str, model: str | None) -> None:
        """Store the model for a session's later turns, or with None forget it."""

        def write(db: Connection) -> None:
            if model is not None:
                _touch(db, key)
            db.execute("UPDATE sessions SET chosen_model = ? WHERE key = ?", [model, key])

        await self._turns.write(write)

    async def add_turn(self, key: str, id: str, entries: Entries) -> int:
        """Store a turn that has not begun, and return its number.

        This needs no lease, because no model is shown the turn until it begins.
        """
        return await self._turns.write(_add_turn, key, id, entries)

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

        def write(db: Connection) -> tuple[int, SessionState]:
            state = _session_state(db, key)  # Another process may have reset it meanwhile.
            # Numbers must follow the conversation's order. If a later turn got the session first,
            # or the session was reset, this turn is stored again under a new number.
            in_order = """SELECT 1 FROM turns JOIN sessions ON key = session WHERE number = ?
                          AND number > last_turn AND turns.epoch = sessions.epoch"""
            turn = number
            if turn and not db.execute(in_order, [turn]).fetchone():
                db.execute("DELETE FROM turns WHERE number = ?", [turn])
                turn = 0
            turn = turn or _add_turn(db, key, id, entries)
            db.execute(
                "UPDATE turns SET model = ?, runtime = ?, heard = 1 WHERE number = ?",
                [model, runtime, turn],
            )
            db.execute(
                "UPDATE sessions SET channel = ?, turns = turns + 1, last_turn = ? WHERE key = ?",
                [channel, turn, key],
            )
            return turn, state

        return await self._turns.write(write)

    async def put_entries(self, turn: int, entries: Entries) -> None:
        """Add or replace a turn's entries. Nothing happens if the turn has been deleted."""
        await self._turns.write(_put_entries, turn, entries)

    async def put_bindings(self, turn: int, bindings: Bindings) -> None:
        """Store bindings, unless the session has been reset since the turn began."""
        await self._turns.write(_put_bindings, turn, bindings)

    async def end_turn(
        self, turn: int, entries: Entries, bindings: Bindings, result: TurnResult, *, heard: bool
    ) -> None:
        """Store a turn's result and last changes. It is in later history only if `heard`."""

        def write(db: Connection) -> None:
            _put_entries(db, turn, entries)
            _put_bindings(db, turn, bindings)
            db.execute(
                """UPDATE turns SET status = ?, model = ?, runtime = coalesce(?, runtime),
                   heard = ?, result = ? WHERE number = ?""",
                [result.status, result.model, result.runtime, heard, _json(result), turn],
            )
            if heard:
                db.execute(
                    """UPDATE sessions SET model = ?, runtime = coalesce(?, runtime), updated_at = ?
                       WHERE key = (SELECT session FROM turns WHERE number = ?)
                         AND last_turn = ?""",
                    [result.model, result.runtime, time.time(), turn, turn],
                )

        await self._turns.write(write)

    async def reset(self, key: str) -> dict[str, Binding] | None:
        """Start afresh. Returns the dropped bindings, or None if there is no such session."""

        def write(db: Connection) -> dict[str, Binding] | None:
            dropped = _drop_bindings(db, key)
            changed = db.execute(
                """UPDATE sessions SET epoch = epoch + 1, model = NULL, runtime = NULL, turns = 0,
                   last_turn = 0, updated_at = ? WHERE key = ?""",
                [time.time(), key],
            )
            return dropped if changed.rowcount else None

        return await self._turns.write(write)

    async def delete(self, key: str) -> dict[str, Binding] | None:
        """Remove a session. Returns the dropped bindings, or None if there is no session."""

        def write(db: Connection) -> dict[str, Binding] | None:
            dropped = _drop_bindings(db, key)
            if not db.execute("DELETE FROM sessions WHERE key = ?", [key]).rowcount:
                return None
            # Until its segments are merged, the index keeps the words of deleted rows.
            db.execute("INSERT INTO search (search) VALUES ('optimize')")
            return dropped

        dropped = await self._turns.write(write)
        await self._turns.empty_log()  # The write-ahead log still has the deleted text.
        return dropped

    async def aclose(self) -> None:
        await self._turns.aclose()
        await self._browsing.aclose()


def _session_state(db: Connection, key: str) -> SessionState:
    row = db.execute(
        "SELECT channel, chosen_model, runtime, turns, last_turn FROM sessions WHERE key = ?", [key]
    ).fetchone()
    if row is None:
        return SessionState()
    channel, chosen_model, runtime, turns, last_turn = row
    return SessionState(channel, chosen_model, runtime, turns, last_turn, _bindings(db, key))


def _add_turn(db: Connection, key: str, id: str, entries: Entries) -> int:
    _touch(db, key)
    number = db.execute(
        """INSERT INTO turns (id, session, epoch, heard)
           SELECT ?, key, epoch, 0 FROM sessions WHERE key = ?""",
        [id, key],
    ).lastrowid
    assert number is not None
    _put_entries(db, number, entries)
    return number


def _put_entries(db: Connection, turn: int, entries: Entries) -> None:
    if not entries:
        return
    rows = [(at, _json(entry), index_words(entry)) for at, entry in entries.items()]
    # One statement inserts all rows, since each statement takes the GIL from the event loop again.
    values = {"turn": turn, "now": time.time(), "rows": _json(rows)}
    db.execute(
        """INSERT INTO entries (turn, position, time, body)
           SELECT number, json_extract(value, '$[0]'), :now, json_extract(value, '$[1]')
           FROM turns, json_each(:rows) WHERE number = :turn
           ON CONFLICT DO UPDATE SET body = excluded.body""",
        values,
    )
    db.execute(
        """INSERT OR REPLACE INTO search (rowid, words)
           SELECT entries.id, json_extract(value, '$[2]') FROM json_each(:rows)
           CROSS JOIN entries ON turn = :turn AND position = json_extract(value, '$[0]')""",
        values,
    )


def _put_bindings(db: Connection, turn: int, bindings: Bindings) -> None:
    for (key,) in db.execute(
        """SELECT key FROM turns JOIN sessions ON key = session AND turns.epoch = sessions.epoch
           WHERE number = ?""",
        [turn],
    ).fetchall():
        for runtime, binding in bindings.items():
            db.execute("REPLACE INTO bindings VALUES (?, ?, ?)", [key, runtime, _json(binding)])


def _entries_before(db: Connection, turn: int, after: int) -> Iterator[tuple[int, str, Entry]]:
    """The entries between two turns, each with its turn and runtime: newest first, and lazily."""
    rows = db.execute(
        """SELECT number, runtime, body FROM turns JOIN entries ON turn = number
           WHERE (session, epoch) = (SELECT session, epoch FROM turns WHERE number = :turn)
             AND number > :after AND number < :turn AND heard
           ORDER BY number DESC, position DESC""",
        {"turn": turn, "after": after},
    )
    try:
        for number, runtime, body in rows:
            yield number, runtime, _decode_entry(body)
    finally:
        rows.close()


def _drop_bindings(db: Connection, key: str) -> dict[str, Binding]:
    dropped = {runtime: stored.binding for runtime, stored in _bindings(db, key).items()}
    db.execute("DELETE FROM bindings WHERE session = ?", [key])
    return dropped


def _bindings(db: Connection, key: str) -> dict[str, StoredBinding]:
    rows = db.execute("SELECT runtime, body FROM bindings WHERE session = ?", [key])
    return {runtime: msgspec.json.decode(body, type=StoredBinding) for runtime, body in rows}


def _turn_status(stored: str, *, may_be_alive: bool) -> str:
    return "interrupted" if stored == "running" and not may_be_alive else stored


def _touch(db: Connection, key: str) -> None:
    db.execute(
        """INSERT INTO sessions (key, created_at, updated_at) VALUES (:key, :now, :now)
           ON CONFLICT DO UPDATE SET updated_at = :now""",
        {"key": key, "now": time.time()},
    )


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
