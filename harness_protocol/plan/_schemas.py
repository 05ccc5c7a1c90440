"""Tool schemas in the dialect of each provider."""

import re
from functools import lru_cache
from typing import Any, Literal

import msgspec

from harness_protocol._data.attempt import Route
from harness_protocol.plan._gemini import for_gemini
from harness_protocol.plan._grammar import for_grammar, may_use_grammar
from harness_protocol.plan._keywords import (
    HOLDS_LIST,
    HOLDS_NAMED,
    HOLDS_ONE,
    Schema,
    as_text,
    describe,
    map_children,
    move_to_description,
    subschemas,
    types_of,
)
from harness_protocol.plan._merging import (
    allows_object,
    merge,
    object_variants,
    outline,
    unite_objects,
)
from harness_protocol.plan._reader import encode_schema, read_schema
from harness_protocol.plan._simplify import MAX_DEPTH, infer_type
from harness_protocol.plan._strict import is_basic_pattern, is_strict

SchemaDialect = Literal["plain", "openai", "gemini"]

_BARE_KEYWORDS = {"type", "title", "description", "properties", "required"}
_NOT_AT_THE_ROOT = ("not", "enum", "const", "if", "then", "else")
_MAY_BE_BOOLEAN = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems")
_HOLDS_SCHEMAS = HOLDS_ONE | HOLDS_LIST | HOLDS_NAMED
_MAX_VALUE_DEPTH = 16
_CLAUDE_PROPERTY = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def normalize_schema(schema: Schema, dialect: SchemaDialect) -> tuple[Schema, list[str]]:
    """A copy of a tool's schema that the dialect accepts, and notes on what it lost.

    Raises `ValueError` if it is no valid JSON Schema, or if no object could match it.
    """
    return _normalized(schema, dialect, describes=False)


def _normalized(
    schema: Schema, dialect: SchemaDialect, *, describes: bool
) -> tuple[Schema, list[str]]:
    root, notes = object_root(read_schema(schema))
    if dialect == "gemini":
        root, lost = for_gemini(root, describes=describes)
        return root, sorted(notes | lost)
    if dialect == "openai":
        hide_advanced_patterns(root)
        if root.keys() <= _BARE_KEYWORDS and not (root.get("properties") or root.get("required")):
            root = {"required": [], "additionalProperties": False, **root}
    return {"type": "object", "properties": {}, **root}, sorted(notes)


def tool_schema(
    schema: Schema, dialect: SchemaDialect, route: Route
) -> tuple[Schema, bool, list[str]]:
    """What the route is sent of a tool's schema, whether that is strict, and what it lost."""
    may_be_claude = route.api == "anthropic-messages" or bool(
        re.search("(?i)anthropic|claude", route.ref)
    )
    encoded = _tool_schema(encode_schema(schema), dialect, may_use_grammar(route), may_be_claude)
    return msgspec.json.decode(encoded, type=tuple[Schema, bool, list[str]])


@lru_cache(maxsize=1024)
def _tool_schema(encoded: bytes, dialect: SchemaDialect, grammar: bool, claude: bool) -> bytes:
    schema, notes = _normalized(msgspec.json.decode(encoded), dialect, describes=True)
    if dialect == "gemini":
        schema["type"] = "object"  # Vertex AI demands it even of a tool that takes nothing.
        for part in subschemas(schema):
            infer_type(part)
    elif grammar:
        schema = for_grammar(schema)
    if dialect != "plain":
        fill_items(schema)
    if claude:
        _hide_odd_names(schema)
    return msgspec.json.encode((schema, dialect == "openai" and is_strict(schema), notes))


def fill_items(schema: Any) -> None:
    """Add `items` to each array that lacks it, or OpenAI and Gemini refuse the whole request."""
    for part in subschemas(schema):
        if "array" in types_of(part) and not isinstance(part.get("items"), dict):
            part["items"] = {}


def hide_advanced_patterns(schema: Schema) -> None:
    """Move to descriptions the patterns that OpenAI refuses as no regular expression."""
    for part in subschemas(schema):
        if not is_basic_pattern(part.get("pattern", "")):
            move_to_description(part, ["pattern"])
        if not all(map(is_basic_pattern, part.get("patternProperties", ()))):
            hidden = ("patternProperties", "additionalProperties")
            move_to_description(part, [keyword for keyword in hidden if keyword in part])


def object_root(schema: Schema) -> tuple[Schema, set[str]]:
    """A schema from `read_schema` as a plain object at its root, which every provider demands.

    It has no boolean schemas either, and does not nest deeply. Notes say what was cut off.
    """
    definitions = schema.get("$defs", {})
    root, unions, _ = merge(schema, definitions)
    if root is not None and not allows_object(root):
        raise ValueError(f"its arguments must be an object, not {' or '.join(types_of(root))}")
    for union in unions:
        if root is None or not (variants := object_variants(union, definitions)):
            raise ValueError("its arguments must be an object, and no variant of its schema is one")
        root = merge({"allOf": [root, unite_objects(variants)]}, definitions).schema
        if root is not None and len(variants) > 1:
            forms = "; ".join(dict.fromkeys(map(outline, variants)))
            describe(root, f"Use one of these forms, where ? marks what is optional: {forms}")
    if root is None:
        raise ValueError("no arguments could match its schema")
    if root:
        root["type"] = "object"
    if root.keys() & {"enum", "const", "if"}:  # These may call for members that are not listed.
        root.setdefault("additionalProperties", True)
    move_to_description(root, [keyword for keyword in _NOT_AT_THE_ROOT if keyword in root])
    notes: set[str] = set()
    return _trimmed({**root, "$defs": definitions} if definitions else root, 0, notes), notes


def _trimmed(schema: Any, depth: int, notes: set[str]) -> Schema:
    if isinstance(schema, bool):
        return {} if schema else {"not": {}}
    kept = {
        keyword: value
        for keyword, value in schema.items()
        if (depth < MAX_DEPTH if keyword in _HOLDS_SCHEMAS else _is_shallow(value))
    }
    if len(kept) < len(schema):
        notes.add("what nests very deeply is not shown")
    return map_children(
        kept,
        lambda keyword, child: (
            child
            if isinstance(child, bool) and keyword in _MAY_BE_BOOLEAN
            else _trimmed(child, depth + 1, notes)
        ),
    )


def _is_shallow(value: Any, room: int = _MAX_VALUE_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return room > 0 and all(_is_shallow(item, room - 1) for item in inner)


def _hide_odd_names(root: Schema) -> None:
    """Anthropic refuses an argument with a name such as `$filter`, so we describe it in words."""
    properties = root.get("properties", {})
    odd = {n: properties.pop(n) for n in list(properties) if not _CLAUDE_PROPERTY.fullmatch(n)}
    if odd:
        needed = [name for name in root.get("required", ()) if name in odd]
        describe(root, f"More arguments, to give under exactly these names: {as_text(odd)}")
        if needed:
            describe(root, f"Of those, these are required: {as_text(needed)}")
            root["required"] = [name for name in root["required"] if name not in odd]
        root["additionalProperties"] = True
