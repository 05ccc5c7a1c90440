"""Turns a request's JSON and query string into records, or into errors that name the field."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec

from harness_protocol.errors import InputError, ProtocolError
from harness_protocol.stdio._fields import unknown_fields
from harness_protocol.transport import decode

T = TypeVar("T")

MAX_DEPTH = 100
# Millions of tiny values would fit in a body, and take seconds and hundreds of MB to parse.
MAX_TOKENS = 500_000
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)
_LONGEST_INTEGER = 30
_QUOTED_CHARACTERS = 200


def decode_body(
    body: bytes,
    type: type[T],
    *,
    allow_unknown: bool = False,
    check_names: Callable[[Iterable[str]], None] | None = None,
) -> T:
    """Decode a JSON object. `check_names` sees the names of its members first."""
    members = _parse(body)
    if check_names is not None:
        check_names(members)
    if not allow_unknown and (field := next(unknown_fields(body, type), None)):
        raise InputError(f"the body has the unknown field {field}")
    try:
        return decode(body, type, what="the body")
    except ProtocolError as error:
        raise InputError(_shortened(error.message, 5 * _QUOTED_CHARACTERS)) from None


def parse_query(query: bytes) -> dict[str, str]:
    """The parameters of a query string. Starlette would mend bad UTF-8, and so change a key."""
    found: dict[str, str] = {}
    for raw_name, value in parse_qsl(query.decode("latin-1"), True, encoding="latin-1"):
        name = raw_name.encode("latin-1").decode(errors="replace")
        what = f"the query parameter `{_shortened(name)}`"
        if name in found:
            raise InputError(f"{what} is given twice")
        found[name] = as_text(value.encode("latin-1"), what)
    return found


def decode_query(parameters: Mapping[str, str], type: type[T]) -> T:
    known = type.__struct_encode_fields__  # type: ignore[attr-defined]
    for name in parameters:
        if name not in known:
            takes = f"`{'`, `'.join(known)}`" if known else "none"
            raise InputError(
                f"the query parameter `{_shortened(name)}` is unknown; this route takes {takes}"
            )
    try:
        return msgspec.convert(parameters, type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the query is malformed: {_shortened(str(error))}") from None


def as_text(data: bytes, what: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise InputError(f"{what} is not valid UTF-8") from None


def _parse(body: bytes) -> dict[str, Any]:
    """Parse leniently and then check, since a strict parser names a byte and not a field."""
    if len(body) > MAX_TOKENS and any(islice(_TOKEN.finditer(body), MAX_TOKENS, None)):
        raise InputError(f"the body has more than {MAX_TOKENS:,} strings, commas and brackets")
    try:
        tree = json.loads(body.decode(errors="surrogateescape"), parse_int=_integer)
    except ValueError as error:
        raise InputError(f"the body is not JSON: {error}") from None
    except RecursionError:
        raise InputError(f"the body is nested more than {MAX_DEPTH} levels deep") from None
    if not isinstance(tree, dict):
        raise InputError("the body must be a JSON object")
    _check(tree, [])
    return tree


def _integer(digits: str) -> float:
    return int(digits) if len(digits) <= _LONGEST_INTEGER else math.inf


def _check(value: object, path: list[str | int]) -> None:
    if isinstance(value, str):
        if not _is_unicode(value):
            raise _fault(path, "is not valid Unicode: it has bad UTF-8 or a lone surrogate")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise _fault(path, "is a number that is out of range")
    elif isinstance(value, dict | list):
        if len(path) >= MAX_DEPTH:
            raise _fault(path[:1], f"is nested more than {MAX_DEPTH} levels deep")
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            path.append(name)
            _check(name, path)
            _check(member, path)
            path.pop()


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _fault(path: list[str | int], complaint: str) -> InputError:
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    return InputError(f"`{_shortened(field).encode(errors='replace').decode()}` {complaint}")


def _shortened(text: str, characters: int = _QUOTED_CHARACTERS) -> str:
    """Keep both ends, since msgspec quotes a bad value first and names its field last."""
    half = characters // 2
    return text if len(text) <= characters else f"{text[:half]}...{text[-half:]}"
