"""Making any value into plain JSON data, which every later step can store, send and show.

Nothing here recurses in Python, because a model chooses how deeply its arguments nest.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

MAX_NESTING = 800
"""The most levels of lists and objects in a call's arguments, a structured answer or a schema.

On Python 3.11 the JSON codec spends one of the 1,000 stack frames on each level. The rest is for
its callers.
"""

_PIECE = 1 << 16
_TOO_DEEP = "[nested too deeply]"
_LISTS = (list, tuple, set, frozenset)
_CONTAINERS = (dict, *_LISTS)
_NOT_JSON = (TypeError, ValueError, OverflowError, RecursionError)


def plain_text(value: object) -> str:
    """Any value as valid Unicode. A lone surrogate becomes `?`, and None becomes empty."""
    if type(value) is not str:
        value = _describe(value)
    if not value.isascii():
        try:
            # Of the ways to find a surrogate in a huge text, this is by far the quickest.
            for start in range(0, len(value), _PIECE):
                value[start : start + _PIECE].encode("utf-16")
        except UnicodeEncodeError:
            return value.encode(errors="replace").decode()
    return value


def plain_json(value: object) -> Any:
    """A copy of any value as JSON data.

    NaN and the infinities become None. Whatever else has no JSON form becomes text, and so does
    what lies below `MAX_NESTING` levels, or inside itself.
    """
    try:
        copy = msgspec.json.decode(encoded := msgspec.json.encode(value))
        if len(encoded) <= 2 * MAX_NESTING or not is_too_deep(copy):  # A level takes two brackets.
            return copy
    except _NOT_JSON:
        pass
    return map_json(value, _plain_leaf, plain_text)


def is_too_deep(value: object) -> bool:
    """Whether lists and objects nest more than `MAX_NESTING` levels in the value."""
    level: list[Any] = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        # By identity, or a list that holds itself twice would double with every level.
        inner = {
            id(item): item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, _CONTAINERS)
        }
        level = list(inner.values())
    return bool(level)


def map_json(value: object, on_leaf: Callable[[Any], Any], on_key: Callable[[Any], Any]) -> Any:
    """A copy of nested data, with each key and each value that is no container converted."""
    root: list[Any] = [value]
    # Each is a container of the copy, a place in it that still holds the original, and the ids of
    # the originals around that place.
    due: list[tuple[Any, Any, tuple[int, ...]]] = [(root, 0, ())]
    while due:
        parent, place, around = due.pop()
        if not isinstance(item := parent[place], (Mapping, *_LISTS)):
            parent[place] = on_leaf(item)
        elif len(around) == MAX_NESTING or id(item) in around:
            parent[place] = _TOO_DEEP
        elif isinstance(item, Mapping):
            parent[place] = members = {on_key(key): member for key, member in item.items()}
            around += (id(item),)
            due += ((members, key, around) for key in members)
        else:
            parent[place] = items = list(item)
            around += (id(item),)
            due += ((items, index, around) for index in range(len(items)))
    return root[0]


def _plain_leaf(value: object) -> object:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        try:
            return msgspec.json.decode(msgspec.json.encode(value))
        except _NOT_JSON:  # Python refuses to write an integer of over 4,300 digits.
            pass
    return plain_text(value)


def _describe(value: object) -> str:
    try:
        # `str` alone would give the name of a `(str, Enum)` member, and may return a subclass.
        return "" if value is None else str.__str__(value if isinstance(value, str) else str(value))
    except Exception:
        return f"<{type(value).__name__}>"
