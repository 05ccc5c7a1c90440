"""A turn's event log as rows, and the queries on them.

A row holds a run of events as a JSON list, under the sequence number of the last of them. Deltas
have rows of their own, so that they can be dropped. A long list is cut into several rows with the
same number.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime
from itertools import groupby
from sqlite3 import Connection
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from harness_host.store._sqlite._content import PIECE, load_entries, size_of
from harness_host.store._sqlite._slots import fill_slots, padded, rows_of
from harness_host.store._turn_records import LogPage
from harness_protocol import TurnResult, events, is_silent, plain_json
from harness_protocol.events import AnyEvent

_PAGE_BYTES = 1 << 20
_STEP_ROWS = 256
_LEAST_COST = 1 << 12  # The bytes that dropping a row counts for, at least.
_DELTAS = (events.TextDelta, events.ReasoningDelta, events.ToolOutput)
_TURN = """SELECT place, state = 'ended', last_seq
           FROM states CROSS JOIN sessions ON sessions.id = session AND key IS NOT NULL
           WHERE states.id = ? ORDER BY copied, place DESC"""

_decode = msgspec.json.Decoder(list[AnyEvent]).decode

log = logging.getLogger("harness_host")


class Row(NamedTuple):
    seq: int
    has_deltas: bool
    data: bytes | memoryview


def is_small(batch: Sequence[AnyEvent]) -> bool:
    """Whether the events fit in one commit."""
    return len(batch) <= 4 * _STEP_ROWS and size_of(batch) <= PIECE


def pack(batch: Sequence[AnyEvent], after: int) -> list[Row]:
    """Encode the events that follow the sequence number `after`."""
    rows = []
    # The end has its own row too, so that reading a result decodes nothing else.
    for (has_deltas, _), group in groupby(batch, _kind):
        run = list(group)
        after += len(run)
        data = memoryview(_encode(run))
        rows += [Row(after, has_deltas, data[at : at + PIECE]) for at in range(0, len(data), PIECE)]
    return rows


def batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """The rows, in groups that can each be written in one step."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        if batch and (size + len(row.data) > PIECE or len(batch) == _STEP_ROWS):
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += len(row.data)
    yield batch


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
            run = _decode(data := b"".join([part for _, part in parts]))
            page += (pair for pair in enumerate(run, last - len(run) + 1) if pair[0] > after)
            size += len(data)
    return LogPage(page, is_last=bool(has_ended))


def result(db: Connection, id: str) -> TurnResult | None:
    _, has_ended, last_seq = db.execute(_TURN, [id]).fetchone() or (0, False, 0)
    if not (has_ended and (page := read(db, id, max(last_seq - 1, 0)))):
        return None
    _, ended = page.events[-1]
    assert isinstance(ended, events.TurnEnded)
    return ended.result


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


def _kind(event: AnyEvent) -> tuple[bool, bool]:
    return isinstance(event, _DELTAS), isinstance(event, events.TurnEnded)


def _encode(run: list[AnyEvent]) -> bytes:
    """A row that could not be read would keep every reader from the turn's end."""
    try:
        _decode(data := msgspec.json.encode(run))
    except (TypeError, ValueError, OverflowError, RecursionError):
        data = msgspec.json.encode(list(map(_storable, run)))
    return data


def _storable(event: AnyEvent) -> AnyEvent:
    try:
        return _decode(msgspec.json.encode(plain_json([msgspec.to_builtins(event)])))[0]
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        log.warning("a %s event could not be stored: %s", event.type, type(error).__name__)
    if isinstance(event, events.TurnEnded):
        return events.TurnEnded(TurnResult(status=event.result.status, replay_safe=False))
    return events.Notice(f"a {event.type} event could not be stored")


def _from_transcript(db: Connection, place: int) -> list[AnyEvent]:
    """The start, the answer and the end of a turn with no log: a copy, or one of format 1."""
    id, key, number, stored = db.execute(
        """SELECT turns.id, key, number, result FROM states CROSS JOIN turns ON number = turn
           CROSS JOIN sessions ON sessions.id = turns.session WHERE place = ?""",
        [place],
    ).fetchone()
    bare, entries = msgspec.json.decode(stored, type=TurnResult), load_entries(db, number)
    answers = [e.text for e in entries if e.role == "assistant" and e.phase != "commentary"]
    text = "" if not answers or is_silent(answers[-1]) else answers[-1]
    media = tuple(each for entry in entries if entry.role == "tool" for each in entry.media)
    return [
        events.TurnStarted(id, key, bare.model, bare.runtime),
        *([events.Message("answer", text)] if text else []),
        events.TurnEnded(replace(bare, text=text, media=media)),
    ]
