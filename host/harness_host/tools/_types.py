"""Python types to JSON Schema and back: msgspec, extended to paths and pydantic models."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import msgspec

_ENUM_TYPES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}


def schema_of(annotation: Any) -> dict[str, Any]:
    """The schema of a type, with its root spelt out. Raises `TypeError` if it has none."""
    definitions: dict[str, Any] = {}

    def custom(cls: Any) -> dict[str, Any]:
        if issubclass(cls, PurePath):
            return {"type": "string"}
        if not hasattr(cls, "model_json_schema"):
            raise TypeError(f"{cls.__name__} has no JSON form")
        schema: dict[str, Any] = cls.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    root = msgspec.json.schema(annotation, schema_hook=custom)
    definitions.update(root.pop("$defs", {}))
    if ref := root.pop("$ref", None):
        name = ref.rpartition("/")[2]
        root.update(definitions[name])
        if f'"{ref}"'.encode() not in msgspec.json.encode(definitions):
            del definitions[name]
    schema = {**root, "$defs": definitions} if definitions else root
    for part in subschemas(schema):
        # Gemini and the strict modes refuse an enum that does not name its type.
        kinds = {type(value) for value in part.get("enum", ())}
        if len(kinds) == 1 and kinds <= _ENUM_TYPES.keys():
            part.setdefault("type", _ENUM_TYPES[kinds.pop()])
    return schema


def subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A schema made by `schema_of`, and every schema inside it."""
    yield schema
    for inner in (
        *schema.get("properties", {}).values(),
        *schema.get("$defs", {}).values(),
        *schema.get("anyOf", ()),
        schema.get("items"),
        schema.get("additionalProperties"),
    ):
        if isinstance(inner, dict):
            yield from subschemas(inner)


def from_json(data: Any, annotation: Any) -> Any:
    """JSON data as the type. Raises a `ValueError` that names the field."""
    try:
        return msgspec.convert(data, annotation, str_keys=True, dec_hook=_build)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def to_json(value: Any) -> str:
    """Raises `TypeError` if the value has no JSON form."""
    return msgspec.json.encode(value, enc_hook=_flatten).decode()


def _build(cls: Any, data: Any) -> Any:
    if issubclass(cls, PurePath):
        return cls(data)
    # As JSON, so that a strict model takes a date from a string.
    return cls.model_validate_json(msgspec.json.encode(data))


def _flatten(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"{type(value).__name__} has no JSON form")
