"""Schemas for a server that may compile them into a grammar, as llama.cpp does.

One keyword that its converter cannot handle fails the whole request.
"""

import re
import zlib
from typing import Any

from harness_protocol._data.attempt import Route
from harness_protocol.plan._keywords import (
    ASSERTIONS,
    BY_TYPE,
    Schema,
    as_text,
    describe,
    subschemas,
)
from harness_protocol.plan._simplify import Simplifier, confine

# Anchored at both ends, and made of plain characters, classes of them, and short repetitions. The
# converter knows no `\d`, and lets `.` and `[^x]` match the quote that ends the JSON string.
_ATOM = r"(?:[A-Za-z0-9 _,:;/@#%&=<>!~'-]|\\[.+*?()|]|\[[A-Za-z0-9 _,:;/@#%&=<>!~'.+*-]+\])"
_REPEAT = r"(?:[*+?]|\{\d\d?(?:,\d?\d?)?\})?"
_RUN = rf"(?:{_ATOM}{_REPEAT})+"
_PATTERN = re.compile(rf"\^(?:{_ATOM}{_REPEAT}|\({_RUN}(?:\|{_RUN})*\)[*+?]?)+\$")
# A bound on a length becomes that many rules, and the grammar's parser refuses 2,000.
_MAX_REPEATS = 100
_LENGTHS = ("minLength", "maxLength", "minItems", "maxItems")
_ANYTHING = {"description": "Any JSON value."}  # To the converter, `{}` is any object.


def may_use_grammar(route: Route) -> bool:
    """Whether the route has a base URL. Nothing tells which server is behind one."""
    return route.base_url is not None


def for_grammar(root: Schema) -> Schema:
    """A schema from `read_schema`, with what the converter cannot handle moved to descriptions."""
    schema = Simplifier(root, inline=False).simplify()
    confine(schema, fits_grammar, _ANYTHING)
    for part in subschemas(schema):
        if "$ref" in part.get("properties", ()):  # The converter takes the name for the keyword.
            describe(part, f"It also has the member $ref: {as_text(part['properties']['$ref'])}")
            del part["properties"]["$ref"]
            part["additionalProperties"] = True
    _rename_definitions(schema)
    return schema


def fits_grammar(keyword: str, value: Any) -> bool:
    if keyword == "pattern":
        return _PATTERN.fullmatch(value) is not None
    if keyword in _LENGTHS:
        return bool(value <= _MAX_REPEATS)
    if keyword in BY_TYPE["number"]:
        return bool(abs(value) < 2**53) and (keyword == "multipleOf" or value % 1 == 0)
    if keyword in ASSERTIONS and keyword not in ("enum", "const", "uniqueItems"):
        return False
    return '"$ref"' not in as_text(value)


def _rename_definitions(schema: Schema) -> None:
    """All tools share one grammar, in which two definitions of one name would be the same rule."""
    if definitions := schema.get("$defs"):
        suffix = f"_{zlib.crc32(as_text(definitions).encode()):08x}"
        schema["$defs"] = {name + suffix: part for name, part in definitions.items()}
        for part in subschemas(schema):
            if "$ref" in part:
                part["$ref"] += suffix
