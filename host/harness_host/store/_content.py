"""An entry as the rows that store it, and back.

A small entry is one JSON body. A large one is cut into pieces that are written in separate
transactions, so that other sessions' writes can come between them.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import astuple, replace

from harness_host.store._records import files_of
from harness_host.store._turn_records import Entries
from harness_host.store._words import index_words
from harness_protocol import Entry, plain_text

T = TypeVar("T")

# Sizes are in characters or bytes, whichever the value has.
SMALL = 1 << 15
"""What a turn may add to a shared commit."""
PIECE = 1 << 19
"""What one step of a large write may add."""
ROW = 1 << 11
"""The least that an entry counts for, which limits the rows of one statement."""
_VALUE = 16  # The least that a value among a call's arguments counts for.

_TEXTS, _CONTAINERS = (str, bytes, bytearray), (dict, list, tuple)
_UNSTORABLE = "[This entry could not be stored.]"
_JSON, TEXT, _FIRST_MEDIA = range(3)

decode_entry = msgspec.json.Decoder(Entry).decode

log = logging.getLogger("harness_host")


class Packed(NamedTuple):
    """An entry that is ready to store: a `body`, or else `parts` under the id `content`."""

    body: bytes | None
    tokens: bytes
    content: int | None = None
    parts: Sequence[str | bytes] = ()
    size: int = 0  # The room that its pieces take, for a store that must check its disk.
    has_files: bool = False

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        for number, part in enumerate(self.parts):
            for at in range(0, len(part), PIECE):
                piece = part[at : at + PIECE]
                if isinstance(piece, str):
                    piece = piece.encode()
                yield number, piece


def is_small(entries: Entries) -> bool:
    """Whether the entries may be encoded on the event loop, and join a shared commit."""
    return len(entries) * ROW <= PIECE and size_of(entries.values()) <= SMALL


def batches(entries: Entries) -> Iterator[Entries]:
    """The entries, in groups that can each be written in one step. A large one comes alone."""
    return map(dict, in_steps(entries.items(), lambda item: _size(item[1]), sys.maxsize))


def in_steps(rows: Iterable[T], size: Callable[[T], int], most_rows: int) -> Iterator[list[T]]:
    """The rows, in groups of no more than one `PIECE`. A row that is larger comes alone."""
    batch: list[T] = []
    total = 0
    for row in rows:
        total += (own := size(row))
        if batch and (total > PIECE or len(batch) == most_rows):
            yield batch
            batch, total = [], own
        batch.append(row)
    if batch:
        yield batch


def pack(entries: Entries) -> dict[int, Packed]:
    """Encode entries that are small, or one of their `batches`.

    One that cannot be encoded is replaced by a note that says so.
    """
    packed = {}
    for position, entry in entries.items():
        try:
            is_large = len(entries) == 1 and _size(entry) > PIECE
            packed[position] = _pack_large(entry) if is_large else _pack(entry)
        except Exception as error:
            packed[position] = _pack(_stand_in(entry, error))
    return packed


def _stand_in(entry: Entry, error: Exception) -> Entry:
    """What to store for an entry that cannot be encoded, so that it does not cost its turn."""
    log.warning("a %s entry could not be stored: %s", entry.role, type(error).__name__)
    with suppress(Exception):
        call = entry.call and replace(entry.call, arguments={})
        note = Entry(entry.role, _UNSTORABLE, call=call, status=entry.status)
        return decode_entry(msgspec.json.encode(note))
    return Entry("assistant", _UNSTORABLE)


def spaced(tokens: str) -> bytes:
    """Tokens with one space around each, so that a phrase can be found as a substring."""
    data = f" {tokens} ".encode(errors="replace")
    while len(closer := data.replace(b"  ", b" ")) < len(data):
        data = closer
    return data


def unpack(pieces_of: Callable[[int, int], Iterable[bytes]], most_text: int | None) -> Entry:
    """Put a large entry together. Its text may lack what comes after `most_text` characters.

    `pieces_of` is given the number of a part, and how many of its pieces are wanted at most.
    """

    def whole(part: int) -> bytes:
        return b"".join(pieces_of(part, sys.maxsize))

    entry = decode_entry(whole(_JSON))
    wanted = sys.maxsize if most_text is None else most_text // PIECE + 1
    text = "".join([piece.decode() for piece in pieces_of(TEXT, wanted)])
    media = tuple(
        replace(each, data=each.data or whole(part))
        for part, each in enumerate(entry.media, _FIRST_MEDIA)
    )
    # An entry from SQLite's format 1 has everything in its JSON.
    return replace(entry, text=entry.text or text, media=media)


def opening_of(body: bytes | None, first_piece: bytes | None) -> str:
    """How an entry's text begins, from its body or else from the first piece of its `TEXT`."""
    return decode_entry(body).text if body else (first_piece or b"").decode()


def _pack(entry: Entry) -> Packed:
    return Packed(_body(entry), spaced(index_words(entry)), has_files=bool(files_of(entry)))


def _pack_large(entry: Entry) -> Packed:
    bare = replace(entry, text="", media=tuple(replace(each, data=b"") for each in entry.media))
    parts: list[str | bytes] = [_body(bare), plain_text(entry.text), *(m.data for m in entry.media)]
    content = int.from_bytes(os.urandom(8), signed=True)
    return Packed(None, spaced(index_words(entry)), content, parts, has_files=bool(files_of(entry)))


def _body(entry: Entry) -> bytes:
    body = msgspec.json.encode(entry)
    decode_entry(body)  # A body that cannot be read would spoil its whole session.
    return body


def _size(entry: Entry) -> int:
    return max(size_of([entry]), ROW)


def size_of(given: Iterable[object]) -> int:
    """Roughly the size of records or of JSON data. Counting stops once that is over `PIECE`."""
    size = 0
    values: list[Any] = list(given)
    for value in values:  # The list grows as we go.
        if isinstance(value, _TEXTS):
            size += len(value)
        elif isinstance(value, int):
            size += value.bit_length() // 3
        elif isinstance(value, msgspec.Struct):
            values += filter(None, astuple(value))
        elif isinstance(value, _CONTAINERS) and (size := size + _VALUE * len(value)) <= PIECE:
            values += [*value, *value.values()] if isinstance(value, dict) else value
        if size > PIECE:
            break
    return size
