"""Hides a large set of tools behind a few control tools that search, describe and run them."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec

from harness_host.config import Agent, ToolSearch
from harness_host.tools._types import to_json
from harness_host.tools._validation import check_arguments
from harness_host.tools.define._decorator import FunctionTool, tool
from harness_host.tools.search._catalog import Catalog, summary
from harness_host.tools.search._code import require_sandbox, run_code
from harness_protocol import Tool, ToolCall, ToolResult
from harness_protocol.errors import HostError

Invoke = Callable[[ToolCall], Awaitable[ToolResult]]

# OpenClaw's names for the tools that small models handle worst.
_HEAVY = frozenset(
    "automations browser image_generate message music_generate pdf tts video_generate".split()  # noqa: SIM905
)
# With this many tools or fewer, a search costs a small model more than seeing the schemas does.
_LEAN_VISIBLE = 10
_LIMITS, _LEAN_LIMITS = (8, 20), (5, 10)

_SEARCHING = (
    "{count} more tools exist than you can see. Find one with {finder}, read its schema with "
    "tool_describe, and run it with tool_call."
)
_DIRECTORY = (
    "You also have the tools below. Run one with tool_call; tool_describe gives its whole schema."
)
_CODING = (
    "In run_code you can call the functions below, with keyword arguments. tool_describe gives a "
    "function's whole schema."
)


class ToolRouter:
    """Decides which tools the model sees in one attempt, and routes its calls.

    With tool search or code mode, `visible` holds only the control tools, and `instructions` tells
    the model how to use them. Every call of a real tool goes through `invoke`, or through
    `invoke_whole` if code made it, and then the code's result goes through `for_model`. `reserved`
    are the names that the runtime keeps for its own tools.
    """

    def __init__(
        self,
        tools: Sequence[Tool],
        agent: Agent,
        invoke: Invoke,
        reserved: Sequence[str],
        invoke_whole: Invoke,
        for_model: Callable[[ToolResult], ToolResult],
    ) -> None:
        self._agent, self._invoke, self._invoke_whole = agent, invoke, invoke_whole
        self._for_model = for_model
        self._catalog = Catalog(tool for tool in tools if not _is_left_out(tool, agent))
        self._search = agent.tool_search
        if agent.local_model_lean and len(self._catalog.tools) > _LEAN_VISIBLE:
            self._search = self._search or ToolSearch()
        self._left_out = {tool.name for tool in tools} - self._catalog.tools.keys()
        self._numbers = itertools.count(1)
        # Codex takes any call of `tool_search` for its own tool of that name.
        self._finder = "search_tools" if "tool_search" in reserved else "tool_search"
        controls, self.instructions = self._choose()
        self._controls = {control.name: control for control in controls}
        self.visible: list[Tool] = [*controls] or list(self._catalog.tools.values())

    async def call(self, call: ToolCall) -> ToolResult:
        """Answer a call of a control tool, or run a real tool, even one that is hidden."""
        if (control := self._controls.get(call.name)) is None:
            return await self._run(self._invoke, call)
        if problem := await check_arguments(control, call.arguments):
            return ToolResult(problem, is_error=True)
        result: ToolResult = await control(**control.signature.keywords(call.arguments, None))
        return result

    async def aclose(self) -> None:
        """Forget the catalog, so that nothing more can be found or run through it."""
        self._left_out |= self._catalog.tools.keys()
        self._catalog, self._controls = Catalog(()), {}

    @tool
    async def tool_search(
        self, query: str, limit: Annotated[int, msgspec.Meta(ge=1)] | None = None
    ) -> ToolResult:
        """Find tools by keywords. Gives each one's id, parameters and purpose."""
        search = self._search or ToolSearch()
        default, cap = _LEAN_LIMITS if self._agent.local_model_lean else _LIMITS
        limit = min(limit or search.search_default_limit or default, search.max_search_limit or cap)
        found = "\n".join(map(summary, self._catalog.search(query, limit)))
        return ToolResult(
            found or "No tool matches. Try other words, or an empty query for a list."
        )

    @tool
    async def tool_describe(self, id: str) -> ToolResult:
        """Get a tool's whole description and the JSON Schema of its arguments."""
        if (found := self._catalog.tools.get(id)) is None:
            return ToolResult(f"There is no tool called {id}. Search for one.", is_error=True)
        facts = {"id": id, "description": found.description, "schema": found.input_schema}
        return ToolResult(to_json(facts))

    @tool
    async def tool_call(self, id: str, args: dict[str, Any] | None = None) -> ToolResult:
        """Run the tool `id` with the arguments `args`."""
        return await self._run_hidden(self._invoke, id, args or {})

    @tool
    async def run_code(self, code: str) -> ToolResult:
        """Run Python that calls tools. Gives what it prints, and its last expression.

        Each tool is a plain function, not a coroutine. If its name is a builtin or no identifier,
        use `call_tool(name, arguments)`. A tool returns text (a number too is text), or a dict or
        list if the result is one in JSON, and raises RuntimeError on failure. There are no files,
        no network and few modules (json, re, math, datetime), and nothing is kept between runs.
        """
        assert self._agent.code_mode is not None
        try:
            call = partial(self._run_hidden, self._invoke_whole)
            result = await run_code(code, self._catalog.tools, self._agent.code_mode, call)
            return self._for_model(result)
        except HostError as error:
            return ToolResult(f"The sandbox failed: {error}", is_error=True)

    def _choose(self) -> tuple[list[FunctionTool[Any]], str]:
        finding = [replace(self.tool_search, name=self._finder), self.tool_describe]
        if not self._catalog.tools:
            return [], ""
        if self._agent.code_mode:
            require_sandbox()
            return [*finding, self.run_code], f"{_CODING}\n{self._catalog.directory()}"
        if self._search is None:
            return [], ""
        if self._search.mode == "directory":
            return [*finding, self.tool_call], f"{_DIRECTORY}\n{self._catalog.directory()}"
        return [*finding, self.tool_call], _SEARCHING.format(
            count=len(self._catalog.tools), finder=self._finder
        )

    async def _run_hidden(self, invoke: Invoke, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await self._run(invoke, ToolCall(f"hidden-{next(self._numbers)}", name, arguments))

    async def _run(self, invoke: Invoke, call: ToolCall) -> ToolResult:
        if call.name in self._left_out:
            return ToolResult(f"Not run: there is no tool called {call.name}.", is_error=True)
        result = await invoke(call)
        found = self._catalog.tools.get(call.name)
        if (
            self._controls
            and found
            and result.is_error
            and await check_arguments(found, call.arguments)
        ):
            # The model may have guessed, since it never saw the schema.
            text = f"{result.text}\nIts schema is {to_json(found.input_schema)}"
            return ToolResult(text, is_error=True)
        return result


def _is_left_out(tool: Tool, agent: Agent) -> bool:
    named = (name.lower() for rules in agent.tool_rules for name in rules.allow)
    return agent.local_model_lean and tool.name in _HEAVY and tool.name not in named
