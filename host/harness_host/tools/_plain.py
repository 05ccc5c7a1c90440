"""Making a harness's events and a tool's results storable.

Making a record checks nothing, so code in this process can put any value in one. Such a value would
fail only when it is stored or sent, after the tool has run, or when a later turn reads it back.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, get_args, get_origin

import msgspec
from msgspec.structs import fields, replace

from harness_protocol import Record, plain_json, plain_text
from harness_protocol.errors import ProtocolError

R = TypeVar("R", bound=Record)


def plain_record(record: R) -> R:
    """The record with valid Unicode in its texts, and copies as JSON data in its free-form fields.

    Raises `ProtocolError` if another field has a value of the wrong type.
    """
    changes = {}
    for name, default, convert in _converters(type(record)):
        if (value := getattr(record, name)) is not default:
            try:
                if (plain := convert(value)) is not value:
                    changes[name] = plain
            except (TypeError, ValueError) as error:
                raise ProtocolError(f"{type(record).__name__}.{name} is invalid: {error}") from None
    return replace(record, **changes) if changes else record


@cache
def _converters(kind: type[Record]) -> list[tuple[str, object, Callable[[Any], Any]]]:
    """The name of each field, its default, which needs no converting, and its converter."""
    return [(field.name, field.default, _converter(field.type)) for field in fields(kind)]


def _converter(kind: Any) -> Callable[[Any], Any]:
    if kind is str:
        return plain_text
    if kind is bool:
        return bool
    if kind is bytes:
        return partial(msgspec.convert, type=bytes)
    if kind is Any:
        return plain_json
    if get_origin(kind) is dict:
        return _plain_object
    if get_origin(kind) is tuple:
        convert = _converter(get_args(kind)[0])
        return lambda items: tuple(map(convert, items or ()))
    if type(None) in get_args(kind):
        convert = _converter(get_args(kind)[0])
        return lambda value: None if value is None else convert(value)
    if msgspec.UnsetType in get_args(kind):
        convert = _converter(get_args(kind)[0])
        return lambda value: msgspec.UNSET if value in (None, msgspec.UNSET) else convert(value)
    if isinstance(kind, type) and issubclass(kind, Record):
        return lambda value: plain_record(msgspec.convert(value, kind))
    return lambda value: msgspec.convert(plain_json(value), kind)


def _plain_object(value: object) -> Any:
    plain = plain_json({} if value is None else value)
    return plain if isinstance(plain, dict) else plain_json({"input": plain})
