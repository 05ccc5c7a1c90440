"""The keywords of one schema object, from any draft of JSON Schema, as those of 2020-12."""

import re
from collections.abc import Callable
from typing import Any

from harness_protocol.plan._keywords import (
    ASSERTIONS,
    HOLDS_LIST,
    HOLDS_NAMED,
    TYPES,
    Schema,
    as_text,
)

UNDECLARED = 9999
"""The draft of a schema with no known `$schema`: 2020-12, plus what only older drafts define."""

_DRAFT = re.compile(r"https?://json-schema\.org/draft(?:-0([3467])|/(2019|2020)-)")
_FIRST_DRAFT = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "not", "multipleOf"), 4),
    **dict.fromkeys(("minProperties", "maxProperties"), 4),
    **dict.fromkeys(("const", "contains", "propertyNames", "$id"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), 2019),
    **dict.fromkeys(("$anchor", "$recursiveRef", "$recursiveAnchor"), 2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef", "$dynamicAnchor"), 2020),
}
_LAST_DRAFT = {
    **dict.fromkeys(("extends", "disallow", "divisibleBy"), 3),
    "dependencies": 7,
    **dict.fromkeys(("$recursiveRef", "$recursiveAnchor"), 2019),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# These only serve to find a schema, or would mean nothing after the upgrade.
_DROPPED = frozenset(
    "$schema $id id $anchor $dynamicAnchor $recursiveAnchor $vocabulary $comment $defs "  # noqa: SIM905
    "definitions contentSchema".split()
)
_ANNOTATION_TYPES = {
    **dict.fromkeys(("title", "description", "format", "contentEncoding", "contentMediaType"), str),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), bool),
    "examples": list,
    "default": object,
}
_COUNTS = [
    bound + what
    for bound in ("min", "max")
    for what in ("Length", "Items", "Contains", "Properties")
]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and all(name in TYPES.values() for name in names)


_SHAPES: dict[str, tuple[str, Callable[[Any], object]]] = {
    "type": (f"one of {', '.join(TYPES.values())}, or a list of them", _is_type),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "required": ("a list of names", _is_names),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    "dependentRequired": (
        "an object that holds lists of names",
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    ),
    **dict.fromkeys(("pattern", *_REFERENCES), ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), ("a number", _is_number)
    ),
    **dict.fromkeys(
        _COUNTS, ("a whole number from 0", lambda n: _is_number(n) and n >= 0 and n % 1 == 0)
    ),
    **dict.fromkeys(HOLDS_LIST, ("a list of schemas", lambda v: isinstance(v, list) and v)),
    **dict.fromkeys(
        (*HOLDS_NAMED, "dependencies"), ("an object", lambda value: isinstance(value, dict))
    ),
}


def draft_of(schema: Schema, around: int) -> int:
    """The draft that the schema declares, or else that of the schema around it."""
    declared = _DRAFT.match(str(schema.get("$schema")))
    return int(declared[1] or declared[2]) if declared else around


def in_force(schema: Schema, draft: int) -> Schema:
    """A shallow copy, without the keywords that the draft ignores.

    A keyword that is null counts as absent: Go and Java write one for every empty field.
    """
    kept = {
        keyword: value
        for keyword, value in schema.items()
        if (value is not None or keyword in ("const", "default"))
        and draft >= _FIRST_DRAFT.get(keyword, 0)
        and (draft <= _LAST_DRAFT.get(keyword, draft) or _is_meant(keyword, value, draft))
    }
    if draft <= 7 and "$ref" in kept:
        return {key: kept[key] for key in kept if key == "$ref" or key in _ANNOTATION_TYPES}
    return kept


def _is_meant(keyword: str, value: Any, draft: int) -> bool:
    """Whether a word is the keyword of an older draft. To 2020-12, anyone may use it for a note."""
    if draft != UNDECLARED:
        return False
    if keyword == "dependencies":
        return isinstance(value, dict) and all(
            isinstance(needed, dict | bool) or _is_names(needed) for needed in value.values()
        )
    if keyword == "extends":
        return all(isinstance(base, dict) for base in _as_list(value))
    if keyword == "disallow":
        return _is_type(value)
    return keyword != "divisibleBy" or _is_number(value)


def upgrade(original: Schema, draft: int) -> Schema:
    """A shallow copy in the keywords of 2020-12. Raises `ValueError` if one is malformed."""
    schema = {key: value for key, value in in_force(original, draft).items() if key not in _DROPPED}
    _upgrade_bounds(schema)
    _upgrade_tuple(schema)
    if isinstance(schema.get("required"), bool):  # The object around this schema has read it.
        del schema["required"]
    added = _upgrade_draft_3(schema)
    _check(schema)
    _upgrade_dependencies(schema)
    _check(schema)
    if added:
        schema["allOf"] = [*schema.get("allOf", ()), *added]
    for name, member in schema.get("properties", {}).items():
        if isinstance(member, dict) and member.get("required") is True:
            schema["required"] = [*schema.get("required", ()), name]
    for keyword in ("required", "type"):
        if isinstance(schema.get(keyword), list):
            schema[keyword] = list(dict.fromkeys(schema[keyword]))
    schema |= {keyword: int(schema[keyword]) for keyword in _COUNTS if keyword in schema}
    return {key: value for key, value in schema.items() if _is_usable(key, value)}


def _check(schema: Schema) -> None:
    for keyword, value in schema.items():
        if keyword in _SHAPES and not _SHAPES[keyword][1](value):
            raise ValueError(f"{keyword} must be {_SHAPES[keyword][0]}, not {as_text(value)[:80]}")


def _is_usable(keyword: str, value: Any) -> bool:
    """False for a malformed annotation, and for an unknown keyword that holds definitions."""
    if keyword in ASSERTIONS or keyword in _SHAPES:
        return True
    if keyword in _ANNOTATION_TYPES:
        return isinstance(value, _ANNOTATION_TYPES[keyword])
    return keyword != "components" and '"$ref"' not in as_text(value)


def _upgrade_bounds(schema: Schema) -> None:
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _upgrade_tuple(schema: Schema) -> None:
    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        if first := schema.pop("items"):
            schema["prefixItems"] = first
        if rest is not None:
            schema["items"] = rest


def _upgrade_dependencies(schema: Schema) -> None:
    for name, needed in schema.pop("dependencies", {}).items():
        needed = [needed] if isinstance(needed, str) else needed
        keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
        schema[keyword] = {**schema.get(keyword, {}), name: needed}


def _upgrade_draft_3(schema: Schema) -> list[Any]:
    """Take out the keywords that only draft 3 has, and return schemas that say the same."""
    added = _as_list(schema.pop("extends", []))
    if "divisibleBy" in schema:
        schema.setdefault("multipleOf", schema.pop("divisibleBy"))
    if refused := _as_list(schema.pop("disallow", [])):
        added.append({"not": {"type": refused}})
    types = _as_list(schema.get("type", []))
    if "any" in types:
        del schema["type"]
    elif isinstance(schema.get("type"), list) and any(isinstance(one, dict) for one in types):
        del schema["type"]
        added.append({"anyOf": [one if isinstance(one, dict) else {"type": one} for one in types]})
    return added


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value]
