"""The queries on a turn's event log. `_event_rows` says what its rows hold."""

from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from itertools import groupby
from sqlite3 import Connection

from harness_host.store._event_rows import Row, log_from_transcript, numbered, result_in
from harness_host.store._sqlite._content import load_entries
from harness_host.store._sqlite._slots import fill_slots, padded, rows_of
from harness_host.store._turn_records import LogPage
from harness_protocol import TurnResult
from harness_protocol.events import AnyEvent

_PAGE_BYTES = 1 << 20
_STEP_ROWS = 256
_LEAST_COST = 1 << 12  # The bytes that dropping a row counts for, at least.
_TURN = """SELECT place, state = 'ended', last_seq
           FROM states CROSS JOIN sessions ON sessions.id = session AND key IS NOT NULL
           WHERE states.id = ? ORDER BY copied, place DESC"""


def insert(db: Connection, place: int, rows: Sequence[Row]) -> None:
    slots = fill_slots(db, [padded(bytes(row.data)) for row in rows])
    fields = [
        field
        for row, slot in zip(rows, slots, strict=True)
        for field in (place, row.seq, row.has_deltas, slot, len(row.data))
    ]
    db.execute(
        f"INSERT INTO events (place, seq, deltas, slot, size) {rows_of(len(rows), 5)}", fields
    )


def cut(db: Connection, place: int, after: int) -> None:
    """Remove what an earlier try at writing the same events has left."""
    db.execute("DELETE FROM events WHERE place = ? AND seq > ?", [place, after])


def read(db: Connection, id: str, after: int) -> LogPage | None:
    if (turn := db.execute(_TURN, [id]).fetchone()) is None:
        return None
    place, has_ended, last_seq = turn
    if has_ended and not last_seq:
        return LogPage(list(enumerate(_from_transcript(db, place), 1))[after:], is_last=True)
    rows = db.execute(
        """SELECT seq, substr(data, 1, size) FROM events CROSS JOIN slots ON slots.id = slot
           WHERE place = ? AND seq > ? AND seq <= ? ORDER BY seq, events.id""",
        [place, min(after, last_seq), last_seq],
    )
    page: list[tuple[int, AnyEvent]] = []
    size = 0
    with closing(rows):
        for last, parts in groupby(rows, lambda row: row[0]):
            if size > _PAGE_BYTES:
                return LogPage(page, is_last=False)
            page += numbered(last, data := b"".join([part for _, part in parts]), after)
            size += len(data)
    return LogPage(page, is_last=bool(has_ended))


def result(db: Connection, id: str) -> TurnResult | None:
    _, has_ended, last_seq = db.execute(_TURN, [id]).fetchone() or (0, False, 0)
    if not (has_ended and (page := read(db, id, max(last_seq - 1, 0)))):
        return None
    return result_in(page)


def next_with_deltas(db: Connection, ended_before: datetime) -> int | None:
    """The place of a turn that ended before that time, and may still have its deltas."""
    row = db.execute(
        "SELECT place FROM states WHERE ended_at < ? AND NOT trimmed ORDER BY ended_at",
        [ended_before.timestamp()],
    ).fetchone()
    return row[0] if row else None


def drop_deltas(db: Connection, place: int | None, ended_before: datetime) -> None:
    """Drop a bounded part of the deltas of that turn, and of those that ended after it."""
    room = _STEP_ROWS * _LEAST_COST
    while place is not None:
        rows = db.execute(
            "SELECT seq, sum(size) FROM events WHERE place = ? AND deltas GROUP BY seq LIMIT ?",
            [place, _STEP_ROWS],
        ).fetchall()
        for seq, size in rows:  # The rows of one number go together, as none can be read alone.
            db.execute("DELETE FROM events WHERE place = ? AND seq = ?", [place, seq])
            if (room := room - max(size, _LEAST_COST)) <= 0:
                return
        db.execute("UPDATE states SET trimmed = 1 WHERE place = ?", [place])
        room -= _LEAST_COST
        place = next_with_deltas(db, ended_before) if room > 0 else None


def _from_transcript(db: Connection, place: int) -> list[AnyEvent]:
    id, key, number, stored = db.execute(
        """SELECT turns.id, key, number, result FROM states CROSS JOIN turns ON number = turn
           CROSS JOIN sessions ON sessions.id = turns.session WHERE place = ?""",
        [place],
    ).fetchone()
    return log_from_transcript(id, key, stored, load_entries(db, number))
