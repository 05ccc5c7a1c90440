"""Validation against JSON Schema. No `$ref` is ever fetched."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from harness_protocol import Tool

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_MAX_PROBLEM_CHARS = 500  # jsonschema quotes the whole offending value.


def check_arguments(tool: Tool, arguments: dict[str, Any]) -> str | None:
    """What is wrong with a call's arguments, in words for the model, or None."""
    try:
        if tool.checks_arguments is not None:
            tool.checks_arguments(arguments)
        else:
            validate(arguments, tool.input_schema)
    except ValueError as error:
        return f"Invalid arguments for {tool.name}: {error}"
    return None


def check_schema(schema: Mapping[str, Any]) -> None:
    """Raise a `ValueError` that says why this is not a usable JSON Schema."""
    _validator(schema)


def validate(data: Any, schema: Mapping[str, Any]) -> None:
    """Raise a `ValueError` that names the field, unless the data matches the schema."""
    from jsonschema.exceptions import best_match

    try:
        error = best_match(_validator(schema).iter_errors(data))
    except RecursionError:
        raise ValueError("the data or its schema is nested too deeply") from None
    except re.error as bad:
        raise ValueError(f"Python cannot read the schema's pattern {bad.pattern!r}") from None
    if error is not None:
        problem = error.message
        if len(problem) > _MAX_PROBLEM_CHARS:
            problem = f"{problem[: _MAX_PROBLEM_CHARS // 2]}…{problem[-_MAX_PROBLEM_CHARS // 2 :]}"
        raise ValueError(f"{problem} - at `{error.json_path}`")


def _validator(schema: Mapping[str, Any]) -> "Validator":
    try:
        return _compile(msgspec.json.encode(schema))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None


@lru_cache(maxsize=256)
def _compile(encoded: bytes) -> "Validator":
    import jsonschema
    import referencing.jsonschema

    schema = msgspec.json.decode(encoded)
    cls = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        cls.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(
            f"the schema is invalid: {error.message} - at `{error.json_path}`"
        ) from None
    registry: Any = referencing.Registry()  # Unlike the default one, it retrieves nothing.
    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    _check_refs(root, registry.resolver_with_root(root))
    validator: Validator = cls(schema, registry=registry)
    return validator


def _check_refs(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    if isinstance(resource.contents, dict) and (ref := resource.contents.get("$ref")):
        try:
            resolver.lookup(ref)
        except Unresolvable:
            raise ValueError(f"the schema refers to {ref}; define it under $defs") from None
    for inner in resource.subresources():
        _check_refs(inner, resolver.in_subresource(inner))
