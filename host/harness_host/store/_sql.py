"""Every query. Each function blocks, and runs inside one transaction that `Database` opens."""

import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from sqlite3 import Connection

import msgspec

from harness_host.store._records import (
    SearchHit,
    SessionInfo,
    SessionState,
    StoredBinding,
    TranscriptEntry,
)
from harness_host.store._words import index_words, match_query
from harness_protocol import Binding, Entry, TurnResult, entry_text

_decode_entry = msgspec.json.Decoder(Entry).decode


def session_state(db: Connection, key: str) -> SessionState:
    row = db.execute(
        "SELECT channel, chosen_model, runtime, turns, last_turn FROM sessions WHERE key = ?", [key]
    ).fetchone()
    if row is None:
        return SessionState()
    channel, chosen_model, runtime, turns, last_turn = row
    return SessionState(channel, chosen_model, runtime, turns, last_turn, _bindings(db, key))


def sessions(db: Connection) -> list[SessionInfo]:
    rows = db.execute(
        """SELECT key, channel, model, runtime, turns, created_at, updated_at
           FROM sessions ORDER BY updated_at DESC"""
    )
    return [
        SessionInfo(key, channel, model, runtime, turns, _date(created), _date(updated))
        for key, channel, model, runtime, turns, created, updated in rows
    ]


def set_model(db: Connection, key: str, model: str | None) -> None:
    if model is not None:
        _touch(db, key)
    db.execute("UPDATE sessions SET chosen_model = ? WHERE key = ?", [model, key])


def add_turn(db: Connection, key: str, id: str, entries: Mapping[int, Entry]) -> int:
    """Keep the message of a turn that has not begun. It needs no lease: no model sees it yet."""
    _touch(db, key)
    number = db.execute(
        """INSERT INTO turns (id, session, epoch, heard)
           SELECT ?, key, epoch, 0 FROM sessions WHERE key = ?""",
        [id, key],
    ).lastrowid
    assert number is not None
    put_entries(db, number, entries)
    return number


def begin_turn(
    db: Connection,
    key: str,
    id: str,
    number: int,
    channel: str | None,
    model: str,
    runtime: str,
    entries: Mapping[int, Entry],
) -> tuple[int, SessionState]:
    """Make a turn its session's last. `number` is the one that `add_turn` gave it, or 0."""
    state = session_state(db, key)  # Read again: another process may have reset the session.
    # Numbers follow the conversation's order, which another process may have changed since.
    in_order = """SELECT 1 FROM turns JOIN sessions ON key = session
                  WHERE number = ? AND number > last_turn AND turns.epoch = sessions.epoch"""
    if number and not db.execute(in_order, [number]).fetchone():
        db.execute("DELETE FROM turns WHERE number = ?", [number])
        number = 0
    number = number or add_turn(db, key, id, entries)
    db.execute(
        "UPDATE turns SET model = ?, runtime = ?, heard = 1 WHERE number = ?",
        [model, runtime, number],
    )
    db.execute(
        "UPDATE sessions SET channel = ?, turns = turns + 1, last_turn = ? WHERE key = ?",
        [channel, number, key],
    )
    return number, state


def put_entries(db: Connection, turn: int, entries: Mapping[int, Entry]) -> None:
    """Add or replace a turn's entries by position. Nothing happens if it has been deleted."""
    if not entries:
        return
    rows = [(at, _json(entry), index_words(entry)) for at, entry in entries.items()]
    # One statement for all rows, since each step takes the GIL back from the event loop.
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


def put_bindings(db: Connection, turn: int, bindings: Mapping[str, StoredBinding]) -> None:
    """Store bindings by runtime, unless the session was reset since the turn began."""
    for (key,) in db.execute(
        """SELECT key FROM turns JOIN sessions ON key = session AND turns.epoch = sessions.epoch
           WHERE number = ?""",
        [turn],
    ).fetchall():
        for runtime, binding in bindings.items():
            db.execute("REPLACE INTO bindings VALUES (?, ?, ?)", [key, runtime, _json(binding)])


def end_turn(
    db: Connection,
    turn: int,
    entries: Mapping[int, Entry],
    bindings: Mapping[str, StoredBinding],
    result: TurnResult,
    heard: bool,
) -> None:
    put_entries(db, turn, entries)
    put_bindings(db, turn, bindings)
    db.execute(
        """UPDATE turns SET status = ?, model = ?, runtime = coalesce(?, runtime), heard = ?,
           result = ? WHERE number = ?""",
        [result.status, result.model, result.runtime, heard, _json(result), turn],
    )
    if heard:
        db.execute(
            """UPDATE sessions SET model = ?, runtime = coalesce(?, runtime), updated_at = ?
               WHERE key = (SELECT session FROM turns WHERE number = ?) AND last_turn = ?""",
            [result.model, result.runtime, time.time(), turn, turn],
        )


def entries_before(db: Connection, turn: int, after: int) -> Iterator[tuple[int, str, Entry]]:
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


def transcript(db: Connection, key: str, archived: bool, busy: bool) -> list[TranscriptEntry]:
    """`busy` says whether anyone holds the session.

    A turn with no end was cut off, unless it is the last of a busy session, or waits behind that.
    """
    rows = db.execute(
        """SELECT body, turns.id, time, turns.model, turns.runtime, status,
                  json_extract(result, '$.error'), turns.epoch < sessions.epoch,
                  last_turn AND number >= last_turn
           FROM sessions JOIN turns ON session = key JOIN entries ON turn = number
           WHERE key = ? AND (? OR turns.epoch = sessions.epoch) ORDER BY number, position""",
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
                "turnStatus": status if status != "running" or (busy and last) else "interrupted",
                "turnError": error and msgspec.json.decode(error),
                "archived": bool(old),
            },
            TranscriptEntry,
        )
        for body, turn_id, at, model, runtime, status, error, old, last in rows
    ]


def search(db: Connection, words: str, key: str | None, limit: int) -> list[SearchHit]:
    if not (query := match_query(words)):
        return []
    rows = db.execute(
        """SELECT key, turns.id, body, time, turns.epoch < sessions.epoch
           FROM search CROSS JOIN entries ON entries.id = search.rowid
                CROSS JOIN turns ON number = turn CROSS JOIN sessions ON key = session
           WHERE search MATCH :query AND (:key IS NULL OR key = :key)
           ORDER BY search.rowid DESC LIMIT :limit""",
        {"query": query, "key": key, "limit": limit},
    )
    return [
        SearchHit(session, turn_id, entry.role, entry_text(entry), _date(at), bool(old))
        for session, turn_id, body, at, old in rows
        for entry in [_decode_entry(body)]
    ]


def reset(db: Connection, key: str) -> dict[str, Binding] | None:
    """Begin a new conversation. Returns the dropped bindings, or None if there is no session."""
    dropped = _drop_bindings(db, key)
    changed = db.execute(
        """UPDATE sessions SET epoch = epoch + 1, model = NULL, runtime = NULL, turns = 0,
           last_turn = 0, updated_at = ? WHERE key = ?""",
        [time.time(), key],
    )
    return dropped if changed.rowcount else None


def delete(db: Connection, key: str) -> dict[str, Binding] | None:
    """Remove a session. Returns what `reset` does."""
    dropped = _drop_bindings(db, key)
    if not db.execute("DELETE FROM sessions WHERE key = ?", [key]).rowcount:
        return None
    # Until its segments are merged, the index keeps the words of deleted rows.
    db.execute("INSERT INTO search (search) VALUES ('optimize')")
    return dropped


def _drop_bindings(db: Connection, key: str) -> dict[str, Binding]:
    dropped = {runtime: stored.binding for runtime, stored in _bindings(db, key).items()}
    db.execute("DELETE FROM bindings WHERE session = ?", [key])
    return dropped


def _bindings(db: Connection, key: str) -> dict[str, StoredBinding]:
    rows = db.execute("SELECT runtime, body FROM bindings WHERE session = ?", [key])
    return {runtime: msgspec.json.decode(body, type=StoredBinding) for runtime, body in rows}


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
