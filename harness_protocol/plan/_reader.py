"""Reading a JSON Schema of any draft into the one form that all later steps work on."""

import re
from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import msgspec

from harness_protocol._kit.plain import MAX_NESTING, is_too_deep
from harness_protocol.plan._drafts import UNDECLARED, upgrade
from harness_protocol.plan._keywords import (
    ASSERTIONS,
    DEFINITIONS,
    Schema,
    as_text,
    children,
    map_children,
)
from harness_protocol.plan._references import DynamicScope, Place, References

# The keywords whose schemas apply to the value itself, and not to a part of it.
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
# A definition is copied for each dynamic scope that reaches it, and those can be very many.
_MAX_SCHEMAS = 500_000


def read_schema(schema: Any) -> Schema:
    """A schema of any draft as one of 2020-12 that accepts exactly the same values.

    The result is a new object. Its only references are of the form `#/$defs/NAME`. Raises a
    `ValueError` that says why, if the schema is invalid or refers to another document.
    """
    return msgspec.json.decode(_read(encode_schema(schema)), type=Schema)


def encode_schema(schema: Any) -> bytes:
    """The schema as JSON, which can be the key of a cache. Raises `ValueError`."""
    if is_too_deep(schema):
        raise ValueError(f"its schema nests more than {MAX_NESTING} levels deep")
    try:
        return msgspec.json.encode(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its schema is not JSON ({error})") from None


@lru_cache(maxsize=1024)
def _read(encoded: bytes) -> bytes:
    try:
        return encode_schema(_Reader(msgspec.json.decode(encoded)).read())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its schema is invalid: {error}") from None


class _Reader:
    """Copies one document. It does not recurse, as a schema may be too deep for Python's stack."""

    def __init__(self, document: Any) -> None:
        self._document = document
        self._references = References(document)
        self._definitions: Schema = {}
        self._names: dict[tuple[int, DynamicScope], str] = {}
        self._due: list[tuple[Schema, Schema, Place, DynamicScope]] = []

    def read(self) -> Schema:
        if isinstance(self._document, bool):
            return {} if self._document else {"not": {}}
        root: Schema = self._copy("a schema", self._document, Place("", UNDECLARED), ())
        for count, (copy, original, place, scope) in enumerate(self._due):  # It grows meanwhile.
            if count > _MAX_SCHEMAS:
                raise ValueError(f"it has more than {_MAX_SCHEMAS:,} parts")
            try:
                copy |= self._convert(original, place, scope)
            except ValueError as error:
                raise ValueError(f"{error} - at `{_pointer(original, self._document)}`") from None
        self._shorten_chains()
        return {**root, "$defs": self._definitions} if self._definitions else root

    def _copy(self, what: str, schema: Any, around: Place, scope: DynamicScope) -> Any:
        """The copy of a schema, which stays empty until its turn comes."""
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"{what} must be an object or a boolean, not {as_text(schema)[:80]}")
        # A schema that `upgrade` made is not in the index, nor in the document's draft.
        place = self._references.place(schema, Place(around.base, UNDECLARED))
        copy: Schema = {}
        self._due.append((copy, schema, place, self._references.enter(scope, place.base)))
        return copy

    def _convert(self, original: Schema, place: Place, scope: DynamicScope) -> Schema:
        schema = map_children(
            upgrade(original, place.draft),
            lambda keyword, child: self._copy(f"a schema in {keyword}", child, place, scope),
        )
        if "$ref" in schema:
            schema["$ref"] = self._define(schema["$ref"], place, scope, is_dynamic=False)
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if keyword in schema:
                reference = self._define(schema.pop(keyword), place, scope, is_dynamic=True)
                if schema.setdefault("$ref", reference) != reference:
                    schema["allOf"] = [*schema.get("allOf", ()), {"$ref": reference}]
        return schema

    def _define(
        self, reference: str, place: Place, scope: DynamicScope, *, is_dynamic: bool
    ) -> str:
        """Put the target of a reference among the definitions, and return the way to it."""
        target = self._references.resolve(reference, place.base, scope if is_dynamic else ())
        if (key := (id(target), scope)) not in self._names:
            name = re.sub(r"[^A-Za-z0-9_-]", "_", re.split("[/#]", reference)[-1])[:64] or "root"
            while name in self._definitions:
                name += f"_{len(self._definitions)}"
            self._names[key] = name
            self._definitions[name] = self._copy(reference, target, place, scope)
        return DEFINITIONS + self._names[key]

    def _shorten_chains(self) -> None:
        """Skip the definitions that only name another, and refuse a circle of references."""
        uses = {name: set(_used_in_place(schema)) for name, schema in self._definitions.items()}
        try:
            order = list(TopologicalSorter(uses).static_order())
        except CycleError as error:
            raise ValueError(f"{error.args[1][0]} refers to itself without end") from None
        for schema in map(self._definitions.get, order):
            if isinstance(schema, dict) and "$ref" in schema:
                target = self._definitions[schema["$ref"].removeprefix(DEFINITIONS)]
                if isinstance(target, dict) and target.keys() & ASSERTIONS == {"$ref"}:
                    schema["$ref"] = target["$ref"]


def _pointer(part: Schema, document: Any) -> str:
    """Where a part lies in its document."""
    due = [("#", document)]
    for pointer, value in due:
        if value is part:
            return pointer
        if isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            due += ((f"{pointer}/{key}", member) for key, member in members)
    return "#"


def _used_in_place(schema: Any) -> Iterator[str]:
    due = [schema]
    while due:
        if isinstance(part := due.pop(), dict):
            if "$ref" in part:
                yield part["$ref"].removeprefix(DEFINITIONS)
            due += children({key: part[key] for key in _IN_PLACE if key in part})
