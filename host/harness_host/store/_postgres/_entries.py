"""The queries that store entries and load them. A turn is named by its `place`."""

from collections.abc import Mapping
from typing import Any

from psycopg import Cursor

from harness_host.store._content import Packed, decode_entry, unpack
from harness_host.store._postgres._buckets import buckets
from harness_host.store._postgres._claims import CLAIMED
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._text import hashed
from harness_protocol import Entry

STORED = "turn, position, body, content"
"""The columns that `load` takes."""
PAGE_BYTES = 2 << 20
PAGE_ROWS = 256
_STEP_PIECES = 8


def insert(db: Connection, place: int, rows: Mapping[int, Packed]) -> None:
    """Add or replace entries. The pieces of a large one must be there already."""
    for position, row in rows.items():
        db.execute(
            """INSERT INTO entries (turn, position, body, content, words, buckets)
               VALUES (%s, %s, %s, %s, %s, %s)
               ON CONFLICT (turn, position) DO UPDATE SET (body, content, words, buckets)
               = (excluded.body, excluded.content, excluded.words, excluded.buckets)""",
            [place, position, row.body, row.content, row.tokens, buckets(row.tokens)],
        )
    if any(row.has_files for row in rows.values()):
        db.execute("UPDATE turns SET has_files = true WHERE place = %s", [place])


def put_piece(db: Connection, place: int, piece: tuple[int, int | None, int, int, bytes]) -> None:
    """Store a piece, which is given as the columns of its row."""
    db.execute("INSERT INTO pieces VALUES (%s, %s, %s, %s, %s, %s)", [place, *piece])


def drop_unused_pieces(db: Connection, place: int, positions: list[int]) -> bool:
    """Remove a few pieces that replaced entries or failed writes have left. False if none was."""
    dropped = db.execute(
        f"""DELETE FROM pieces WHERE ctid = ANY (ARRAY(
                SELECT pieces.ctid FROM pieces JOIN entries USING (turn, position)
                WHERE turn = %s AND position = ANY (%s::integer[])
                  AND pieces.content IS DISTINCT FROM entries.content LIMIT {_STEP_PIECES}
            )) RETURNING true""",
        [place, positions],
    )
    return dropped.fetchone() is not None


def load(
    db: Connection,
    place: int,
    position: int,
    body: bytes | None,
    content: int | None,
    most_text: int | None = None,
) -> Entry:
    """Decode an entry. Of a large one's text, this may leave out what is past `most_text`."""

    def pieces_of(part: int, most: int) -> list[bytes]:
        rows = db.execute(
            """SELECT data FROM pieces WHERE (turn, position, content, part) = (%s, %s, %s, %s)
               ORDER BY piece LIMIT %s""",
            [place, position, content, part, most],
            binary=True,
        )
        return [data for (data,) in rows]

    return decode_entry(body) if body is not None else unpack(pieces_of, most_text)


def ask_for_all(db: Connection, key: str, id: str) -> Cursor[Any]:
    """The entries of one turn, as `load` takes them."""
    return db.execute(
        f"""SELECT {STORED} FROM entries WHERE turn = (SELECT place FROM turns WHERE {CLAIMED})
            ORDER BY position""",
        {"hash": hashed(key), "id": id},
        binary=True,
    )


def page(
    db: Connection, query: str, order: str, values: Mapping[str, object]
) -> tuple[list[tuple[Any, ...]], bool]:
    """A query's first rows, while their `body` fits in a page, and whether more may follow."""
    size = f"coalesce(length(body), {PAGE_BYTES})"  # A large entry ends its page.
    rows = db.execute(
        f"""SELECT * FROM (
                SELECT *, count(*) OVER (), sum({size}) OVER (ORDER BY {order}) - {size} AS before
                FROM ({query} ORDER BY {order} LIMIT {PAGE_ROWS}) AS first
            ) AS sized WHERE before < {PAGE_BYTES} ORDER BY {order}""",
        values,
        binary=True,
    ).fetchall()
    found = rows[0][-2] if rows else 0
    return [row[:-2] for row in rows], found > len(rows) or found == PAGE_ROWS
