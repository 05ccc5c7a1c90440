"""Makes JSON Schemas from Python types, and converts values to and from JSON.

msgspec does the work where it can, and pydantic handles the types that msgspec cannot.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any, ClassVar, get_args, get_type_hints

import msgspec

_ENUM_TYPES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
_WHOLE_AS_INT = msgspec.json.Decoder(
    float_hook=lambda text: int(number) if (number := float(text)).is_integer() else number
)


class PydanticValue:
    """A wrapper that makes msgspec leave a type to pydantic.

    `convertible` makes a subclass for each such `annotation`. msgspec does not know that class, so
    it calls our hooks, which use pydantic. An instance holds the converted `value`.
    """

    annotation: ClassVar[Any]

    def __init__(self, value: Any) -> None:
        self.value = value


def convertible(annotation: Any) -> Any:
    """Prepare an annotation for `schema_of` and `from_json`, boxing it if it needs pydantic.

    Raises `TypeError` rather than lose one of its constraints.
    """
    parts = list(_parts(annotation, set()))
    if not any(map(_is_pydantic_rule, parts)):
        try:
            msgspec.json.Decoder(annotation)
            return annotation
        except TypeError:  # Such as a union of two classes.
            if not get_args(annotation):
                raise
    if any(isinstance(part, msgspec.Meta) for part in parts):
        raise TypeError(f"{annotation} needs pydantic's Field in place of msgspec.Meta")
    return type("Value", (PydanticValue,), {"annotation": annotation})


def schema_of(annotation: Any) -> dict[str, Any]:
    """The schema of a type, with its root spelt out. Raises `TypeError` if it has none."""
    definitions: dict[str, Any] = {}
    numbers = itertools.count(1)

    def custom(cls: Any) -> dict[str, Any]:
        if issubclass(cls, PurePath):
            return {"type": "string"}
        number = next(numbers)  # Classes of two modules may share a name.
        try:
            schema: dict[str, Any] = _adapter(cls).json_schema(
                ref_template=f"#/$defs/{{model}}_{number}"
            )
        except (TypeError, RuntimeError) as error:
            name = cls.annotation if issubclass(cls, PydanticValue) else cls.__name__
            raise TypeError(f"{name} has no JSON form ({str(error).partition('. ')[0]})") from None
        definitions.update({f"{k}_{number}": v for k, v in schema.pop("$defs", {}).items()})
        return schema or {"title": "Any"}  # msgspec takes an empty schema for none.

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
        *schema.get("oneOf", ()),
        *schema.get("prefixItems", ()),
        schema.get("items"),
        schema.get("additionalProperties"),
    ):
        if isinstance(inner, dict):
            yield from subschemas(inner)


def from_json(data: Any, annotation: Any) -> Any:
    """JSON data as the type. Raises a `ValueError` that names the field."""
    try:
        try:
            value = msgspec.convert(data, annotation, str_keys=True, dec_hook=_build)
        except msgspec.ValidationError:  # To JSON Schema, and to Gemini, 3.0 is an integer.
            data = _WHOLE_AS_INT.decode(msgspec.json.encode(data))
            value = msgspec.convert(data, annotation, str_keys=True, dec_hook=_build)
    except ValueError:
        raise
    except Exception as error:  # The type's own checks may raise anything.
        raise ValueError(f"{type(error).__name__}: {error}") from error
    return value.value if isinstance(value, PydanticValue) else value


def to_json(value: Any) -> str:
    """Encode a value as JSON text. Raises `TypeError` if it has no JSON form."""
    return _ENCODER.encode(value).decode()


def _parts(annotation: Any, seen: set[type]) -> Iterator[Any]:
    yield annotation
    inner: Collection[Any] = get_args(annotation)
    if isinstance(annotation, type) and _has_fields(annotation) and annotation not in seen:
        seen.add(annotation)
        inner = get_type_hints(annotation, include_extras=True).values()
    for part in inner:
        yield from _parts(part, seen)


def _has_fields(cls: type) -> bool:
    return is_dataclass(cls) or issubclass(cls, (dict, tuple, msgspec.Struct))


def _is_pydantic_rule(part: Any) -> bool:
    """Whether part of an annotation is a pydantic constraint, which msgspec would silently ignore.

    It is recognised without importing pydantic, which would be slow.
    """
    if isinstance(part, type):
        return is_dataclass(part) and hasattr(part, "__pydantic_validator__")
    return type(part).__module__.partition(".")[0] in ("pydantic", "annotated_types")


@lru_cache(maxsize=1024)
def _adapter(cls: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(cls.annotation if issubclass(cls, PydanticValue) else cls)


def _build(cls: Any, data: Any) -> Any:
    if issubclass(cls, PurePath):
        return cls(data)
    import pydantic

    try:
        # As JSON, so that a strict model takes a date from a string.
        value = _adapter(cls).validate_json(msgspec.json.encode(data))
    except pydantic.ValidationError as error:
        problems = ((".".join(map(str, e["loc"])), e["msg"]) for e in error.errors()[:10])
        raise ValueError("; ".join(": ".join(filter(None, p)) for p in problems)) from None
    return cls(value) if issubclass(cls, PydanticValue) else value


def _flatten(value: Any) -> Any:
    if isinstance(value, list | tuple | bool | None):  # msgspec asks about these only as keys.
        raise TypeError(f"{value!r} cannot be a key in JSON")
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    for kind, plain in _PLAIN_FORMS:
        if isinstance(value, kind):
            return plain(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


# msgspec takes only the built-in classes themselves, and so not NumPy's numbers or a deque.
_PLAIN_FORMS: tuple[tuple[Any, Any], ...] = (
    (str, str.__str__),
    (PurePath, str),
    (Integral, int),
    (Real, float),
    (Mapping, dict),
    (Collection, list),
)
_ENCODER = msgspec.json.Encoder(enc_hook=_flatten)
