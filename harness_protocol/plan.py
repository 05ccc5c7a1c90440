"""The rules behind a runtime plan: tool schemas and history, as each provider wants them.

The host applies them to every attempt. They are public for harnesses that call a model themselves.
"""

from collections.abc import Sequence

from harness_protocol._attempt import Route, RuntimePlan
from harness_protocol._content import ToolSpec
from harness_protocol._plugin import Tool
from harness_protocol._repair import repair_history, repair_policy
from harness_protocol._schemas import fill_items, is_strict, normalize_schema, schema_dialect

__all__ = [
    "build_plan",
    "is_strict",
    "normalize_schema",
    "repair_history",
    "repair_policy",
    "schema_dialect",
]


def build_plan(
    route: Route, *, harness: str, context_tokens: int, tools: Sequence[Tool]
) -> tuple[RuntimePlan, tuple[ToolSpec, ...]]:
    """The plan for one attempt, and its tools as the model will see them.

    A tool whose schema no provider takes is left out. `diagnostics` says so, and says what the
    other schemas lost. Arguments are still validated against the original schemas.
    """
    dialect = schema_dialect(route)
    specs: list[ToolSpec] = []
    diagnostics: list[str] = []
    for tool in tools:
        try:
            schema, notes = normalize_schema(tool.input_schema, dialect)
        except ValueError as error:
            diagnostics.append(f"tool {tool.name} is not offered: {error}")
            continue
        diagnostics += (f"tool {tool.name}: {note}" for note in notes)
        if dialect != "plain":
            fill_items(schema)
        strict = dialect == "openai" and is_strict(schema)
        specs.append(ToolSpec(tool.name, tool.description, schema, strict))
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
