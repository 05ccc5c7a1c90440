"""Schemas, in the form that Codex passes on to its model unharmed."""

from collections.abc import Sequence
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from harness_codex._wire import Json
from harness_protocol import Attempt, ToolSpec, plan

# Codex drops every other constraint from a tool's schema.
_KEYWORDS = ("enum", "const")
# Where there is no type, older releases put `string`, and newer ones drop the description.
_NOT_ARRAY = ["string", "number", "boolean", "object", "null"]
_ITEMS = {"type": _NOT_ARRAY, "additionalProperties": True}
_ANYTHING = {"type": [*_NOT_ARRAY, "array"], "additionalProperties": True}
# Newer releases strip a bigger schema of its descriptions, its definitions and its deeper levels.
_MAX_SCHEMA_BYTES = 4000


def dynamic_tools(tools: Sequence[ToolSpec], *, modern: bool) -> list[Json]:
    """The host's tools, as `thread/start` takes them."""
    return [_dynamic_tool(tool, modern) for tool in tools]


def with_strict_output(attempt: Attempt) -> Attempt:
    """The attempt with an output schema that Codex can send, which it always does as strict.

    A schema that has no strict form goes into the prompt instead.
    """
    if attempt.output_schema is None:
        return attempt
    if (form := plan.output_format(attempt.output_schema, attempt.route)) and form["strict"]:
        return replace(attempt, output_schema=form["schema"])
    schema = msgspec.json.encode(attempt.output_schema).decode()
    request = f"Answer with JSON alone, matching this schema:\n{schema}"
    return replace(attempt, output_schema=None, prompt=f"{attempt.prompt}\n\n{request}".lstrip())


def _dynamic_tool(tool: ToolSpec, modern: bool) -> Json:
    whole = msgspec.json.encode(tool.input_schema)
    schema = msgspec.json.decode(simple := _simplified(whole, modern))
    # A model that calls tools from JavaScript is not shown the description of the schema's root.
    texts = [tool.description, schema.pop("description", "")]
    if modern and len(simple) > _MAX_SCHEMA_BYTES:
        texts.append(f"The whole JSON Schema of the arguments:\n{whole.decode()}")
    description = "\n\n".join(filter(None, texts))
    return {"name": tool.name, "description": description, "inputSchema": schema}


@lru_cache(maxsize=1024)
def _simplified(schema: bytes, modern: bool) -> bytes:
    simple = plan.simplify_schema(
        msgspec.json.decode(schema),
        _KEYWORDS,
        inline=not modern,  # Older releases turn a reference into a string.
        anything={**_ANYTHING, "items": {} if modern else _ITEMS},
    )
    return msgspec.json.encode(simple)
