"""The queries that store a turn. Each runs inside its caller's transaction."""

import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from sqlite3 import Connection
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from harness_host.store._content import Packed
from harness_host.store._event_rows import Row, bare
from harness_host.store._json import encode
from harness_host.store._records import SessionState
from harness_host.store._sqlite import _bindings, _log, _requests
from harness_host.store._sqlite._erasing import add_erasure, has_erasures
from harness_host.store._sqlite._reading import session_state
from harness_host.store._sqlite._slots import data_in, fill_slots, padded, put, rows_of
from harness_host.store._sqlite._states import Held, check_duplicate, held, require_alone
from harness_host.store._turn_records import Changes, Claim, Ending, NewTurn, UndoneError
from harness_host.store._turn_states import bound_ahead, branch_point, keeps_its_key

Rows = Mapping[int, Packed]
"""Some of a turn's entries, by their position in the turn."""


class Commit(NamedTuple):
    """Changes, with their entries and events encoded. `events` is None if those are staged."""

    changes: Changes
    entries: Rows
    events: Sequence[Row] | None


class _Spec(msgspec.Struct):
    env: dict[str, str] | None = None


def set_model(db: Connection, key: str, model: str | None) -> None:
    if model is not None:
        touch(db, key)
    db.execute("UPDATE sessions SET chosen_model = ? WHERE key = ?", [model, key])


def add(db: Connection, turn: NewTurn, owner: str | None, rows: Rows) -> Claim:
    check_duplicate(db, turn)
    if turn.alone:
        require_alone(db, turn.session)
    number = _add_row(db, turn.session, turn.id)
    state = "new" if turn.is_submitted else "queued"
    db.execute(
        """INSERT INTO states (id, turn, session, state, owner, idempotency, digest, terms)
           SELECT id, number, session, ?, ?, ?, ?, ? FROM turns WHERE number = ?""",
        [state, owner, turn.idempotency, turn.digest, turn.terms, number],
    )
    _insert_entries(db, number, rows)
    return Claim(turn.session, turn.id, number, 0)


def submit(db: Connection, turn: NewTurn, claim: Claim | None, commit: Commit, spec: bytes) -> bool:
    """Returns False if the turn was stored, but its session has been deleted since."""
    if claim is not None and not held(db, claim):
        return False
    claim = claim or add(db, turn, None, {})
    _insert_entries(db, claim.number, commit.entries)
    db.execute(
        """UPDATE states SET state = 'queued', submitted = 1, spec = ?, owner = NULL,
           fence = fence + 1 WHERE turn = ?""",
        [put(db, spec), claim.number],
    )
    return True


def begin(
    db: Connection,
    turn: NewTurn,
    claim: Claim | None,
    owner: str,
    commit: Commit,
    channel: str | None,
    model: str,
    runtime: str,
    attempt: str | None,
) -> tuple[Claim, SessionState] | None:
    """Returns None if the turn was stored, but its session has been deleted since."""
    key = turn.session
    before = session_state(db, key)  # Another process may have reset it meanwhile.
    claim = claim or add(db, turn, owner, {})
    if (found := held(db, claim)) is None:
        return None
    if found.is_undone:
        raise UndoneError
    is_new = claim.number != before.last_turn
    if claim.number < before.last_turn or not found.is_current:
        # Numbers must follow the conversation's order. If a later turn got the session first, or
        # the session was reset, this turn moves to a new number.
        claim, found = _renumber(db, claim), found._replace(is_current=True)
    db.execute(
        "UPDATE turns SET model = ?, runtime = ?, heard = 1 WHERE number = ?",
        [model, runtime, claim.number],
    )
    db.execute(
        """UPDATE sessions SET channel = ?, turns = turns + ?, last_turn = ?, branch_turn = NULL
           WHERE key = ?""",
        [channel, is_new, claim.number, key],
    )
    others, place = "session = ? AND state != 'ended' AND place != ?", [found.session, found.place]
    is_alone = not db.execute(f"SELECT 1 FROM states WHERE {others} LIMIT 1", place).fetchall()
    if not is_alone:
        db.execute(
            f"""UPDATE states SET owner = NULL, fence = fence + 1
                WHERE {others} AND state = 'running'""",
            place,
        )
    for stored in bound_ahead(before, runtime, claim.number, attempt).values():
        _bindings.put(db, found.session, runtime, stored)
    _apply(db, claim, found, commit, "state = 'running', begun = 1, reason = NULL")
    turns = before.turns - (not is_new)  # A turn that goes on has been counted already.
    return claim, replace(
        before, turns=turns, has_erasures=has_erasures(db, key), is_alone=is_alone
    )


def write(db: Connection, claim: Claim, commit: Commit) -> Held | None:
    _apply(db, claim, found := held(db, claim), commit)
    return found


def release(db: Connection, claim: Claim, commit: Commit, reason: str | None) -> None:
    if found := write(db, claim, commit):
        _requests.refuse_steers(db, found.place)
        db.execute(
            """UPDATE states SET owner = NULL, fence = fence + 1, reason = ?, state = CASE
                   WHEN state = 'new' THEN state
                   WHEN submitted AND NOT interrupted AND ? THEN 'parked'
                   ELSE 'queued' END
               WHERE place = ?""",
            [reason, _requests.waits_for_a_person(db, found.place), found.place],
        )


def end(db: Connection, claim: Claim, commit: Commit, ending: Ending) -> tuple[bool, int | None]:
    """Returns whether the turn is in the current conversation, and a `leftover` if it has one."""
    _apply(db, claim, found := held(db, claim), commit)
    if found is None:
        return False, None
    result = bare(ending.result)  # The log has the rest in slots, from which it can be erased.
    had_env = _has_env(db, found.place)
    db.execute(
        """UPDATE states SET state = 'ended', owner = NULL, spec = NULL, progress = NULL,
           reason = NULL, terms = '', ended_at = ?, usage = ?,
           idempotency = iif(?, idempotency, NULL) WHERE place = ?""",
        [time.time(), _json(ending.usage), keeps_its_key(found.state, result), found.place],
    )
    db.execute(
        """UPDATE turns SET status = ?, model = ?, runtime = coalesce(?, runtime), heard = ?,
           result = ? WHERE number = ?""",
        [result.status, result.model, result.runtime, ending.heard, _json(result), claim.number],
    )
    if binding := branch_point(claim.number, commit.changes, result):
        _bindings.keep_for_branching(db, found.session, claim.number, binding)
    if ending.omissions and found.is_current and not found.is_undone:
        omissions = _json(ending.omissions)
        db.execute("UPDATE sessions SET omissions = ? WHERE id = ?", [omissions, found.session])
    if ending.heard:
        db.execute(
            """UPDATE sessions SET model = ?, runtime = coalesce(?, runtime), updated_at = ?
               WHERE id = ? AND last_turn = ?""",
            [result.model, result.runtime, _now(), found.session, claim.number],
        )
    has_mail = found.has_mail or commit.changes.opened
    had_secret = has_mail and _requests.close_all(db, found.place)
    return found.is_current, _requests.leftover(db) if had_secret or had_env else None


def _has_env(db: Connection, place: int) -> bool:
    """Whether the turn's spec has variables, whose values may be secret."""
    (spec,) = db.execute(
        f"SELECT {data_in('spec')} FROM states WHERE place = ?", [place]
    ).fetchone()
    try:
        return bool(spec and msgspec.json.decode(spec, type=_Spec).env)
    except msgspec.DecodeError:  # A turn whose spec we cannot read must still be able to end.
        return True


def stage(db: Connection, claim: Claim, after: int, rows: Sequence[Row], is_first: bool) -> None:
    """Store events ahead of their commit. No reader sees them until `last_seq` has passed them."""
    if found := held(db, claim):
        if is_first:
            _log.cut(db, found.place, after)
            db.execute(
                "UPDATE states SET last_seq = ?, staged = 1 WHERE place = ?", [after, found.place]
            )
        _log.insert(db, found.place, rows)


def replace_entries(db: Connection, claim: Claim, rows: Rows) -> list[int]:
    """Add or replace entries, and return the `content` of each large one that was replaced."""
    replaced = db.execute(
        f"""SELECT content FROM entries
            WHERE turn = ? AND position IN ({rows_of(len(rows), 1)}) AND content IS NOT NULL""",
        [claim.number, *rows],
    ).fetchall()
    if held(db, claim):
        _insert_entries(db, claim.number, rows)
    return [content for (content,) in replaced]


def put_piece(db: Connection, claim: Claim, content: int | None, part: int, data: bytes) -> None:
    if found := held(db, claim):
        db.execute(
            "INSERT INTO pieces (session, content, part, slot, size) VALUES (?, ?, ?, ?, ?)",
            [found.session, content, part, *fill_slots(db, [padded(data)]), len(data)],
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


def _apply(
    db: Connection, claim: Claim, found: Held | None, commit: Commit, *settings: str
) -> None:
    changes = commit.changes
    for runtime, stored in changes.bindings.items():
        if found and found.is_current:
            stored = replace(stored, unsure=True) if found.is_undone else stored
            _bindings.put(db, found.session, runtime, stored)
        else:  # Whoever reset the session may not have known of this thread.
            add_erasure(db, claim.session, runtime, stored.binding)
    if found is None:
        return
    _insert_entries(db, claim.number, commit.entries)
    _requests.change(db, found.place, changes)
    for action in changes.allowed if found.is_current else ():
        db.execute("INSERT OR IGNORE INTO allowed VALUES (?, ?)", [found.session, action])
    values: dict[str, object] = {}
    if changes.events:
        values |= {"last_seq": changes.after + len(changes.events), "staged": 0}
    if commit.events:
        if found.is_staged or found.last_seq != changes.after:
            _log.cut(db, found.place, changes.after)
        _log.insert(db, found.place, commit.events)
    if changes.acted is not None:
        values["acted"] = changes.acted
    if changes.progress is not None:
        values["progress"] = put(db, changes.progress)
    if assignments := ", ".join([*(f"{name} = ?" for name in values), *settings]):
        db.execute(
            f"UPDATE states SET {assignments} WHERE place = ?", [*values.values(), found.place]
        )


def _add_row(db: Connection, key: str, id: str) -> int:
    touch(db, key)
    number = db.execute(
        """INSERT INTO turns (id, session, epoch, heard)
           SELECT ?, id, epoch, 0 FROM sessions WHERE key = ?""",
        [id, key],
    ).lastrowid
    assert number is not None
    return number


def _renumber(db: Connection, claim: Claim) -> Claim:
    old, new = claim.number, _add_row(db, claim.session, claim.id)
    db.execute("UPDATE entries SET turn = ?, time = ? WHERE turn = ?", [new, time.time(), old])
    db.execute("UPDATE states SET turn = ? WHERE turn = ?", [new, old])
    db.execute(
        """UPDATE turns SET has_files = (SELECT has_files FROM turns WHERE number = ?)
           WHERE number = ?""",
        [old, new],
    )
    db.execute("DELETE FROM turns WHERE number = ?", [old])
    return replace(claim, number=new)


def _now() -> float:
    """The time in whole microseconds, so that a page can begin exactly after a `datetime`."""
    return datetime.now(UTC).timestamp()


def touch(db: Connection, key: str) -> None:
    values = {"key": key, "now": _now()}
    if not db.execute("UPDATE sessions SET updated_at = :now WHERE key = :key", values).rowcount:
        db.execute(
            "INSERT INTO sessions (key, created_at, updated_at) VALUES (:key, :now, :now)", values
        )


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
    if any(row.has_files for row in rows.values()):
        db.execute("UPDATE turns SET has_files = 1 WHERE number = ?", [turn])


def _json(value: object) -> str:
    return encode(value).decode()
