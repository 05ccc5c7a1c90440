"""Making one schema of several, for providers that take no `allOf`, or no union at the root.

Where no single schema says the same, the merged one accepts more. The host checks the rest.
"""

from typing import Any, NamedTuple

from harness_protocol.plan._keywords import (
    DEFINITIONS,
    Schema,
    as_text,
    literals_of,
    types_of,
)

# The keywords of each group depend on each other, so all must come from the same schema.
_GROUPS = (("if", "then", "else"), ("contains", "minContains", "maxContains"))
_TUPLE = ("prefixItems", "items")
_TIGHTER = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min),
}
_MAX_VARIANTS = 200


class Merged(NamedTuple):
    """A schema without `$ref`, `allOf`, `anyOf` or `oneOf` at its top, and what was taken out.

    A value must match `schema`, and one variant of each of the `unions`. `schema` is None if no
    value can. `references` were followed to get here.
    """

    schema: Schema | None
    unions: list[list[Any]]
    references: set[str]


def merge(schema: Any, definitions: Schema) -> Merged:
    """Merge a schema with all that it refers to and all of its `allOf`."""
    merged: Schema = {}
    unions: list[list[Any]] = []
    references: set[str] = set()
    due = [schema]
    while due:
        if (part := due.pop()) is True:
            continue
        if part is False or part.get("not") in ({}, True):
            return Merged(None, [], references)
        part = {key: value for key, value in part.items() if key != "$defs"}
        due += reversed(part.pop("allOf", ()))
        if (reference := part.pop("$ref", None)) and reference not in references:
            references.add(reference)
            due.append(definitions[reference.removeprefix(DEFINITIONS)])
        unions += (part.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in part)
        merged = _intersect(merged, part) if merged else part
    is_possible = merged.get("type") != [] and merged.get("enum") != []
    return Merged(merged if is_possible else None, unions, references)


def object_variants(union: list[Any], definitions: Schema) -> list[Schema]:
    """The variants of a union that an object can match, with those of the unions inside it."""
    variants, due = [], list(union)
    for variant in due:
        schema, unions, _ = merge(variant, definitions)
        if schema is None or not allows_object(schema):
            continue
        if unions and len(due) < _MAX_VARIANTS:
            due += ({"allOf": [schema, inner]} for inner in unions[0])
        else:
            variants.append(schema)
    return variants


def allows_object(schema: Schema) -> bool:
    return "object" in (types_of(schema) or ["object"])


def unite_objects(variants: list[Schema]) -> Schema:
    """One object with the properties of every variant, which requires what they all require."""
    choices: dict[str, dict[str, Any]] = {}
    for variant in variants:
        for name, member in variant.get("properties", {}).items():
            choices.setdefault(name, {})[as_text(member)] = member
    united: Schema = {
        "type": "object",
        "properties": {name: any_of(list(members.values())) for name, members in choices.items()},
    }
    first, *others = (variant.get("required", []) for variant in variants)
    if required := [name for name in first if all(name in other for other in others)]:
        united["required"] = required
    if any(v.get("additionalProperties") or v.get("patternProperties") for v in variants):
        united["additionalProperties"] = True
    return united


def outline(variant: Schema) -> str:
    """A variant in brief, such as `{kind: "cat", lives, name?}`."""
    properties, required = variant.get("properties", {}), variant.get("required", [])
    members = []
    for name in dict.fromkeys([*properties, *required]):
        member = properties.get(name)
        values = literals_of(member) if isinstance(member, dict) else []
        fixed = f": {as_text(values[0])}" if len(values) == 1 else ""
        members.append(f"{name}{'' if name in required else '?'}{fixed}")
    return f"{{{', '.join(members)}}}"


def any_of(variants: list[Any]) -> Any:
    distinct = list({as_text(variant): variant for variant in variants}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _intersect(first: Schema, second: Schema) -> Schema:
    both = {**second, **first}
    for group in _GROUPS:
        if first.keys() & group:
            both = _with_group(both, group, first)
    if tuples := [schema for schema in (first, second) if "prefixItems" in schema]:
        both = _with_group(both, _TUPLE, tuples[0])
    elif "items" in first and "items" in second:
        both["items"] = _all_of(first["items"], second["items"])
    if "type" in first and "type" in second:
        both["type"] = _common_types(types_of(first), types_of(second))
    if (ours := literals_of(first)) and (theirs := literals_of(second)):
        both.pop("const", None)
        both["enum"] = [value for value in ours if value in theirs]
    for keyword in first.keys() & second.keys() & _TIGHTER.keys():
        both[keyword] = _TIGHTER[keyword](first[keyword], second[keyword])
    return both | _common_members(first, second)


def _with_group(schema: Schema, group: tuple[str, ...], source: Schema) -> Schema:
    rest = {key: value for key, value in schema.items() if key not in group}
    return rest | {key: source[key] for key in group if key in source}


def _common_types(first: list[str], second: list[str]) -> str | list[str]:
    def has(types: list[str], name: str) -> bool:
        return name in types or (name == "integer" and "number" in types)

    common = [
        name for name in dict.fromkeys(first + second) if has(first, name) and has(second, name)
    ]
    return common[0] if len(common) == 1 else common


def _common_members(*schemas: Schema) -> Schema:
    """The keywords for an object's members, as both schemas demand them."""

    def member(schema: Schema, name: str) -> Any:
        other = "patternProperties" in schema or schema.get("additionalProperties", True)
        return schema.get("properties", {}).get(name, other)

    def names(keyword: str) -> list[str]:
        return list(dict.fromkeys(name for schema in schemas for name in schema.get(keyword, ())))

    common = {
        "properties": {n: _all_of(*(member(s, n) for s in schemas)) for n in names("properties")},
        "required": names("required"),
        "patternProperties": {
            pattern: _all_of(*(s.get("patternProperties", {}).get(pattern, True) for s in schemas))
            for pattern in names("patternProperties")
        },
        "additionalProperties": _all_of(*(s.get("additionalProperties", True) for s in schemas)),
    }
    return {key: value for key, value in common.items() if any(key in s for s in schemas)}


def _all_of(*parts: Any) -> Any:
    """A schema that demands all of the parts. Merging again adds to its list, not to its depth."""
    if any(part is False for part in parts):
        return False
    listed = [
        inner
        for part in parts
        if part is not True
        for inner in (part["allOf"] if part.keys() == {"allOf"} else [part])
    ]
    return {"allOf": listed} if len(listed) > 1 else listed[0] if listed else True
