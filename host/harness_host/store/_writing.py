"""The queries that store a turn. Each runs inside its caller's transaction."""

import json
import time
from collections.abc import Mapping, Sequence
from sqlite3 import Connection

import msgspec
from msgspec.structs import replace

from harness_host.store._content import Packed
from harness_host.store._erasing import add_erasure, has_erasures
from harness_host.store._reading import session_state
from harness_host.store._records import Omission, SessionState, StoredBinding
from harness_host.store._slots import fill_slots, padded, rows_of
from harness_protocol import TurnResult

Rows = Mapping[int, Packed]
"""Some of a turn's entries, by their position in the turn."""
Bindings = Mapping[str, StoredBinding]
"""Some of a session's bindings, by runtime."""

# A turn of another process can outlast its session's delete, and must then store nothing more.
_LIVE_TURNS = "turns JOIN sessions ON sessions.id = session AND key IS NOT NULL"


def set_model(db: Connection, key: str, model: str | None) -> None:
    if model is not None:
        _touch(db, key)
    db.execute("UPDATE sessions SET chosen_model = ? WHERE key = ?", [model, key])


def add_turn(db: Connection, key: str, id: str, rows: Rows) -> int:
    _touch(db, key)
    number = db.execute(
        """INSERT INTO turns (id, session, epoch, heard)
           SELECT ?, id, epoch, 0 FROM sessions WHERE key = ?""",
        [id, key],
    ).lastrowid
    assert number is not None
    _insert_entries(db, number, rows)
    return number


def begin_turn(
    db: Connection,
    key: str,
    id: str,
    number: int,
    channel: str | None,
    model: str,
    runtime: str,
    rows: Rows | None,
) -> tuple[int, SessionState] | None:
    """See `Store.begin_turn`. Returns None if the turn is not stored and `rows` is None."""
    state = session_state(db, key)  # Another process may have reset it meanwhile.
    in_order = f"""SELECT number > last_turn AND turns.epoch = sessions.epoch FROM {_LIVE_TURNS}
                   WHERE number = ?"""
    stored = db.execute(in_order, [number]).fetchone() if number else None
    if stored is None:
        if rows is None:
            return None
        number = add_turn(db, key, id, rows)
    elif not stored[0]:
        # Numbers must follow the conversation's order. If a later turn got the session first, or
        # the session was reset, this turn moves to a new number.
        old, number = number, add_turn(db, key, id, {})
        db.execute(
            "UPDATE entries SET turn = ?, time = ? WHERE turn = ?", [number, time.time(), old]
        )
        db.execute("DELETE FROM turns WHERE number = ?", [old])
    db.execute(
        "UPDATE turns SET model = ?, runtime = ?, heard = 1 WHERE number = ?",
        [model, runtime, number],
    )
    db.execute(
        "UPDATE sessions SET channel = ?, turns = turns + 1, last_turn = ? WHERE key = ?",
        [channel, number, key],
    )
    return number, replace(state, has_erasures=has_erasures(db, key))


def put_entries(db: Connection, turn: int, rows: Rows) -> None:
    if rows and _live_session(db, turn):
        _insert_entries(db, turn, rows)


def replace_entries(db: Connection, turn: int, rows: Rows) -> list[int]:
    """Like `put_entries`, but returns the `content` of each large entry that it replaced."""
    replaced = db.execute(
        f"""SELECT content FROM entries
            WHERE turn = ? AND position IN ({rows_of(len(rows), 1)}) AND content IS NOT NULL""",
        [turn, *rows],
    ).fetchall()
    put_entries(db, turn, rows)
    return [content for (content,) in replaced]


def put_piece(db: Connection, turn: int, content: int | None, part: int, data: bytes) -> None:
    if session := _live_session(db, turn):
        db.execute(
            "INSERT INTO pieces (session, content, part, slot, size) VALUES (?, ?, ?, ?, ?)",
            [session, content, part, *fill_slots(db, [padded(data)]), len(data)],
        )


def drop_piece(db: Connection, turn: int, content: int) -> bool:
    """Remove one piece of an entry that was replaced. False if none was left."""
    dropped = db.execute(
        """DELETE FROM pieces WHERE id = (
               SELECT pieces.id FROM turns JOIN pieces USING (session)
               WHERE number = ? AND content = ?
           )""",
        [turn, content],
    )
    return dropped.rowcount > 0


def put_bindings(db: Connection, key: str | None, turn: int, bindings: Bindings) -> bool:
    """Store bindings. False if the session has been reset or deleted since the turn began."""
    current = db.execute(
        f"SELECT session FROM {_LIVE_TURNS} WHERE number = ? AND turns.epoch = sessions.epoch",
        [turn],
    ).fetchone()
    for runtime, stored in bindings.items():
        if current:
            db.execute("REPLACE INTO bindings VALUES (?, ?, ?)", [*current, runtime, _json(stored)])
        elif key is not None:  # Whoever reset the session may not have known of this thread.
            add_erasure(db, key, runtime, stored.binding)
    return current is not None


def end_turn(
    db: Connection,
    key: str | None,
    turn: int,
    rows: Rows,
    bindings: Bindings,
    omissions: Sequence[Omission],
    result: TurnResult,
    heard: bool,
) -> bool:
    is_current = put_bindings(db, key, turn, bindings)
    if not (is_current or _live_session(db, turn)):
        return False
    _insert_entries(db, turn, rows)
    db.execute(
        """UPDATE turns SET status = ?, model = ?, runtime = coalesce(?, runtime), heard = ?,
           result = ? WHERE number = ?""",
        [result.status, result.model, result.runtime, heard, _json(result), turn],
    )
    if omissions and is_current:
        db.execute("UPDATE sessions SET omissions = ? WHERE key = ?", [_json(omissions), key])
    if heard:
        db.execute(
            """UPDATE sessions SET model = ?, runtime = coalesce(?, runtime), updated_at = ?
               WHERE key = ? AND last_turn = ?""",
            [result.model, result.runtime, time.time(), key, turn],
        )
    return is_current


def _touch(db: Connection, key: str) -> None:
    values = {"key": key, "now": time.time()}
    if not db.execute("UPDATE sessions SET updated_at = :now WHERE key = :key", values).rowcount:
        db.execute(
            "INSERT INTO sessions (key, created_at, updated_at) VALUES (:key, :now, :now)", values
        )


def _live_session(db: Connection, turn: int) -> int | None:
    found = db.execute(f"SELECT session FROM {_LIVE_TURNS} WHERE number = ?", [turn]).fetchone()
    return found[0] if found else None


def _insert_entries(db: Connection, turn: int, rows: Rows) -> None:
    if not rows:
        return
    values = [data for row in rows.values() for data in (row.tokens, row.body) if data]
    slots, now = iter(fill_slots(db, values)), time.time()
    fields: list[float | None] = []
    for position, row in rows.items():
        words, body = next(slots), next(slots) if row.body else None
        size = len(row.tokens) + len(row.body or b"")
        fields += turn, position, now, words, body, row.content, size
    db.execute(
        f"""INSERT INTO entries (turn, position, time, words, body, content, size)
            {rows_of(len(rows), 7)} ON CONFLICT DO UPDATE SET (words, body, content, size)
            = (excluded.words, excluded.body, excluded.content, excluded.size)""",
        fields,
    )


def _json(value: object) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:  # An error's message can quote half a surrogate pair.
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        return text.encode(errors="replace").decode()
