"""The schemas that OpenAI's strict mode takes."""

import re
from typing import Any

from harness_protocol.plan._keywords import (
    BY_TYPE,
    Schema,
    children,
    literals_of,
    subschemas,
    types_of,
)
from harness_protocol.plan._simplify import STRUCTURE

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")

_CONSTRAINTS = BY_TYPE["number"] | {"title", "minItems", "maxItems"}
# Lookarounds, named groups, flags, back references, word boundaries and Unicode escapes.
_ADVANCED_PATTERN = re.compile(r"\(\?[^:]|\\[1-9bBkpPcAZz]|\\u\{|\[\^?\]")
_MAX_LEVELS, _MAX_PROPERTIES, _MAX_LITERALS, _MAX_CHARACTERS = 10, 5000, 1000, 120_000
_LONG_ENUM, _MAX_LONG_ENUM_CHARACTERS = 250, 15_000


def is_strict(schema: Any) -> bool:
    """Whether OpenAI's strict mode takes this: closed objects, all required, few keywords."""
    try:
        return (
            isinstance(schema, dict) and all(map(_is_strict, subschemas(schema))) and _fits(schema)
        )
    except TypeError:  # The schema is malformed.
        return False


def fits_strict_mode(keyword: str, value: Any) -> bool:
    """Whether strict mode takes a keyword other than those of structure."""
    if keyword == "pattern":
        return is_basic_pattern(value)
    if keyword in ("enum", "const"):
        return all(map(_is_plain_literal, value if keyword == "enum" else [value]))
    return value in FORMATS if keyword == "format" else keyword in _CONSTRAINTS


def is_basic_pattern(pattern: str) -> bool:
    """Whether a pattern uses only what every provider's engine for regular expressions knows."""
    return not _ADVANCED_PATTERN.search(pattern) and not re.search(r"\\[dws]-[^\]]", pattern)


def _is_plain_literal(value: Any) -> bool:
    if isinstance(value, str):
        return not re.search(r'["\\\x00-\x1f]', value)
    return not isinstance(value, dict | list)


def _is_strict(schema: Schema) -> bool:
    if "$ref" in schema:
        return len(schema) == 1
    types, properties = types_of(schema), schema.get("properties", {})
    inner = children({key: value for key, value in schema.items() if key != "additionalProperties"})
    is_closed = schema.get("additionalProperties") is False
    return (
        all(key in STRUCTURE or fits_strict_mode(key, value) for key, value in schema.items())
        and all(isinstance(child, dict) for child in inner)
        and all(map(_is_plain_literal, properties))
        and bool(types or list(schema.get("anyOf", ())))
        and ("array" not in types or "items" in schema)
        and ("object" not in types or is_closed)
        and sorted(schema.get("required", ())) == sorted(properties)
    )


def _fits(schema: Schema) -> bool:
    """Whether the schema is within strict mode's limits of size."""
    parts = list(subschemas(schema))
    names = [name for part in parts for name in part.get("properties", ())]
    enums = [[str(value) for value in literals_of(part)] for part in parts]
    texts = [*names, *schema.get("$defs", ()), *(text for enum in enums for text in enum)]
    return (
        _levels(schema) <= _MAX_LEVELS
        and len(names) <= _MAX_PROPERTIES
        and sum(map(len, enums)) <= _MAX_LITERALS
        and sum(map(len, texts)) <= _MAX_CHARACTERS
        and all(
            len(enum) <= _LONG_ENUM or sum(map(len, enum)) <= _MAX_LONG_ENUM_CHARACTERS
            for enum in enums
        )
    )


def _levels(schema: Schema) -> int:
    """How deeply objects and arrays nest. References are not followed."""
    deepest, due = 0, [(schema, 0)]
    while due:
        part, level = due.pop()
        level += bool(part.keys() & {"properties", "items"})
        deepest = max(deepest, level)
        due += ((child, level) for child in children(part) if isinstance(child, dict))
    return deepest
