"""Structured output: the schema that the model is given, and the check of its answer."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from harness_host.tools._types import convertible, from_json, schema_of, subschemas
from harness_host.tools._validation import check_schema, validate
from harness_protocol.errors import InputError, InvalidOutputError

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL | re.IGNORECASE)


class OutputSchema:
    """A type or a JSON Schema that a final answer must match. Raises `InputError` if neither."""

    def __init__(self, output: type | Mapping[str, Any]) -> None:
        self._type = None
        try:
            if isinstance(output, Mapping):
                self.schema = dict(output)
                check_schema(self.schema)
            else:
                self._type = convertible(output)
                self.schema = _closed(schema_of(self._type))
        except (TypeError, NameError, ValueError, AttributeError) as error:
            raise InputError(f"output must be a type or a JSON Schema: {error}") from None

    def parse(self, text: str) -> Any:
        """The answer as the type, or as plain data. Raises `InvalidOutputError`."""
        fenced = _FENCED.fullmatch(text.strip())
        try:
            data = msgspec.json.decode(fenced[1] if fenced else text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidOutputError(f"the answer is not JSON: {error}") from None
        try:
            if self._type is not None:
                return from_json(data, self._type)
            validate(data, self.schema)
        except ValueError as error:
            raise InvalidOutputError(f"the answer does not match the schema: {error}") from None
        return data


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Require every field and no other, as the providers' strict modes demand."""
    for part in subschemas(schema):
        part.pop("default", None)
        if "properties" in part:
            part["required"] = list(part["properties"])
            part.setdefault("additionalProperties", False)
    return schema
