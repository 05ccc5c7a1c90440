"""Taking out of an answer the nulls that stand for members which the model left out.

OpenAI's strict mode requires every member, so null is its only way to leave out an optional one.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from harness_host.tools._validation import validator_of


def without_optional_nulls(data: Any, schema: Mapping[str, Any]) -> Iterator[Any]:
    """The data without the optional nulls that the schema refuses, and then without any.

    The second is for a schema that allows a null, but has a rule on which members may be present.
    """
    for keeps_valid in (True, False):
        yield _Remover(schema, keeps_valid).remove(data)


class _Remover:
    """Walks data along with its schema, which alone says whether a member is optional."""

    def __init__(self, schema: Mapping[str, Any], keeps_valid: bool) -> None:
        self._validator: Any = validator_of(schema)
        self._keeps_valid = keeps_valid

    def remove(self, data: Any) -> Any:
        return self._remove(data, self._validator.schema)

    def _remove(self, data: Any, schema: Any) -> Any:
        if not isinstance(data, dict | list) or isinstance(schema, bool):
            return data
        if isinstance(data, list):
            first, rest = schema.get("prefixItems", ()), schema.get("items", True)
            data = [
                self._remove(x, first[n] if n < len(first) else rest) for n, x in enumerate(data)
            ]
        else:
            members = schema.get("properties", {})
            data = {
                name: self._remove(value, members.get(name, True))
                for name, value in data.items()
                if value is not None or not self._is_left_out(name, schema)
            }
        if "$ref" in schema:
            data = self._remove(data, schema["$ref"].target)
        for part in schema.get("allOf", ()):
            data = self._remove(data, part)
        for union in (schema.get("anyOf", ()), schema.get("oneOf", ())):
            tries = ((self._remove(data, variant), variant) for variant in union)
            data = next((shorter for shorter, v in tries if self._matches(shorter, v)), data)
        return data

    def _is_left_out(self, name: str, schema: dict[str, Any]) -> bool:
        if name not in schema.get("properties", ()) or name in schema.get("required", ()):
            return False
        return not (self._keeps_valid and self._matches(None, schema["properties"][name]))

    def _matches(self, data: Any, schema: Any) -> bool:
        return bool(self._validator.evolve(schema=schema).is_valid(data))
