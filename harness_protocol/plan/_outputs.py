"""Output schemas in the form that a provider can enforce while its model writes.

What a provider enforces may be narrower than the schema, as with closed objects, but it never
rules out part of an answer. A dict, for one, has no such form.
"""

import re
from functools import lru_cache
from typing import Any

import msgspec

from harness_protocol._data.attempt import Route
from harness_protocol.plan._grammar import fits_grammar, for_grammar, may_use_grammar
from harness_protocol.plan._keywords import Schema, literals_of, subschemas, types_of
from harness_protocol.plan._merging import merge
from harness_protocol.plan._reader import encode_schema, read_schema
from harness_protocol.plan._schemas import fill_items, hide_advanced_patterns, object_root
from harness_protocol.plan._simplify import (
    Keeps,
    Simplifier,
    drop_keywords,
    infer_type,
    needs_unlisted_members,
)
from harness_protocol.plan._strict import FORMATS, fits_strict_mode, is_basic_pattern, is_strict

_CLAUDE_MAX_OPTIONAL, _CLAUDE_MAX_UNIONS = 24, 16


def output_format(schema: Schema | None, route: Route) -> dict[str, Any] | None:
    """The `schema` to give the route's API for the answer, and whether it is `strict`.

    None if the API takes no form of it, so that the model must be asked in words. OpenAI's strict
    form has null for an optional member that is left out; the host takes those out again.
    """
    if schema is None:
        return None
    is_claude = route.api == "anthropic-messages"
    encoded = _output_format(encode_schema(schema), is_claude, may_use_grammar(route))
    form: dict[str, Any] | None = msgspec.json.decode(encoded)
    return form


@lru_cache(maxsize=64)
def _output_format(encoded: bytes, is_claude: bool, grammar: bool) -> bytes:
    schema = read_schema(msgspec.json.decode(encoded))

    def keeps(keyword: str, value: Any) -> bool:
        fits = _fits_claude if is_claude else fits_strict_mode
        return fits(keyword, value) and (not grammar or fits_grammar(keyword, value))

    if closed := (_for_claude if is_claude else _for_openai)(schema, keeps):
        return msgspec.json.encode({"schema": closed, "strict": True})
    root, unions, _ = merge(schema, schema.get("$defs", {}))
    if is_claude or unions or root is None or root.get("type") != "object":
        return b"null"
    loose = {"properties": {}, **object_root(schema)[0]}
    if grammar:
        loose = for_grammar({"additionalProperties": True, **loose})
    hide_advanced_patterns(loose)
    fill_items(loose)
    return msgspec.json.encode({"schema": loose, "strict": False})


def _for_openai(schema: Schema, keeps: Keeps) -> Schema | None:
    if (closed := _closed(schema, keeps, inline=False)) is None or closed.get("type") != "object":
        return None
    for part in reversed(list(subschemas(closed))):  # A part is finished before it is wrapped.
        if "$ref" in part and len(part) > 1:  # Nothing may stand beside a reference.
            part["anyOf"] = [{"$ref": part.pop("$ref")}]
        if "properties" in part:
            for name in part["properties"].keys() - set(part.get("required", ())):
                _allow_null(part["properties"][name])
            part["required"] = list(part["properties"])
    return closed if is_strict(closed) else None


def _for_claude(schema: Schema, keeps: Keeps) -> Schema | None:
    if (closed := _closed(schema, keeps, inline=True)) is None:
        return None
    parts = list(subschemas(closed))
    optional = sum(len(p.get("properties", ())) - len(p.get("required", ())) for p in parts)
    unions = sum("anyOf" in part or len(types_of(part)) > 1 for part in parts)
    for part in parts:
        if literals_of(part) and len(types_of(part)) > 1:  # It would hold each to the first type.
            del part["type"]
    return closed if optional <= _CLAUDE_MAX_OPTIONAL and unions <= _CLAUDE_MAX_UNIONS else None


def _closed(schema: Schema, keeps: Keeps, *, inline: bool) -> Schema | None:
    """The schema with a type for each part and no unlisted members, if it can do without those."""
    simplifier = Simplifier(schema, inline=inline)
    closed = simplifier.simplify()
    for part in subschemas(closed):
        infer_type(part)
        if not part.keys() & {"type", "anyOf", "$ref"} or needs_unlisted_members(part):
            return None
        if "object" in types_of(part):
            properties = part.setdefault("properties", {})
            if part.setdefault("additionalProperties", not properties) is not False:
                return None
            if "$ref" in properties:  # Converters take that name for the keyword.
                return None
        if literals := literals_of(part):  # A literal that broke another keyword would be refused.
            drop_keywords(part, lambda keyword, _: keyword in ("enum", "const", "title"))
            if any(isinstance(value, dict | list) for value in literals):
                return None
        drop_keywords(part, keeps)
    return None if simplifier.notes else closed


def _allow_null(schema: Schema) -> None:
    if "anyOf" not in schema:
        told = ("title", "description")
        schema["anyOf"] = [{key: schema.pop(key) for key in list(schema) if key not in told}]
    if {"type": "null"} not in schema["anyOf"]:
        schema["anyOf"].append({"type": "null"})


def _fits_claude(keyword: str, value: Any) -> bool:
    if keyword == "pattern":
        return is_basic_pattern(value) and not re.search(r"\d{3}[,}]", value)
    if keyword == "format":
        return value in (*FORMATS, "uri")
    return value in (0, 1) if keyword == "minItems" else keyword in ("title", "enum", "const")
