"""The `$defs` of a schema, in a form from which generators make good types.

msgspec writes every enum and union in place, so a generator has to invent a name for each, such as
`Status2`. It also uses keywords that strict validators refuse.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args

import msgspec
from msgspec import inspect

from harness_protocol._data.attempt import Access, Thinking
from harness_protocol._data.content import Phase, ToolStatus
from harness_protocol._data.result import ErrorKind, Outcome, Status, ThreadState
from harness_protocol.events import AnyEvent, FinishReason, HarnessEvent

Schema = dict[str, Any]

_ENUMS = {
    "Access": Access,
    "ErrorKind": ErrorKind,
    "FinishReason": FinishReason,
    "Outcome": Outcome,
    "Phase": Phase,
    "Status": Status,
    "Thinking": Thinking,
    "ThreadState": ThreadState,
    "ToolStatus": ToolStatus,
}
_UNIONS = {"AnyEvent": AnyEvent, "HarnessEvent": HarnessEvent}


def reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def name_of(reference: Schema) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def pascal_case(text: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in re.split(r"[\W_]", text))


def define(definitions: dict[str, Schema], name: str, schema: Schema) -> Schema:
    """Add a definition, and return a reference to it. Raises `ValueError` if the name is taken."""
    schema = {"title": name} | schema
    if definitions.setdefault(name, schema) != schema:
        raise ValueError(f"two different types would both be called {name} in the schema")
    return reference(name)


def describe(
    whole: Iterable[type], partial: Iterable[type]
) -> tuple[dict[type, Schema], dict[str, Schema]]:
    """A reference for each of the records, and the definitions of all that they hold.

    The sender of a `whole` record writes every field, so its fields with a default are required
    too. That does not go for a record that is also part of a `partial` one.
    """
    whole, partial = list(whole), list(partial)
    only_whole = _records_in(whole) - _records_in(partial)
    types = [*whole, *partial, *sorted(only_whole, key=lambda record: record.__name__)]
    found, definitions = msgspec.json.schema_components(types)
    references = dict(zip(types, found, strict=True))
    for record in only_whole:
        _require_all(definitions[name_of(references[record])], record)
    summarised = {name: _summarised(schema) for name, schema in definitions.items()}
    return references, portable_definitions(summarised)


def portable_definitions(definitions: dict[str, Schema]) -> dict[str, Schema]:
    """msgspec's `$defs`, with only standard keywords, and a definition for each enum and union.

    Each is named by its `title`, by its name in this package, or else by its record and field.
    """
    found: dict[str, Schema] = {}
    for owner, record in definitions.items():
        properties = {
            field: _portable(schema, owner + pascal_case(field), found)
            for field, schema in record["properties"].items()
        }
        define(found, owner, record | {"properties": properties})
    return dict(sorted(found.items()))


def _portable(schema: Schema, place: str, definitions: dict[str, Schema]) -> Schema:
    default = {"default": schema["default"]} if "default" in schema else {}
    # Ajv knows no `format` without a plugin, and `discriminator` is OpenAPI's.
    shape = {k: v for k, v in schema.items() if k not in ("default", "discriminator", "format")}
    if not shape:
        return {}  # Any value. Some generators would take the type of the default for its type.
    if len(shape.get("enum", ())) == 1:
        return {"const": shape["enum"][0]} | default
    for key in ("items", "additionalProperties"):
        if isinstance(shape.get(key), dict):
            shape[key] = _portable(shape[key], place, definitions)
    if "anyOf" in shape:
        shape["anyOf"] = [_portable(each, place, definitions) for each in shape["anyOf"]]
    if "enum" in shape and all(isinstance(value, str) for value in shape["enum"]):
        shape = {"type": "string"} | shape
    if "enum" in shape or "discriminator" in schema or "title" in shape:
        shape = define(definitions, shape.get("title") or _known_name(shape) or place, shape)
    if "$ref" in shape and default:
        shape = {"allOf": [shape]}  # Some generators copy a type whose reference has a sibling.
    return shape | default


def _known_name(schema: Schema) -> str | None:
    values = set(schema.get("enum", ()))
    members = {name_of(each) for each in schema.get("anyOf", ()) if "$ref" in each}
    for name, enum in _ENUMS.items():
        if values == set(get_args(enum)):
            return name
    for name, union in _UNIONS.items():
        if members == {record.__name__ for record in get_args(union)}:
            return name
    return None


def _records_in(types: Iterable[type]) -> set[type]:
    """The records among these types, and at any depth inside them."""
    found: set[type] = set()
    waiting = list(inspect.multi_type_info(types))
    while waiting:
        if isinstance(info := waiting.pop(), inspect.StructType):
            if info.cls in found:
                continue
            found.add(info.cls)
        waiting += _parts(info)
    return found


def _parts(info: inspect.Type) -> Iterator[inspect.Type]:
    match info:
        case inspect.StructType(fields=fields):
            yield from (field.type for field in fields)
        case inspect.UnionType(types=types) | inspect.TupleType(item_types=types):
            yield from types
        case (
            inspect.CollectionType(item_type=inner)
            | inspect.DictType(value_type=inner)
            | inspect.Metadata(type=inner)
        ):
            yield inner


def _require_all(schema: Schema, record: Any) -> None:
    if record.__struct_config__.omit_defaults:
        return
    for field in msgspec.structs.fields(record):
        if not field.required and field.default is not msgspec.UNSET:
            schema["required"].append(field.encode_name)
            schema["properties"][field.encode_name].pop("default", None)


def _summarised(schema: Schema) -> Schema:
    """Keep a docstring's first sentence, with its fields spelt as on the wire."""
    summary = " ".join(schema.get("description", "").split()).partition(". ")[0].rstrip(".")
    summary = re.sub(r"(?<=[a-z])_([a-z])(?=\w*`)", lambda match: match[1].upper(), summary)
    return schema | {"description": f"{summary}."} if summary else schema
