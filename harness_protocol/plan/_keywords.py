"""The keywords of JSON Schema 2020-12, and ways to visit the schemas inside a schema.

Only these tables say what is a schema. A property may be called `type`, and a `default` may hold a
`$ref`, so a search for keys would go wrong.
"""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

Schema = dict[str, Any]

HOLDS_ONE = frozenset(
    "additionalProperties unevaluatedProperties propertyNames items unevaluatedItems contains "  # noqa: SIM905
    "not if then else".split()
)
HOLDS_LIST = frozenset(("allOf", "anyOf", "oneOf", "prefixItems"))
HOLDS_NAMED = frozenset(("properties", "patternProperties", "dependentSchemas", "$defs"))

# A value of any other type passes these keywords.
BY_TYPE = {
    "object": frozenset(
        "properties required additionalProperties patternProperties propertyNames minProperties "  # noqa: SIM905
        "maxProperties dependentRequired dependentSchemas unevaluatedProperties".split()
    ),
    "array": frozenset(
        "items prefixItems minItems maxItems uniqueItems contains minContains maxContains "  # noqa: SIM905
        "unevaluatedItems".split()
    ),
    "string": frozenset(("pattern", "minLength", "maxLength")),
    "number": frozenset(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
    ),
}
# The keywords that can make a value invalid. All others are annotations.
ASSERTIONS = frozenset(("type", "enum", "const", "$ref")).union(
    HOLDS_ONE, HOLDS_LIST, *BY_TYPE.values()
)
TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    list: "array",
    type(None): "null",
}
DEFINITIONS = "#/$defs/"


def children(schema: Schema) -> Iterator[Any]:
    """The schemas directly inside this one."""
    for keyword, value in schema.items():
        if keyword in HOLDS_ONE:
            yield value
        elif keyword in HOLDS_LIST and isinstance(value, list):
            yield from value
        elif keyword in HOLDS_NAMED and isinstance(value, dict):
            yield from value.values()


def subschemas(schema: Any) -> Iterator[Schema]:
    """A schema and all inside it, without the boolean ones. Each may be changed as it is met."""
    due = [schema]
    while due:
        if isinstance(part := due.pop(), dict):
            yield part
            due += children(part)


def map_children(schema: Schema, convert: Callable[[str, Any], Any]) -> Schema:
    """A shallow copy, with `convert(keyword, child)` in the place of each schema inside."""
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in HOLDS_ONE:
            copy[keyword] = convert(keyword, value)
        elif keyword in HOLDS_LIST:
            copy[keyword] = [convert(keyword, child) for child in value]
        elif keyword in HOLDS_NAMED:
            copy[keyword] = {name: convert(keyword, child) for name, child in value.items()}
    return copy


def annotations_of(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in ASSERTIONS}


def types_of(schema: Schema) -> list[str]:
    """The types that a schema names. The list is empty if it names none."""
    named = schema.get("type", [])
    return named if isinstance(named, list) else [named]


def literals_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def describe(schema: Schema, sentence: str) -> None:
    """Add a line to a schema's description."""
    schema["description"] = f"{schema.get('description', '')}\n{sentence}".lstrip("\n")


def move_to_description(schema: Schema, keywords: list[str]) -> None:
    """Take out keywords that a provider refuses. The model can still read them as text."""
    if keywords:
        describe(schema, f"Also: {as_text({key: schema.pop(key) for key in keywords})}")


def as_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()
