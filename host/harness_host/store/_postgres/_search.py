"""Searching the entries, from the newest back."""

from collections.abc import Sequence
from datetime import UTC

from harness_host.store._postgres import _entries
from harness_host.store._postgres._buckets import buckets
from harness_host.store._postgres._claims import IN_ORDER, LIVE, OF_SESSION
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._records import SearchHit
from harness_protocol import entry_text

_CANDIDATES = 1024
_SCAN_BYTES = 16 << 20


def search_page(
    db: Connection, phrases: Sequence[bytes], key: str | None, prefix: str, limit: int, before: int
) -> tuple[list[SearchHit], int | None]:
    """Some hits among the entries before an id, and the id before which to look for more."""
    suggested = _suggested(db, phrases, key, prefix, before)
    ids, scanned = [], 0
    for id, size in suggested:
        ids.append(id)
        if (scanned := scanned + size * len(phrases)) > _SCAN_BYTES:
            break
    rows, has_more = _entries.page(
        db,
        f"""SELECT entries.id AS entry, key, turns.id, time, turns.epoch < sessions.epoch OR undone,
                   {_entries.STORED}
            FROM {LIVE} JOIN entries ON turn = place
            WHERE entries.id = ANY (%(ids)s::bigint[]) AND NOT EXISTS (
                SELECT FROM unnest(%(phrases)s::bytea[]) AS phrase
                WHERE position(phrase IN words) = 0
            )""",
        "entry DESC",
        {"ids": ids, "phrases": list(phrases)},
    )
    hits = []
    for _, session, turn_id, time, is_old, *stored in rows[:limit]:
        entry, time = _entries.load(db, *stored), time.astimezone(UTC)
        hits.append(SearchHit(session, turn_id, entry.role, entry_text(entry), time, is_old))
    if has_more:
        return hits, rows[-1][0]
    is_last = len(ids) == len(suggested) < _CANDIDATES
    return hits, None if is_last else ids[-1]


def _suggested(
    db: Connection, phrases: Sequence[bytes], key: str | None, prefix: str, before: int
) -> list[tuple[int, int]]:
    """The ids of the entries that may hold the phrases, with the sizes of their words."""
    values = {"buckets": buckets(b"".join(phrases)), "before": before, "hash": hashed(key or "")}
    sessions = [] if key is None else [OF_SESSION]
    if prefix:
        sessions.append("session IN (SELECT id FROM sessions WHERE starts_with(key, %(prefix)s))")
    turns = f"SELECT place FROM turns WHERE {' AND '.join(sessions)} AND {IN_ORDER}"
    where = f"turn IN ({turns})" if sessions else "true"
    db.execute("SET LOCAL enable_bitmapscan = on")  # A GIN index can be read in no other way.
    return db.execute(
        f"""SELECT id, length(words) FROM entries
            WHERE buckets @> %(buckets)s::smallint[] AND id < %(before)s AND {where}
            ORDER BY id DESC LIMIT {_CANDIDATES}""",
        values | {"prefix": prefix},
        prepare=False,  # The best plan depends on how common the words are.
    ).fetchall()
