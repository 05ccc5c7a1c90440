"""Tool schemas in the dialect of each provider."""

from typing import Any, Literal

import msgspec

Schema = dict[str, Any]
SchemaDialect = Literal["plain", "openai", "gemini"]

_BARE_KEYWORDS = {"type", "title", "description", "properties", "required", "$schema"}
_STRICT_KEYWORDS = frozenset(
    "type title description properties required additionalProperties items enum const anyOf "  # noqa: SIM905
    "$ref $defs pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf "
    "minItems maxItems".split()
)
_GEMINI_REFUSES = frozenset(
    "additionalProperties patternProperties propertyNames $schema $id $ref $defs definitions "  # noqa: SIM905
    "examples minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf "
    "pattern format minItems maxItems uniqueItems prefixItems minProperties maxProperties "
    "contentEncoding discriminator not".split()
)
# Definitions that each use the next one twice would grow exponentially when inlined.
_MAX_INLINED = 1000


def normalize_schema(schema: Schema, dialect: SchemaDialect) -> tuple[Schema, list[str]]:
    """A copy of a tool's schema that the dialect accepts, and notes on what it lost.

    Raises `ValueError` if it is not JSON, or does not describe an object.
    """
    try:
        schema = msgspec.json.decode(msgspec.json.encode(schema), type=dict)
    except (TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise ValueError(f"its schema is not a JSON object ({error})") from None
    if schema.get("type", "object") != "object":
        raise ValueError(f"its arguments must be an object, not {schema['type']}")
    if dialect == "gemini":
        gemini = _Gemini(schema)
        return gemini.rewrite(schema, ()), sorted(gemini.notes)
    if dialect == "openai" and _takes_nothing(schema):
        schema = {"required": [], "additionalProperties": False, **schema}
    return {"type": "object", "properties": {}, **schema}, []


def fill_items(schema: Any) -> None:
    """Add `items` to each array that lacks it, or OpenAI and Gemini refuse the whole request."""
    if not isinstance(schema, dict):
        return
    is_array = schema.get("type") == "array" or "array" in _listed(schema, "type")
    if is_array and not isinstance(schema.get("items"), dict):
        schema["items"] = {}
    for keyword in ("properties", "$defs", "definitions"):
        for member in _members(schema, keyword).values():
            fill_items(member)
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties"):
        for inner in _listed(schema, keyword) or [schema.get(keyword)]:
            fill_items(inner)


def is_strict(schema: Any) -> bool:
    """Whether OpenAI's strict mode takes this: closed objects, all required, few keywords."""
    if not isinstance(schema, dict) or not schema.keys() <= _STRICT_KEYWORDS:
        return False
    if "$ref" in schema:
        return len(schema) == 1
    kind = schema.get("type")
    kinds = kind if isinstance(kind, list) else [kind]
    properties = _members(schema, "properties")
    if "object" in kinds and not (
        schema.get("additionalProperties") is False
        and sorted(_listed(schema, "required"), key=str) == sorted(properties)
    ):
        return False
    inner = [*properties.values(), *_members(schema, "$defs").values(), *_listed(schema, "anyOf")]
    if "array" in kinds:
        inner.append(schema.get("items"))
    return (kind is not None or "anyOf" in schema) and all(map(is_strict, inner))


def _takes_nothing(schema: Schema) -> bool:
    return not schema.get("properties") and schema.keys() <= _BARE_KEYWORDS


def _members(schema: Schema, keyword: str) -> Schema:
    members = schema.get(keyword)
    return members if isinstance(members, dict) else {}


def _listed(schema: Schema, keyword: str) -> list[Any]:
    items = schema.get(keyword)
    return items if isinstance(items, list) else []


class _Gemini:
    """Rewrites one schema in the subset of OpenAPI that Gemini takes."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._inlined = 0
        self.notes: set[str] = set()

    def rewrite(self, schema: Any, inside: tuple[str, ...]) -> Schema:
        if not isinstance(schema, dict):
            return {}
        kept = {key: value for key, value in schema.items() if key not in _GEMINI_REFUSES}
        self.notes.update(f"Gemini does not take {key}" for key in schema.keys() - kept.keys())
        if "const" in kept:
            kept["enum"] = [kept.pop("const")]
        if isinstance(kept.get("type"), list):
            kept["type"] = next((kind for kind in kept["type"] if kind != "null"), "string")
        if "items" in kept:
            kept["items"] = self.rewrite(kept["items"], inside)
        if "allOf" in kept:
            kept["allOf"] = [self.rewrite(part, inside) for part in _listed(kept, "allOf")]
        if members := _members(kept, "properties"):
            kept["properties"] = {name: self.rewrite(s, inside) for name, s in members.items()}
            if required := _listed(kept, "required"):
                kept["required"] = [name for name in required if str(name) in members]
        variants = [*_listed(kept, "anyOf"), *_listed(kept, "oneOf")]
        kept = {key: value for key, value in kept.items() if key not in ("anyOf", "oneOf")}
        union = self._union([self.rewrite(variant, inside) for variant in variants])
        return {**self._inline(schema.get("$ref"), inside), **union, **kept}

    def _inline(self, ref: object, inside: tuple[str, ...]) -> Schema:
        if not isinstance(ref, str):
            return {}
        self._inlined += 1
        if ref in inside or self._inlined > _MAX_INLINED:
            self.notes.add(f"{ref} is too deep to inline, so it takes any object")
            return {"type": "object"}
        target = self._root
        for name in ref.split("/")[1:]:
            target = _members(target, name.replace("~1", "/").replace("~0", "~"))
        return self.rewrite(target, (*inside, ref))

    def _union(self, variants: list[Schema]) -> Schema:
        variants = [variant for variant in variants if variant.get("type") != "null"]
        if not variants:
            return {}
        first = variants[0]
        if all("enum" in v and v.get("type") == first.get("type") for v in variants):
            return {**first, "enum": [value for v in variants for value in _listed(v, "enum")]}
        if len(variants) > 1:
            self.notes.add("Gemini takes only the first variant of a union")
        return first
