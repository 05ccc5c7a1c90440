"""Forking a session, by copying its turns in short steps.

A fork shares no row with its source, so either can be erased without a thought for the other. It
has no key until it is whole. Nobody sees it before then, and if its builder dies, it is wiped as a
deleted session is.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from harness_host.store._content import in_steps
from harness_host.store._going_back import (
    Source,
    deleted_meanwhile,
    key_is_in_use,
    nothing_to_fork,
    require_ended,
)
from harness_host.store._sqlite._connection import require_room
from harness_host.store._sqlite._database import Database
from harness_host.store._sqlite._reading import session_state
from harness_host.store._sqlite._rewinding import KEPT, go_on_from_last_turn, point_of
from harness_host.store._sqlite._slots import data_in, fill_slots, rows_of
from harness_host.store._sqlite._steps import Steps

_STEP_ROWS = 128

Numbers = Mapping[int, int]
"""The number of each turn's copy, by the turn's own number."""


class _Row(NamedTuple):
    is_piece: bool
    id: int
    size: int


def source_of(db: Connection, key: str, new_key: str, at: str | None) -> Source:
    """Raises `InputError` if there can be no such fork."""
    if at is None:
        found = db.execute("SELECT id, epoch, 1 << 62, 1 FROM sessions WHERE key = ?", [key])
        if (row := found.fetchone()) is None:
            raise nothing_to_fork(key)
        *place, is_current = row
    else:
        require_ended(point := point_of(db, key, at), at)
        *place, is_current, _ = point
    _require_free(db, new_key)
    turns = db.execute(
        f"""SELECT number FROM {KEPT} WHERE turns.session = ? AND epoch = ? AND number <= ?
            AND state = 'ended' ORDER BY number""",
        place,
    )
    omissions = session_state(db, key).omissions if is_current else ()
    return Source(key, place[0], [number for (number,) in turns], omissions)


def start(db: Connection, builder: str) -> int:
    """Add a session with no key, and return its id."""
    id = db.execute(
        "INSERT INTO sessions (builder, created_at, updated_at) VALUES (?, 0, 0)", [builder]
    ).lastrowid
    assert id is not None
    return id


class Copier:
    """Fills the session with the id `fork`, which `start` gave, and then gives it its key."""

    def __init__(self, source: Source, fork: int) -> None:
        self._source, self._fork = source, fork

    async def run(self, key: str, path: Path, browsing: Database, steps: Steps) -> None:
        """Raises `InputError` if the key is taken, or the source deleted, in the meantime."""
        turns, copies = self._source.turns, list[int]()
        for at in range(0, len(turns), _STEP_ROWS):
            numbers = await steps.write(self._copy_turns, turns[at : at + _STEP_ROWS])
            copies += numbers.values()
            rows = await browsing.read(self._rows_of, list(numbers))
            # Each step is a commit, so a fork that does not fit would leave the disk full.
            require_room(path, 2 * sum(row.size for row in rows), "fork the session")
            for batch in in_steps(rows, lambda row: row.size, _STEP_ROWS):
                await steps.write(self._copy_rows, batch, numbers)
        await steps.write(self._finish, key, copies)

    def _copy_turns(self, db: Connection, turns: Sequence[int]) -> Numbers:
        """A copy has no usage, since that was spent only once."""
        self._check(db)
        numbers = {}
        for turn in turns:
            values = {"turn": turn, "fork": self._fork}
            numbers[turn] = values["copy"] = db.execute(
                """INSERT INTO turns
                       (id, session, epoch, model, runtime, status, heard, result, has_files)
                   SELECT id, :fork, 0, model, runtime, status, heard, result, has_files
                   FROM turns WHERE number = :turn RETURNING number""",
                values,
            ).fetchone()[0]
            db.execute(
                """INSERT INTO states (id, turn, session, state, begun, trimmed, copied, ended_at)
                   SELECT id, :copy, :fork, state, begun, 1, 1, ended_at
                   FROM states WHERE turn = :turn""",
                values,
            )
            db.execute(
                """INSERT INTO turn_bindings
                   SELECT :copy, owner, binding FROM turn_bindings WHERE turn = :turn""",
                values,
            )
        return numbers

    def _rows_of(self, db: Connection, turns: Sequence[int]) -> list[_Row]:
        """The entries of some turns, each after its pieces."""
        rows: list[_Row] = []
        for id, size, content in db.execute(
            f"""SELECT id, size, content FROM entries WHERE turn IN ({rows_of(len(turns), 1)})
                ORDER BY turn, position""",
            turns,
        ).fetchall():
            if content is not None:
                pieces = db.execute(
                    "SELECT 1, id, size FROM pieces WHERE session = ? AND content = ? ORDER BY id",
                    [self._source.session, content],
                )
                rows += map(_Row._make, pieces)
            rows.append(_Row(False, id, size))
        return rows

    def _copy_rows(self, db: Connection, rows: Sequence[_Row], numbers: Numbers) -> None:
        self._check(db)
        for id in (row.id for row in rows if row.is_piece):
            found = db.execute(f"SELECT {data_in('slot')} FROM pieces WHERE id = ?", [id])
            db.execute(
                """INSERT INTO pieces (session, content, part, slot, size)
                   SELECT ?, content, part, ?, size FROM pieces WHERE id = ?""",
                [self._fork, *fill_slots(db, found.fetchone()), id],
            )
        if ids := [row.id for row in rows if not row.is_piece]:
            _copy_entries(db, ids, numbers)

    def _finish(self, db: Connection, key: str, copies: Sequence[int]) -> None:
        self._check(db)
        _require_free(db, key)
        db.execute(
            """UPDATE sessions SET key = :key, builder = NULL, created_at = :now, updated_at = :now,
                   (channel, chosen_model, workspace, chosen_access, chosen_thinking) = (
                       SELECT channel, chosen_model, workspace, chosen_access, chosen_thinking
                       FROM sessions WHERE id = :source
                   ), turns = (
                       SELECT total(begun) FROM turns CROSS JOIN states ON turn = number
                       WHERE turns.session = :fork
                   )
               WHERE id = :fork""",
            {
                "key": key,
                "now": datetime.now(UTC).timestamp(),
                "source": self._source.session,
                "fork": self._fork,
            },
        )
        go_on_from_last_turn(db, self._fork, 0, self._source.omissions_of(copies))

    def _check(self, db: Connection) -> None:
        (usable,) = db.execute(
            """SELECT count(*) FROM sessions
               WHERE (id = ? AND key IS NOT NULL) OR (id = ? AND builder IS NOT NULL)""",
            [self._source.session, self._fork],
        ).fetchone()
        if usable < 2:
            raise deleted_meanwhile(self._source.key)


def _copy_entries(db: Connection, ids: Sequence[int], numbers: Numbers) -> None:
    entries = db.execute(
        f"""SELECT turn, position, time, {data_in("words")}, {data_in("body")}, content, size
            FROM entries WHERE id IN ({rows_of(len(ids), 1)}) ORDER BY turn, position""",
        ids,
    ).fetchall()
    slots = iter(fill_slots(db, [data for entry in entries for data in entry[3:5] if data]))
    fields: list[object] = []
    for turn, position, time, _, body, content, size in entries:
        fields += numbers[turn], position, time, next(slots), body and next(slots), content, size
    db.execute(
        f"""INSERT INTO entries (turn, position, time, words, body, content, size)
            {rows_of(len(entries), 7)}""",
        fields,
    )


def _require_free(db: Connection, key: str) -> None:
    if db.execute("SELECT 1 FROM sessions WHERE key = ?", [key]).fetchone():
        raise key_is_in_use(key)
