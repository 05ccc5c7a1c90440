"""An entry as the rows that store it, and back.

A small entry is one JSON body. A large one is cut into pieces that are written in separate
transactions, so that other sessions' writes can come between them.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from harness_host.store._records import files_of
from harness_host.store._sqlite._slots import data_in, padded
from harness_host.store._turn_records import Entries
from harness_host.store._words import index_words
from harness_protocol import Entry, plain_text

# Sizes are in characters or bytes, whichever the value has.
SMALL = 1 << 15
"""What a turn may add to a shared commit."""
PIECE = 1 << 19
"""What one step of a large write may add."""
_ROW = 1 << 11  # The least that an entry counts for, which limits the rows of one statement.
_VALUE = 16  # The least that a value among a call's arguments counts for.

_TEXTS, _CONTAINERS = (str, bytes, bytearray), (dict, list, tuple)
_UNSTORABLE = "[This entry could not be stored.]"
_JSON, _TEXT, _FIRST_MEDIA = range(3)

_decode = msgspec.json.Decoder(Entry).decode

log = logging.getLogger("harness_host")


class Packed(NamedTuple):
    """An entry that is ready to store: a `body`, or else `parts` under the id `content`.

    The body and the search `tokens` are padded for their slots.
    """

    body: bytes | None
    tokens: bytes
    content: int | None = None
    parts: Sequence[str | bytes] = ()
    size: int = 0  # The bytes of its pieces.
    has_files: bool = False

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        for number, part in enumerate(self.parts):
            for at in range(0, len(part), PIECE):
                piece = part[at : at + PIECE]
                if isinstance(piece, str):
                    piece = piece.encode()
                yield number, piece


def is_small(entries: Entries) -> bool:
    total = 0
    return all((total := total + _size(entry)) <= SMALL for entry in entries.values())


def batches(entries: Entries) -> Iterator[Entries]:
    """The entries, in groups that can each be written in one step. A large one comes alone."""
    batch: dict[int, Entry] = {}
    total = 0
    for position, entry in entries.items():
        size = _size(entry)
        if batch and total + size > PIECE:
            yield batch
            batch, total = {}, 0
        batch[position] = entry
        total += size
    if batch:
        yield batch


def pack(entries: Entries) -> dict[int, Packed]:
    """Encode entries. One that cannot be encoded is replaced by a note that says so."""
    packed = {}
    for position, entry in entries.items():
        try:
            packed[position] = _pack(entry)
        except Exception as error:
            packed[position] = _pack(_stand_in(entry, error))
    return packed


def _stand_in(entry: Entry, error: Exception) -> Entry:
    """What to store for an entry that cannot be encoded, so that it does not cost its turn."""
    log.warning("a %s entry could not be stored: %s", entry.role, type(error).__name__)
    with suppress(Exception):
        call = entry.call and replace(entry.call, arguments={})
        note = Entry(entry.role, _UNSTORABLE, call=call, status=entry.status)
        return _decode(msgspec.json.encode(note))
    return Entry("assistant", _UNSTORABLE)


def spaced(tokens: str) -> bytes:
    """Tokens with one space around each, so that a phrase can be found as a substring."""
    data = f" {tokens} ".encode(errors="replace")
    while len(closer := data.replace(b"  ", b" ")) < len(data):
        data = closer
    return data


class Loader:
    """Decodes stored entries, and adds up the `size` of what it has read.

    Of a large entry's text, it may leave out what comes after `most_text` characters.
    """

    def __init__(self, db: Connection, most_text: int | None = None) -> None:
        self._db = db
        self._text_pieces = -1 if most_text is None else most_text // PIECE + 1
        self.size = 0

    def load(self, session: int, body: bytes | None, content: int | None) -> Entry:
        self.size += max(len(body or b""), _ROW)
        if content is None:
            return _decode(body or b"")
        entry = _decode(b"".join(self._pieces(session, content, _JSON)))
        pieces = self._pieces(session, content, _TEXT, self._text_pieces)
        text = "".join([piece.decode() for piece in pieces])
        media = tuple(
            replace(each, data=each.data or b"".join(self._pieces(session, content, part)))
            for part, each in enumerate(entry.media, _FIRST_MEDIA)
        )
        # An entry from format 1 has everything in its JSON.
        return replace(entry, text=entry.text or text, media=media)

    def _pieces(self, session: int, content: int, part: int, most: int = -1) -> Iterator[bytes]:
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


def _pack(entry: Entry) -> Packed:
    is_large = _size(entry) > PIECE
    bare = replace(entry, text="", media=tuple(replace(each, data=b"") for each in entry.media))
    body = msgspec.json.encode(bare if is_large else entry)
    _decode(body)  # A body that cannot be read would spoil its whole session.
    tokens = padded(spaced(index_words(entry)))
    has_files = bool(files_of(entry))
    if not is_large:
        return Packed(padded(body), tokens, has_files=has_files)
    parts: list[str | bytes] = [body, plain_text(entry.text), *(each.data for each in entry.media)]
    packed = Packed(None, tokens, int.from_bytes(os.urandom(8), signed=True), parts)
    size = sum(len(padded(piece)) for _, piece in packed.pieces())
    return packed._replace(size=size, has_files=has_files)


def _size(entry: Entry) -> int:
    return max(size_of([entry]), _ROW)


def size_of(given: Iterable[object]) -> int:
    """Roughly the size of records or of JSON data. Counting stops once that is over `PIECE`."""
    size = 0
    values: list[Any] = list(given)
    for value in values:  # The list grows as we go.
        if isinstance(value, _TEXTS):
            size += len(value)
        elif isinstance(value, msgspec.Struct):
            values += filter(None, astuple(value))
        elif isinstance(value, _CONTAINERS):
            if (size := size + _VALUE * len(value)) <= PIECE:
                values += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, int):
            size += value.bit_length() // 3
        if size > PIECE:
            break
    return size
