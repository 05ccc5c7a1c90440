"""Deciding, from a route, which schema dialect and which repairs its provider needs."""

import re
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from harness_protocol._contract.plugin import Tool
from harness_protocol._data.attempt import RepairPolicy, Route, RuntimePlan
from harness_protocol._data.content import ToolSpec

if TYPE_CHECKING:
    from harness_protocol.plan._schemas import SchemaDialect

_ALTERNATING = RepairPolicy(call_ids="alphanumeric", user_first=True, merge_adjacent=True)
_BY_API = {
    "openai-completions": _ALTERNATING,
    "anthropic-messages": _ALTERNATING,
    "google-generative-ai": _ALTERNATING,
}
_MAX_NAME_CHARS = 64
_MISTRAL = "(?i)(?:mi|code|dev|magi|mini)stral|[mp]ixtral"


def build_plan(
    route: Route, *, harness: str, context_tokens: int, tools: Sequence[Tool]
) -> tuple[RuntimePlan, tuple[ToolSpec, ...]]:
    """The plan for one attempt, and its tools as the model will see them.

    A tool whose schema is invalid is left out. `diagnostics` says so, and says what the
    other schemas lost. Arguments are still validated against the original schemas. The tools
    keep their order, but one whose name the provider refuses gets another.
    """
    dialect = schema_dialect(route)
    specs: list[ToolSpec] = []
    diagnostics: list[str] = []
    for tool in tools:
        from harness_protocol.plan._schemas import tool_schema  # Many turns have no tools.

        try:
            schema, strict, notes = tool_schema(tool.input_schema, dialect, route)
        except ValueError as error:
            diagnostics.append(f"tool {tool.name} is not offered: {error}")
            continue
        diagnostics += (f"tool {tool.name}: {note}" for note in notes)
        name = _gemini_name(tool.name, tools) if dialect == "gemini" else tool.name
        specs.append(ToolSpec(name, tool.description, schema, strict))
    plan = RuntimePlan(
        provider=route.provider,
        model=route.model,
        harness=harness,
        context_tokens=context_tokens,
        schema_dialect=dialect,
        repair=repair_policy(route),
        diagnostics=tuple(diagnostics),
    )
    return plan, tuple(specs)


def _gemini_name(name: str, tools: Sequence[Tool]) -> str:
    """Gemini refuses a name that begins with a digit or a hyphen."""
    if not re.match("[0-9-]", name):
        return name
    if len(name) < _MAX_NAME_CHARS and all(tool.name != f"_{name}" for tool in tools):
        return f"_{name}"
    return f"_{name[: _MAX_NAME_CHARS - 10]}_{zlib.crc32(name.encode()):08x}"


def schema_dialect(route: Route) -> "SchemaDialect":
    """The kind of JSON Schema that the route's provider accepts.

    Gemini is recognised by its model names too, since gateways serve it under any provider.
    """
    if route.provider.startswith(("google", "gemini")) or "gemini" in route.model.lower():
        return "gemini"
    if route.api is None:
        return "openai" if route.base_url or route.provider == "openai" else "plain"
    return "openai" if route.api.startswith("openai") else "plain"


def repair_policy(route: Route) -> RepairPolicy:
    """What the route's API demands of a history. A base URL with no API means Chat Completions."""
    api = route.api or ("openai-completions" if route.base_url else "")
    if api == "openai-completions" and re.search(_MISTRAL, route.ref):
        return replace(_ALTERNATING, call_ids="nine-alphanumerics")
    return _BY_API.get(api, RepairPolicy())
