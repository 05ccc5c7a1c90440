"""Entries in slots, and back."""

from collections.abc import Iterator
from functools import partial
from sqlite3 import Connection

from harness_host.store import _content
from harness_host.store._content import ROW, Packed, decode_entry, unpack
from harness_host.store._sqlite._slots import data_in, padded
from harness_host.store._turn_records import Entries
from harness_protocol import Entry


def pack(entries: Entries) -> dict[int, Packed]:
    """Encode entries, with their bodies and their search tokens padded for their slots."""
    return {position: _padded(row) for position, row in _content.pack(entries).items()}


def _padded(row: Packed) -> Packed:
    if row.body is not None:
        return Packed(padded(row.body), padded(row.tokens), has_files=row.has_files)
    size = sum(len(padded(piece)) for _, piece in row.pieces())
    return row._replace(tokens=padded(row.tokens), size=size)


class Loader:
    """Decodes stored entries, and adds up the `size` of what it has read.

    Of a large entry's text, it may leave out what comes after `most_text` characters.
    """

    def __init__(self, db: Connection, most_text: int | None = None) -> None:
        self._db, self._most_text = db, most_text
        self.size = 0

    def load(self, session: int, body: bytes | None, content: int | None) -> Entry:
        self.size += max(len(body or b""), ROW)
        if content is None:
            return decode_entry(body or b"")
        return unpack(partial(self._pieces, session, content), self._most_text)

    def _pieces(self, session: int, content: int, part: int, most: int) -> Iterator[bytes]:
        for (data,) in self._db.execute(
            """SELECT substr(data, 1, size) FROM pieces CROSS JOIN slots ON slots.id = slot
               WHERE (session, content, part) = (?, ?, ?) ORDER BY pieces.id LIMIT ?""",
            [session, content, part, most],
        ):
            self.size += len(data)
            yield data


def load_entries(db: Connection, turn: int) -> list[Entry]:
    """All the entries of the turn with this number."""
    rows = db.execute(
        f"""SELECT session, {data_in("body")}, content FROM entries JOIN turns ON number = turn
            WHERE turn = ? ORDER BY position""",
        [turn],
    )
    return [Loader(db).load(*row) for row in rows.fetchall()]
