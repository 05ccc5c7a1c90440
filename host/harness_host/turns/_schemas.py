"""The work on an attempt's schemas, kept off the event loop where it may take long.

The results are cached, but the first reading of a big schema takes up to seconds.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from harness_host.tools._validation import check_tool_schema
from harness_protocol import (
    Route,
    RuntimePlan,
    Tool,
    ToolSpec,
    Waits,
    delay_forks,
    plain_text,
    plan,
    run_in_thread,
)

if TYPE_CHECKING:
    from harness_host.tools._output import OutputSchema

R = TypeVar("R")


async def usable_names(tools: Sequence[Tool]) -> tuple[str, ...]:
    """The names of the tools whose schemas are valid. The turn gets a notice for each other one."""
    problems = await _run(lambda: list(map(_problem, tools)), _may_be_big(tools))
    for problem in filter(None, problems):
        Waits.current().warn(problem)
    return tuple(tool.name for tool, problem in zip(tools, problems, strict=True) if not problem)


async def with_plain_roots(tools: Sequence[Tool]) -> list[Tool]:
    """Copies whose schemas list their arguments, and keep none behind a reference or a union."""

    def plain(tool: Tool) -> Tool:
        schema, _ = plan.normalize_schema(tool.input_schema, "plain")
        return dataclasses.replace(tool, input_schema=schema)

    return await _run(lambda: list(map(plain, tools)), _may_be_big(tools))


async def plan_attempt(
    route: Route,
    harness: str,
    context_tokens: int,
    tools: Sequence[Tool],
    output: "OutputSchema | None",
) -> tuple[RuntimePlan, tuple[ToolSpec, ...]]:
    """`build_plan`, which also leaves the output's format in the cache for the harness."""

    def build() -> tuple[RuntimePlan, tuple[ToolSpec, ...]]:
        if output is not None:
            plan.output_format(output.schema, route)
        return plan.build_plan(route, harness=harness, context_tokens=context_tokens, tools=tools)

    return await _run(build, output is not None or _may_be_big(tools))


def _problem(tool: Tool) -> str | None:
    try:
        check_tool_schema(tool)
    except ValueError as error:
        return plain_text(f"tool {tool.name} is not offered: {error}")
    return None


def _may_be_big(tools: Sequence[Tool]) -> bool:
    """A tool that checks its own arguments has the small schema of a function's signature."""
    return any(tool.checks_arguments is None for tool in tools)


async def _run(work: Callable[[], R], in_thread: bool) -> R:
    if not in_thread:
        return work()
    # The work imports modules, which a fork must not copy half done.
    return await run_in_thread(delay_forks()(work), abandon_on_cancel=True)
