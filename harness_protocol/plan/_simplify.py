"""Rewriting a schema with the few keywords of structure that every model's decoder knows.

Those are `properties`, `additionalProperties`, `items`, and `anyOf` and `$ref` with nothing but
annotations beside them.
"""

from collections.abc import Callable, Collection
from typing import Any

from harness_protocol.plan._keywords import (
    ASSERTIONS,
    BY_TYPE,
    DEFINITIONS,
    TYPES,
    Schema,
    annotations_of,
    as_text,
    describe,
    literals_of,
    move_to_description,
    subschemas,
    types_of,
)
from harness_protocol.plan._merging import any_of, merge
from harness_protocol.plan._reader import read_schema

MAX_DEPTH = 32
"""The most schemas within schemas that are sent. Codex drops JSON that nests 128 levels."""

Keeps = Callable[[str, Any], object]

STRUCTURE = frozenset(
    "type description properties required additionalProperties items anyOf $ref $defs".split()  # noqa: SIM905
)
# Definitions that each use the next one twice would grow exponentially when inlined.
_MAX_GROWTH = 2000
_OPEN_ENDED = {"if", "dependentSchemas", "dependentRequired", "minProperties"}
_WORTH_TELLING = ASSERTIONS | {"format", "default", "examples", "contentEncoding"}


def simplify_schema(
    schema: Schema, keywords: Collection[str], *, inline: bool, anything: Schema
) -> Schema:
    """A copy of a tool's schema for a program that passes on only some keywords.

    It has `type`, `description`, `properties`, `required`, `additionalProperties`, `items`, `anyOf`
    and the given `keywords`. Other constraints move into descriptions. It has `$ref` and `$defs`
    too, unless `inline` is true. `anything` stands in wherever any value is allowed.
    """
    simple = Simplifier(read_schema(schema), inline=inline).simplify()
    confine(simple, lambda keyword, _: keyword in keywords, anything)
    return simple


def confine(schema: Schema, keeps: Keeps, anything: Schema) -> None:
    """Leave a simplified schema only the keywords that it `keeps`, and give each part a type."""
    untyped = []
    for part in subschemas(schema):
        infer_type(part)
        is_dict = part is not schema and not part.get("properties")
        if "object" in types_of(part) and (is_dict or needs_unlisted_members(part)):
            part.setdefault("additionalProperties", True)  # A grammar's default is false.
        drop_keywords(part, keeps)
        if not part.keys() & {"type", "anyOf", "$ref"}:
            untyped.append(part)
    for part in untyped:
        part |= {key: value for key, value in anything.items() if key not in part}


def needs_unlisted_members(schema: Schema) -> bool:
    """Whether an object may be invalid without a member that `properties` does not list."""
    is_listed = schema.get("properties", {}).keys() >= set(schema.get("required", ()))
    return not is_listed or not _OPEN_ENDED.isdisjoint(schema)


def drop_keywords(schema: Schema, keeps: Keeps) -> None:
    """Take out of one schema what it may not keep, and describe what a model needs of that."""
    refused = [key for key in schema if key not in STRUCTURE and not keeps(key, schema[key])]
    told = [key for key in refused if key in _WORTH_TELLING and schema[key] is not None]
    move_to_description(schema, told)
    for keyword in refused:
        schema.pop(keyword, None)


def infer_type(schema: Schema) -> None:
    """Give a schema with no type those of its literals, or else those that its keywords are for."""
    types = [TYPES[type(value)] for value in literals_of(schema)] or [
        name for name, keywords in BY_TYPE.items() if schema.keys() & keywords
    ]
    if types := list(dict.fromkeys(types)):
        schema.setdefault("type", types[0] if len(types) == 1 else types)
    if "array" in types_of(schema):
        schema.setdefault("items", {})


class Simplifier:
    """Rewrites one schema from `read_schema`. `notes` then says what was too big to spell out."""

    def __init__(self, root: Schema, *, inline: bool) -> None:
        self._root, self._inline = root, inline
        self._definitions = root.get("$defs", {})
        self._used: dict[str, None] = {}
        self._due: list[str] = []
        self._room = _MAX_GROWTH + sum(1 for _ in subschemas(root))
        self.notes: set[str] = set()

    def simplify(self) -> Schema:
        root = _or_never(self._rewrite(self._root, 0, set()))
        definitions = {
            name: _or_never(self._rewrite(self._definitions[name], 1, {DEFINITIONS + name}))
            for name in self._due  # It grows meanwhile.
        }
        return {**root, "$defs": definitions} if definitions else root

    def _rewrite(self, schema: Any, depth: int, inside: set[str]) -> Schema | None:
        """None if no value matches. `inside` are the references that are being spelt out."""
        self._room -= 1
        if depth and not self._inline and (reference := _sole_reference(schema)):
            return self._refer(reference, schema)
        flat, unions, references = merge(schema, self._definitions)
        if flat is None:
            return None
        if depth >= MAX_DEPTH or references & inside or (self._room < 0 and (references or unions)):
            if references and not self._inline:
                return self._refer(min(references & inside or references), flat)
            self.notes.add(f"{min(references, default='a part')} is too deep to spell out")
            return {key: flat[key] for key in ("type", "title", "description") if key in flat}
        if unions:
            return self._distribute(flat, unions, depth + 1, inside | references)
        return self._rewrite_members(flat, depth + 1, inside | references)

    def _refer(self, reference: str, beside: Schema) -> Schema:
        if (name := reference.removeprefix(DEFINITIONS)) not in self._used:
            self._used[name] = None
            self._due.append(name)
        return {**annotations_of(beside), "$ref": reference}

    def _distribute(
        self, flat: Schema, unions: list[list[Any]], depth: int, inside: set[str]
    ) -> Schema | None:
        """One union, each of whose variants also holds all that stood beside it."""
        beside = {key: value for key, value in flat.items() if key in ASSERTIONS}
        common = [*([beside] if beside else ()), *({"anyOf": union} for union in unions[1:])]
        variants: list[Schema] = []
        for variant in unions[0]:
            whole = {"allOf": [variant, *common]} if common else variant
            if (simple := self._rewrite(whole, depth, inside)) is not None:
                variants += simple["anyOf"] if simple.keys() == {"anyOf"} else [simple]
        return {**any_of(variants), **annotations_of(flat)} if variants else None

    def _rewrite_members(self, flat: Schema, depth: int, inside: set[str]) -> Schema | None:
        def rewrite(member: Any) -> Schema | None:
            return self._rewrite(member, depth, inside)

        if (schema := _relevant(flat)) is None:
            return None
        _close_unevaluated(schema)
        _fold_patterns(schema)
        _fold_tuple(schema)
        if "properties" in schema:
            members = ((name, rewrite(member)) for name, member in schema["properties"].items())
            schema["properties"] = {name: member for name, member in members if member is not None}
        if isinstance(other := schema.get("additionalProperties"), dict):
            schema["additionalProperties"] = (simple := rewrite(other)) or simple is not None
        if "items" in schema:
            items = rewrite(schema["items"])
            schema |= {"items": {}, "maxItems": 0} if items is None else {"items": items}
        return schema


def _or_never(schema: Schema | None) -> Schema:
    return {"not": {}} if schema is None else schema


def _sole_reference(schema: Any) -> str | None:
    """The reference that is all that a schema demands. Older drafts wrap one in `allOf`."""
    while isinstance(schema, dict):
        if (assertions := schema.keys() & ASSERTIONS) == {"$ref"}:
            return str(schema["$ref"])
        schema = schema["allOf"][0] if assertions == {"allOf"} and not schema["allOf"][1:] else None
    return None


def _relevant(schema: Schema) -> Schema | None:
    """A copy without the keywords and literals of other types. None if no literal is left."""
    if not (types := set(types_of(schema))):
        return dict(schema)
    if types & {"integer", "number"}:
        types |= {"integer", "number"}
    others = {key for name, keywords in BY_TYPE.items() if name not in types for key in keywords}
    kept = {key: value for key, value in schema.items() if key not in others}
    literals = [value for value in literals_of(schema) if TYPES[type(value)] in types]
    if "enum" in kept:
        kept["enum"] = literals
    return kept if literals or not literals_of(schema) else None


def _close_unevaluated(schema: Schema) -> None:
    """Once `allOf` is merged, what is unevaluated is simply what is not listed."""
    if "unevaluatedProperties" in schema and not schema.keys() & {"if", "dependentSchemas"}:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))


def _fold_patterns(schema: Schema) -> None:
    if patterns := schema.pop("patternProperties", None):
        describe(schema, f"Members whose names match a pattern: {as_text(patterns)}")
        other = schema.get("additionalProperties", True)
        schema["additionalProperties"] = other is True or any_of([*patterns.values(), other])


def _fold_tuple(schema: Schema) -> None:
    if first := schema.pop("prefixItems", None):
        describe(schema, f"The items, in order: {as_text(first)}")
        rest = schema.get("items", True)
        if rest is False:
            schema["maxItems"] = min(len(first), schema.get("maxItems", len(first)))
        if schema.get("maxItems", len(first) + 1) <= len(first):
            rest = False
        schema["items"] = {} if rest in (True, {}) else any_of([*first, rest])
