"""The start of a conversation as JSON, which later requests need not encode again."""

from collections.abc import Iterable, Sequence

import msgspec

from harness_embedded._apis._reader import Json
from harness_embedded._conversation import Message, has_media
from harness_protocol import plain_json, plain_text


class Encoded:
    """The items of a conversation's first `count` messages. It is void once one of them changes.

    `is_padded` says that each reply was given a thought, and `needs_padding` that these messages
    themselves call for that. `has_media` says that any of them has an image or a file.
    """

    def __init__(self) -> None:
        self.restart(is_padded=False)

    def restart(self, *, is_padded: bool) -> None:
        self.count, self._json, self.is_padded = 0, b"", is_padded
        self.needs_padding = self.has_media = False

    def add(self, messages: Sequence[Message], items: Iterable[Json]) -> None:
        self._json = _joined(self._json, _members(items))
        self.count += len(messages)
        self.has_media |= any(map(has_media, messages))

    def between(self, before: Iterable[Json], after: Iterable[Json]) -> msgspec.Raw:
        """A JSON array of our items, with others around them."""
        return msgspec.Raw(b"[%b]" % _joined(_members(before), self._json, _members(after)))


def encode_body(body: Json) -> bytes:
    """Each field is encoded by itself, since `plain_json` would make text of one that is JSON."""
    fields = {
        plain_text(name): value if isinstance(value, msgspec.Raw) else msgspec.Raw(_encode(value))
        for name, value in body.items()
    }
    return msgspec.json.encode(fields)


def _encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A file's name, for one, can hold a lone surrogate.
        return msgspec.json.encode(plain_json(value))


def _members(items: Iterable[Json]) -> bytes:
    return _encode(list(items))[1:-1]


def _joined(*members: bytes) -> bytes:
    return b",".join(filter(None, members))
