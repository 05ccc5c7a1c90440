"""Validation against JSON Schema. No `$ref` is ever fetched."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from harness_protocol import Tool, delay_forks, plain_text, plan, run_in_thread

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_MAX_PROBLEM_CHARS = 500  # jsonschema quotes the whole offending value.
_SMALL_BYTES = 4096


async def check_arguments(tool: Tool, arguments: dict[str, Any]) -> str | None:
    """What is wrong with a call's arguments, in words for the model, or None."""
    try:
        if tool.checks_arguments is not None:
            tool.checks_arguments(arguments)
        elif _is_quick(arguments, tool.input_schema):
            validate(arguments, tool.input_schema)
        else:
            await run_in_thread(validate, arguments, tool.input_schema, abandon_on_cancel=True)
    except Exception as error:  # The tool's own check may raise anything on an odd value.
        return f"Invalid arguments for {tool.name}: {plain_text(error)}"
    return None


def _is_quick(data: object, schema: Mapping[str, Any]) -> bool:
    """Whether jsonschema, which is slow, can check the data without holding the event loop.

    A pattern can take long on a short text too.
    """
    try:
        is_small = len(msgspec.json.encode(data)) <= _SMALL_BYTES
        return is_small and b'"pattern' not in msgspec.json.encode(schema)
    except (TypeError, ValueError):
        return False


def check_tool_schema(tool: Tool) -> None:
    """Raise a `ValueError` that says why the tool cannot be offered, or its calls checked."""
    _check_tool_schema(_encoded(tool.input_schema), tool.checks_arguments is None)


def check_schema(schema: Mapping[str, Any]) -> None:
    """Raise a `ValueError` that says why this is not a usable JSON Schema."""
    _prepared(_encoded(schema))


def validate(data: Any, schema: Mapping[str, Any]) -> None:
    """Raise a `ValueError` that names the field, unless the data matches the schema."""
    with delay_forks():  # This may run in a thread, and the first call imports much.
        from jsonschema.exceptions import best_match

        validator = validator_of(schema)
    try:
        error = best_match(validator.iter_errors(data))
    except RecursionError:
        raise ValueError("the data or its schema is nested too deeply") from None
    except TimeoutError as slow:
        raise ValueError(str(slow)) from None
    if error is not None:
        problem = error.message
        if len(problem) > _MAX_PROBLEM_CHARS:
            problem = f"{problem[: _MAX_PROBLEM_CHARS // 2]}…{problem[-_MAX_PROBLEM_CHARS // 2 :]}"
        raise ValueError(f"{problem} - at `{error.json_path}`")


def validator_of(schema: Mapping[str, Any]) -> "Validator":
    """A validator whose `schema` is the given one as `read_schema` puts it."""
    return _validator(_encoded(schema))


def _encoded(schema: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(schema)
    except (TypeError, ValueError, RecursionError):
        plan.read_schema(schema)  # It says what is wrong.
        raise


@lru_cache(maxsize=1024)
def _check_tool_schema(encoded: bytes, is_validated: bool) -> None:
    plan.normalize_schema(msgspec.json.decode(encoded), "plain")
    if is_validated:
        _prepared(encoded)


def _prepared(encoded: bytes) -> dict[str, Any]:
    """The schema in the one draft that we validate with. Its patterns are known to compile."""
    from harness_host.tools._patterns import read_pattern

    schema = plan.read_schema(original := msgspec.json.decode(encoded))
    names_draft = isinstance(original, dict) and "$schema" in original
    for part in plan.subschemas(schema):
        if "pattern" in part:
            part["pattern"] = read_pattern(part["pattern"], names_draft)
        if members := part.get("patternProperties"):
            part["patternProperties"] = {read_pattern(p, names_draft): members[p] for p in members}
    return schema


@lru_cache(maxsize=256)
def _validator(encoded: bytes) -> "Validator":
    from harness_host.tools._keywords import make_validator

    validator: Validator = make_validator(_prepared(encoded))
    return validator
