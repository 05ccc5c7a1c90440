"""Finding the fields of a message that its type does not have.

Such a field is accepted, so that the two ends can be of different releases. But it is often a typo,
whose value would otherwise be lost in silence.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, inspect

from harness_protocol.errors import ProtocolError
from harness_protocol.transport._jsonrpc import decode

T = TypeVar("T")
Warn = Callable[[str], None]

_MOST_WARNINGS = 10
_QUOTED_CHARACTERS = 100
_NESTING_TYPES = (inspect.StructType, inspect.UnionType, inspect.CollectionType)
_NAMES_FOR_TEXT = ("content", "delta", "message", "output", "result")  # In other protocols.

_read_object = msgspec.json.Decoder(dict[str, Raw]).decode
_read_array = msgspec.json.Decoder(list[Raw]).decode
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def decode_and_warn(payload: Raw | bytes, type: type[T], *, what: str, warn: Warn) -> T:
    """Decode a payload, and warn of each unknown field in it, at any depth.

    Raises `ProtocolError` as `decode` does. That names the unknown fields too, since a field that
    is missing is often there under another name.
    """
    try:
        decoded = decode(payload, type, what=what)
    except ProtocolError as error:
        notes = (f"; it has the unknown field {each}" for each in unknown_fields(payload, type))
        raise ProtocolError(error.message + "".join(notes)) from None
    for field in unknown_fields(payload, type):
        warn(f"{what} has the unknown field {field}, which is ignored")
    return decoded


def unknown_fields(payload: Raw | bytes, type: object) -> Iterator[str]:
    return islice(_find(payload, _type_info(type), ""), _MOST_WARNINGS)


def _find(payload: Raw | bytes, expected: inspect.Type, path: str) -> Iterator[str]:
    options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
    with suppress(ValueError, RecursionError):
        if records := [each for each in options if isinstance(each, inspect.StructType)]:
            yield from _find_in_object(_read_object(payload), records, path)
        elif isinstance(expected, inspect.CollectionType):
            for n, item in enumerate(_read_array(payload)):
                yield from _find(item, expected.item_type, f"{path}[{n}]")


def _find_in_object(
    members: dict[str, Raw], records: list[inspect.StructType], path: str
) -> Iterator[str]:
    tag_field = records[0].tag_field
    tag = tag_field and msgspec.json.decode(members.pop(tag_field, b"null"))
    if (record := next((each for each in records if each.tag == tag), None)) is None:
        return
    known = {field.encode_name: field.type for field in record.fields}
    prefix = f"{path}." if path else ""
    for name, value in members.items():
        if name not in known:
            name = name[:_QUOTED_CHARACTERS]
            yield f"`{prefix}{name}` ({_hint(name, (*known,))})"
        elif isinstance(known[name], _NESTING_TYPES):
            yield from _find(value, known[name], prefix + name)


@lru_cache(maxsize=256)
def _hint(name: str, known: tuple[str, ...]) -> str:
    from difflib import get_close_matches

    if name in _NAMES_FOR_TEXT and "text" in known:
        return "did you mean `text`?"
    lowered = {each.lower(): each for each in known}
    if near := get_close_matches(name.lower(), lowered, n=1):
        return f"did you mean `{lowered[near[0]]}`?"
    return f"the fields here are {', '.join(known)}" if known else "there are no fields here"
