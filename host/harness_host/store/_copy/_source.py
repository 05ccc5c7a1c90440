"""The sessions of a SQLite store, and what identifies each of them from one copy to the next."""

import hashlib
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

_BATCH_TURNS = 500


class SourceSession(NamedTuple):
    """A session. Its `origin` never changes, and its `digest` changes whenever it is used."""

    id: int
    key: str
    turns: int
    unended: int
    origin: bytes
    digest: bytes


def hash_of(*values: object) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()


def origin_of(key: str, created_at: float) -> bytes:
    return hash_of("session", key, created_at)


def batches_of(db: sqlite3.Connection) -> Iterator[list[SourceSession]]:
    """The sessions, oldest first, in groups that each make one transaction.

    A deleted session has no key, and so is left out.
    """
    rows = db.execute(
        """SELECT sessions.id, key, created_at, count(place), total(state != 'ended'), updated_at,
                  chosen_model, total(last_seq), total(fence), total(interrupted),
                  total((SELECT count(*) FROM steers WHERE place = states.place)),
                  total((SELECT count(*) FROM requests
                         WHERE place = states.place AND requests.state != 'open'))
           FROM sessions LEFT JOIN turns ON turns.session = sessions.id
           LEFT JOIN states ON turn = number
           WHERE key IS NOT NULL GROUP BY sessions.id ORDER BY sessions.id"""
    )
    batch: list[SourceSession] = []
    size = 0
    for row in rows:
        id, key, created_at, turns, unended, *_ = row
        origin = origin_of(key, created_at)
        batch.append(SourceSession(id, key, turns, int(unended), origin, hash_of(*row[1:])))
        if (size := size + max(turns, 1)) >= _BATCH_TURNS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def id_span(db: sqlite3.Connection) -> int:
    """A number above the id of every entry, turn and request."""
    (last,) = db.execute(
        """SELECT max(coalesce((SELECT max(id) FROM entries), 0),
                      coalesce((SELECT max(place) FROM states), 0),
                      coalesce((SELECT max(number) FROM requests), 0))"""
    ).fetchone()
    return int(last) + 1


def user_messages(db: sqlite3.Connection) -> Iterator[tuple[str, bytes]]:
    """The key of its session and the JSON of each user's message that is not large."""
    yield from db.execute(
        """SELECT key, data FROM entries CROSS JOIN turns ON number = turn
           CROSS JOIN sessions ON sessions.id = session CROSS JOIN slots ON slots.id = body
           WHERE key IS NOT NULL AND json_extract(CAST(data AS TEXT), '$.role') = 'user'"""
    )
