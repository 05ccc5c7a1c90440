"""The queries on a turn's event log. `_event_rows` says what its rows hold."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from harness_host.store._event_rows import Row, log_from_transcript, numbered, result_in
from harness_host.store._postgres import _entries
from harness_host.store._postgres._claims import LIVE
from harness_host.store._postgres._database import Connection
from harness_host.store._turn_records import LogPage
from harness_protocol import TurnResult
from harness_protocol.events import AnyEvent

_PAGE_BYTES, _PAGE_ROWS = 1 << 20, 1024
_STEP_TURNS = 64
_STEP_BYTES = 8 << 20

# The result is wanted only of a turn that has no log.
_READ = f"""
    WITH found AS (
        SELECT place, key, state = 'ended' AS has_ended, last_seq,
               CASE WHEN last_seq = 0 THEN result END AS result,
               coalesce(%(after)s::bigint, last_seq - 1) AS after
        FROM {LIVE} WHERE turns.id = %(id)s ORDER BY copied, place DESC LIMIT 1
    )
    SELECT key, has_ended, last_seq, result, seq, data FROM found LEFT JOIN LATERAL (
        SELECT seq, piece, data FROM events WHERE turn = place AND seq > after AND seq <= (
            SELECT max(seq) FROM (
                SELECT seq, sum(length(data)) OVER (ORDER BY seq, piece) - length(data) AS before
                FROM events WHERE turn = place AND seq > after AND seq <= last_seq
                ORDER BY seq, piece LIMIT {_PAGE_ROWS}
            ) AS first WHERE before <= {_PAGE_BYTES}
        ) OFFSET 0
    ) AS page ON true ORDER BY seq, piece"""


class Piece(NamedTuple):
    """A row of `events`, less its turn."""

    seq: int
    piece: int
    has_deltas: bool
    data: bytes | memoryview


def pieces(rows: Sequence[Row]) -> Iterator[Piece]:
    for seq, same in groupby(rows, lambda row: row.seq):
        for number, row in enumerate(same):
            yield Piece(seq, number, row.has_deltas, row.data)


def insert(db: Connection, place: int, rows: Sequence[Piece]) -> None:
    db.execute(
        """INSERT INTO events
           SELECT %s, * FROM unnest(%b::bigint[], %b::integer[], %b::boolean[], %b::bytea[])""",
        [place, *map(list, zip(*rows, strict=True))],
    )


def cut(db: Connection, place: int, after: int) -> None:
    """Remove what an earlier try at writing the same events has left."""
    db.execute("DELETE FROM events WHERE turn = %s AND seq > %s", [place, after])


def read(db: Connection, id: str, after: int | None) -> LogPage | None:
    """The events after a sequence number, or with None the last one."""
    if not (rows := db.execute(_READ, {"id": id, "after": after}, binary=True).fetchall()):
        return None
    key, has_ended, last_seq, bare_result, *_ = rows[0]
    if has_ended and not last_seq:
        entries = [_entries.load(db, *row) for row in _entries.ask_for_all(db, key, id)]
        log = log_from_transcript(id, key, bare_result, entries)
        return LogPage(list(enumerate(log, 1))[after:], is_last=True)
    page: list[tuple[int, AnyEvent]] = []
    for seq, parts in groupby(rows, lambda row: row[-2]):
        if seq is not None:
            page += numbered(seq, b"".join([part[-1] for part in parts]), after or 0)
    return LogPage(page, is_last=has_ended and rows[-1][-2] in (None, last_seq))


def result(db: Connection, id: str) -> TurnResult | None:
    page = read(db, id, None)
    return result_in(page) if page and page.is_last else None


def drop_deltas(db: Connection, ended_before: datetime) -> bool:
    """Drop a bounded part of the deltas of the turns that ended before then. False if none has any.

    This alone changes turns without their sessions' locks. It never waits for a turn, and so it
    cannot be part of a deadlock.
    """
    turns = db.execute(
        f"""SELECT place FROM turns WHERE ended_at < %s AND NOT trimmed
            ORDER BY ended_at LIMIT {_STEP_TURNS} FOR NO KEY UPDATE SKIP LOCKED""",
        [ended_before],
    )
    if not (places := [place for (place,) in turns]):
        return False
    # The rows of one number go together, as none can be read alone.
    db.execute(
        f"""DELETE FROM events WHERE (turn, seq) IN (
                SELECT turn, seq FROM (
                    SELECT turn, seq, length(data),
                           sum(length(data)) OVER (ORDER BY turn, seq, piece)
                    FROM events WHERE turn = ANY (%s::bigint[]) AND deltas
                    ORDER BY turn, seq, piece LIMIT {4 * _PAGE_ROWS}
                ) AS first WHERE sum - length <= {_STEP_BYTES}
            )""",
        [places],
    )
    db.execute(
        """UPDATE turns SET trimmed = true WHERE place = ANY (%s::bigint[])
           AND NOT EXISTS (SELECT FROM events WHERE turn = place AND deltas OFFSET 0)""",
        [places],
    )
    return True
