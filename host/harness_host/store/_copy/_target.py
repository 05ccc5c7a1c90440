"""The PostgreSQL database that a store is copied to, with its record of what has been copied.

That record is the table `copied`. It holds only hashes, and outlasts a delete, so that a second
copy neither doubles a session nor brings a deleted one back.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import msgspec

from harness_host.store._copy._source import SourceSession, hash_of
from harness_host.store._postgres._connection import SLOW_SECONDS, Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._records import Erasure

_STATEMENT_BYTES = 2 << 20
_LEAST_ROW_BYTES = 512


class Sorted(NamedTuple):
    """Sessions by whether they are `new` to the database, are `done`, or have a `taken` key."""

    new: list[SourceSession]
    done: list[SourceSession]
    taken: list[SourceSession]


@contextmanager
def transaction(db: Connection) -> Iterator[None]:
    """Unlike a host's, this may last long. It locks only what no host can see yet."""
    db.patience = SLOW_SECONDS
    with db.transaction():
        db.run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        db.run("SET LOCAL search_path = harness_host")
        db.run(f"SET LOCAL idle_in_transaction_session_timeout = '{SLOW_SECONDS}s'")
        yield


def sort_out(db: Connection, sessions: Sequence[SourceSession]) -> Sorted:
    origins, keys = [each.origin for each in sessions], [hashed(each.key) for each in sessions]
    done = set(db.execute("SELECT origin, digest FROM copied WHERE origin = ANY(%s)", [origins]))
    taken = set(db.execute("SELECT key_hash FROM sessions WHERE key_hash = ANY(%s)", [keys]))
    found = Sorted([], [], [])
    for session, key in zip(sessions, keys, strict=True):
        if (session.origin, session.digest) in done:
            found.done.append(session)
        else:
            (found.taken if (key,) in taken else found.new).append(session)
    return found


def record(db: Connection, copies: Sequence[tuple[SourceSession, int]]) -> None:
    """Note the id that each session's copy has."""
    db.cursor().executemany(
        """INSERT INTO copied VALUES (%s, %s, %s) ON CONFLICT (origin)
           DO UPDATE SET digest = excluded.digest, session = excluded.session""",
        [(session.origin, session.digest, id) for session, id in copies],
    )


def recorded_id(db: Connection, origin: bytes) -> int | None:
    row = db.execute("SELECT session FROM copied WHERE origin = %s", [origin]).fetchone()
    return row[0] if row else None


def reserve_ids(db: Connection, store: bytes, span: int) -> int:
    """What to add to the ids of a store's entries, turns and requests.

    Those give the order of search hits, of the queue and of open requests, across sessions. Each
    store gets a range below zero, so its rows keep their order and precede the database's own.
    """
    db.run("LOCK TABLE copied IN SHARE ROW EXCLUSIVE MODE")
    db.execute(
        """INSERT INTO copied SELECT %s, '', least(min(session), 0) - %s FROM copied
           ON CONFLICT DO NOTHING""",
        [store, span],
    )
    offset = recorded_id(db, store)
    assert offset is not None
    return offset


def draw(db: Connection, sequence: str, count: int) -> list[int]:
    """The next values of a sequence, in rising order."""
    query = "SELECT nextval(%s) FROM generate_series(1, %s) ORDER BY 1"
    return [value for (value,) in db.execute(query, [sequence, count])]


def add_erasure(db: Connection, node: str, erasure: Erasure) -> None:
    """Record an erasure, unless an earlier copy has."""
    key, thread = erasure.session, erasure.binding.thread if erasure.binding else ""
    origin = hash_of("erasure", node, key, erasure.runtime, thread)
    if db.execute("INSERT INTO copied VALUES (%s, '') ON CONFLICT DO NOTHING", [origin]).rowcount:
        binding = msgspec.json.encode(erasure.binding)
        db.execute(
            """INSERT INTO erasures (node, key_hash, runtime, thread_hash, key, binding)
               VALUES (%s, %s, %s, %s, %s, %s) ON CONFLICT DO NOTHING""",
            [node, hashed(key), erasure.runtime, hashed(thread), key, binding],
        )


def load(db: Connection, table: str, rows: Iterable[dict[str, object]]) -> None:
    """Insert rows, which all have the same columns.

    libpq buffers without limit what the server has not read yet, so each statement takes only some.
    """
    rows = iter(rows)
    for first in rows:
        size, columns = 0, ", ".join(first)
        with db.cursor().copy(f"COPY {table} ({columns}) FROM STDIN".encode()) as copy:
            for row in chain([first], rows):
                copy.write_row(values := list(row.values()))
                size += _LEAST_ROW_BYTES + sum(len(v) for v in values if isinstance(v, bytes))
                if size > _STATEMENT_BYTES:
                    break
