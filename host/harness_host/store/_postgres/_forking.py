"""Forking a session, by copying its turns in short steps, which never lock the source.

A fork shares no row with its source. It has no key until it is whole, so nobody sees it before
then, and if its builder dies, it is wiped as a deleted session is.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from psycopg.errors import UniqueViolation

from harness_host.store._content import in_steps
from harness_host.store._going_back import (
    Source,
    deleted_meanwhile,
    key_is_in_use,
    nothing_to_fork,
    require_ended,
)
from harness_host.store._json import decode_omissions
from harness_host.store._postgres._database import Connection, Database
from harness_host.store._postgres._rewinding import KEPT, go_on_from_last_turn, point_of
from harness_host.store._postgres._text import hashed
from harness_host.store._postgres._writes import Writes

_STEP_ROWS = 128
# A copy has no usage, since that was spent only once.
_COPIED = """id, state, node, model, runtime, begun, heard, has_files, status, steered, error,
             result, ended_at, branch, branch_owner"""
_ORIGINALS = """unnest(%(numbers)s::bigint[]) AS wanted,
    LATERAL (SELECT * FROM turns WHERE number = wanted OFFSET 0) AS original"""


class _Row(NamedTuple):
    """An entry, or else one of its pieces, that is to be copied to the turn at the place `copy`."""

    entry: int
    copy: int
    part: int | None
    piece: int | None
    size: int


def source_of(db: Connection, key: str, new_key: str, at: str | None) -> Source:
    """Raises `InputError` if there can be no such fork."""
    query = "SELECT id, epoch, omissions FROM sessions WHERE key_hash = %s"
    found = db.execute(query, [hashed(key)]).fetchone()
    point = None if at is None else point_of(db, key, at)
    if found is None:
        raise nothing_to_fork(key)
    session, epoch, omissions = found
    values = {"session": session, "epoch": epoch, "number": sys.maxsize}
    if at is not None and point is not None:
        require_ended(point, at)
        values, omissions = point._asdict(), omissions if point.is_current else None
    if db.execute(query, [hashed(new_key)]).fetchone():
        raise key_is_in_use(new_key)
    turns = db.execute(
        f"""SELECT number FROM turns WHERE {KEPT} AND number <= %(number)s AND state = 'ended'
            ORDER BY number""",
        values,
    )
    return Source(key, session, [number for (number,) in turns], decode_omissions(omissions))


def start(db: Connection, builder: str) -> int:
    """Add a session with no key, and return its id."""
    added = db.execute("INSERT INTO sessions (builder) VALUES (%s) RETURNING id", [builder])
    return int(added.fetchall()[0][0])


class Copier:
    """Fills the session with the id `fork`, which `start` gave, and then gives it its key."""

    def __init__(self, source: Source, fork: int) -> None:
        self._source, self._fork = source, fork
        self._ids = {"source": source.session, "fork": fork}

    async def run(self, key: str, database: Database, writes: Writes) -> None:
        """Raises `InputError` if the key is taken, or the source deleted, in the meantime."""
        copies: list[int] = []
        for turns in in_steps(self._source.turns, lambda _: 0, _STEP_ROWS):
            copies += await writes.step(self._fork, self._copy_turns, turns)
            rows = await database.browse(self._rows_of, turns)
            for batch in in_steps(rows, lambda row: row.size, _STEP_ROWS):
                await writes.step(self._fork, self._copy_rows, batch)
        await writes.step(self._fork, self._finish, key, copies)

    def _copy_turns(self, db: Connection, numbers: list[int]) -> list[int]:
        self._check(db)
        copies = db.execute(
            f"""INSERT INTO turns (session, epoch, copied, trimmed, {_COPIED})
                SELECT %(fork)s, 0, true, true, {_COPIED} FROM {_ORIGINALS}
                ORDER BY number RETURNING number""",
            {"fork": self._fork, "numbers": numbers},
        )
        return sorted(number for (number,) in copies)

    def _rows_of(self, db: Connection, numbers: list[int]) -> list[_Row]:
        """The entries of some turns, each after its pieces."""
        rows = db.execute(
            f"""SELECT entries.id, copy.place, part, piece, size
                FROM {_ORIGINALS}
                JOIN turns AS copy ON (copy.id, copy.session) = (original.id, %(fork)s)
                JOIN entries ON turn = original.place, LATERAL (
                    SELECT part, piece, length(data) AS size FROM pieces
                    WHERE (turn, position, content)
                        = (entries.turn, entries.position, entries.content)
                    UNION ALL SELECT NULL, NULL, coalesce(length(body), 0) + length(words)
                ) AS stored
                ORDER BY original.number, position, part, piece""",
            {"fork": self._fork, "numbers": numbers},
        )
        return [_Row(*row) for row in rows]

    def _copy_rows(self, db: Connection, rows: Sequence[_Row]) -> None:
        self._check(db)
        for row in rows:
            if row.part is not None:
                db.execute(
                    """INSERT INTO pieces SELECT %(copy)s, position, content, part, piece, data
                       FROM entries JOIN pieces USING (turn, position, content)
                       WHERE (id, part, piece) = (%(entry)s, %(part)s, %(piece)s)""",
                    row._asdict(),
                )
        entries = [row for row in rows if row.part is None]
        db.execute(
            """INSERT INTO entries (turn, position, time, body, content, words, buckets)
               SELECT copy, position, time, body, content, words, buckets
               FROM unnest(%s::bigint[], %s::bigint[]) WITH ORDINALITY AS wanted (id, copy, rank)
               JOIN entries USING (id) ORDER BY rank""",
            [[row.entry for row in entries], [row.copy for row in entries]],
        )

    def _finish(self, db: Connection, key: str, copies: Sequence[int]) -> None:
        # The source still has its key, so no row of it was wiped before we had copied that.
        self._check(db)
        try:
            db.execute(
                f"""UPDATE sessions SET key = %(key)s, key_hash = %(hash)s, builder = NULL,
                       created_at = DEFAULT, updated_at = DEFAULT,
                       (channel, chosen_model, workspace, chosen_access, chosen_thinking) = (
                           SELECT channel, chosen_model, workspace, chosen_access, chosen_thinking
                           FROM sessions WHERE id = %(source)s
                       ), turns = (SELECT count(*) FROM turns WHERE {KEPT} AND begun)
                   WHERE id = %(fork)s RETURNING true""",
                self._ids | {"session": self._fork, "epoch": 0, "key": key, "hash": hashed(key)},
            ).fetchone()
        except UniqueViolation:
            raise key_is_in_use(key) from None
        go_on_from_last_turn(db, self._fork, 0, self._source.omissions_of(copies))

    def _check(self, db: Connection) -> None:
        usable = db.execute(
            """SELECT true FROM sessions WHERE id = %(fork)s AND builder IS NOT NULL
                 AND (SELECT key IS NOT NULL FROM sessions WHERE id = %(source)s)
               FOR NO KEY UPDATE""",
            self._ids,
        )
        if usable.fetchone() is None:
            raise deleted_meanwhile(self._source.key)
