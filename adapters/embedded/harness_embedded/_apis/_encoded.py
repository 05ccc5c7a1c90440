"""The start of a conversation as JSON, which later requests need not encode again."""

from collections.abc import Iterable, Sequence

import msgspec

from harness_embedded._apis._reader import Json
from harness_embedded._conversation import Message, has_media
from harness_protocol import plain_json


class Array(list[bytes | bytearray]):
    """A JSON array in a request's body, as runs of members that are encoded already."""


class Encoded:
    """The items of a conversation's first `count` messages. It is void once one of them changes.

    `is_padded` says that each reply was given a thought, and `needs_padding` that these messages
    themselves call for that. `has_media` says that any of them has an image or a file.
    """

    def __init__(self) -> None:
        self.restart(is_padded=False)

    def restart(self, *, is_padded: bool) -> None:
        self.count, self._json, self.is_padded = 0, bytearray(), is_padded
        self.needs_padding = self.has_media = False

    def add(self, messages: Sequence[Message], items: Iterable[Json]) -> None:
        if members := _members(items):
            self._json += b"," + members if self._json else members
        self.count += len(messages)
        self.has_media |= any(map(has_media, messages))

    def between(self, before: Iterable[Json], after: Iterable[Json]) -> Array:
        """An array of our items, with others around them."""
        runs = (_members(before), self._json, _members(after))
        return Array(run for run in runs if run)


def encode_body(body: Json) -> bytes:
    """A long conversation is copied only this once, since each copy takes fresh pages."""
    pieces: list[bytes | bytearray] = [b"{"]
    for at, (name, value) in enumerate(body.items()):
        pieces += b"," if at else b"", _encode(name), b":"
        if isinstance(value, Array):
            pieces += b"[", *[piece for run in value for piece in (b",", run)][1:], b"]"
        else:
            pieces.append(_encode(value))
    return b"".join([*pieces, b"}"])


def _encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A file's name, for one, can hold a lone surrogate.
        return msgspec.json.encode(plain_json(value))


def _members(items: Iterable[Json]) -> bytes:
    return _encode(list(items))[1:-1]
