"""Structured output: the schema that the model is given, and the check of its answer."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
import msgspec

from harness_host.tools._nulls import without_optional_nulls
from harness_host.tools._types import convertible, from_json, schema_of, subschemas
from harness_host.tools._validation import check_schema, validate
from harness_protocol import MAX_NESTING, is_too_deep, run_in_thread
from harness_protocol.errors import InputError, InvalidOutputError
from harness_protocol.plan import read_schema

MAX_SCHEMA_BYTES = 1 << 20

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL | re.IGNORECASE)


class OutputSchema:
    """A type or a JSON Schema that a final answer must match. Raises `InputError` if neither."""

    def __init__(self, output: type | Mapping[str, Any]) -> None:
        self._type = None
        try:
            if isinstance(output, Mapping):
                self.schema = dict(output)
                _check_limits(self.schema)
                check_schema(self.schema)
            else:
                self._type = convertible(output)
                self.schema = _closed(schema_of(self._type))
                read_schema(self.schema)  # A model's own hooks can make it invalid.
        except (TypeError, NameError, ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"output must be a type or a JSON Schema: {error}") from None

    async def read(self, text: str) -> Any:
        """Like `parse`, but a JSON Schema, which can take seconds, is checked in a thread."""
        if self._type is not None:
            return self.parse(text)
        with anyio.CancelScope(shield=True):  # The turn has its answer, and must end with it.
            return await run_in_thread(self.parse, text)

    def parse(self, text: str) -> Any:
        """The answer as the type, or as plain data. Raises `InvalidOutputError`.

        An answer that does not match is tried again without the nulls of its optional members.
        """
        fenced = _FENCED.fullmatch(text.strip())
        try:
            data = msgspec.json.decode(fenced[1] if fenced else text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidOutputError(f"the answer is not JSON: {error}") from None
        if is_too_deep(data):
            raise InvalidOutputError(f"the answer nests more than {MAX_NESTING} levels deep")
        try:
            return self._checked(data)
        except ValueError as error:
            problem = error
        with suppress(ValueError, RecursionError, TimeoutError):
            schema = self.schema if self._type is None else schema_of(self._type)
            for shorter in without_optional_nulls(data, schema):
                try:
                    return self._checked(shorter)
                except ValueError as error:
                    problem = error  # The earlier one may have been about a harmless null.
        raise InvalidOutputError(f"the answer does not match the schema: {problem}")

    def _checked(self, data: Any) -> Any:
        if self._type is not None:
            return from_json(data, self._type)
        validate(data, self.schema)
        return data


def _check_limits(schema: dict[str, Any]) -> None:
    if is_too_deep(schema):
        raise ValueError(f"the schema nests more than {MAX_NESTING} levels deep")
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise InputError(f"the output schema is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB")


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Require every field and no other, as the providers' strict modes demand."""
    for part in subschemas(schema):
        part.pop("default", None)
        if "properties" in part:
            part["required"] = list(part["properties"])
            part.setdefault("additionalProperties", False)
    return schema
