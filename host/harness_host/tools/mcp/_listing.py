"""What an MCP server lists, as host tools. A listing that cannot be read costs only its tool."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from harness_host.config import McpServer
from harness_host.config._places import suggest
from harness_host.config._tool_policy import matches_tool
from harness_protocol import Record, Tool, ToolResult, plain_json
from harness_protocol.hooks import TurnContext

_MAX_NAME_CHARS = 64


class _Execution(Record, frozen=True):
    task_support: str | None = None


class ListedTool(Record, frozen=True):
    """The fields that we read of one tool in the result of `tools/list`."""

    name: str
    title: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | bool | None = None
    execution: _Execution | None = None

    @property
    def schema(self) -> dict[str, Any]:
        if self.input_schema is False:
            return {"type": "object", "not": {}}
        return self.input_schema if isinstance(self.input_schema, dict) else {"type": "object"}

    @property
    def needs_task(self) -> bool:
        return self.execution is not None and self.execution.task_support == "required"


Call = Callable[[ListedTool, dict[str, Any], TurnContext], Awaitable[ToolResult]]


class Listing:
    """One server's `tools`, made from what it `listed`, and the `warnings` about them.

    `advice` is what the server tells a model that has its tools.
    """

    def __init__(
        self, server: str, settings: McpServer, listed: Sequence[object], call: Call, advice: str
    ) -> None:
        self.listed, self._server = listed, server
        self.warnings: list[str] = []
        found = {_tool_name(server, each.name): each for each in self._read()}
        asking = self._needing_approval(settings.needs_approval, found)
        instructions = advice and f"The MCP server {server} says this about its tools:\n{advice}"
        self.tools = [
            Tool(
                name=name,
                description=each.description or each.title or "",
                input_schema=each.schema,
                run=partial(call, each),
                # The connection applies the timeout itself, so that it can tell one from an
                # interrupt.
                timeout=0,
                needs_approval=name in asking,
                instructions=instructions,
            )
            for name, each in found.items()
        ]

    def _read(self) -> Iterator[ListedTool]:
        for written in map(plain_json, self.listed):
            try:
                yield msgspec.convert(written, ListedTool)
            except msgspec.ValidationError as error:
                name = written.get("name") if isinstance(written, dict) else None
                tool = f"the tool {name}" if name else "a tool"
                self.warnings.append(f"{tool} of MCP server {self._server} is left out: {error}")

    def _needing_approval(
        self, rule: bool | tuple[str, ...], found: dict[str, ListedTool]
    ) -> set[str]:
        if isinstance(rule, bool):
            return set(found) if rule else set()
        asking: set[str] = set()
        for pattern in rule:
            named = {
                name
                for name, each in found.items()
                for spelling in (each.name, name, f"{self._server}__{each.name}")
                if spelling == pattern or matches_tool(spelling, [pattern])
            }
            if not named:
                self.warnings.append(
                    f"mcp.servers.{self._server}.needsApproval names {pattern!r}, but the server "
                    f"has no such tool; {suggest(pattern, [each.name for each in found.values()])}"
                )
            asking |= named
        return asking


def _tool_name(server: str, tool: str) -> str:
    """`server__tool`. A name that had to be changed ends in a hash, so that no two collide."""
    name = f"{server}__{tool}"
    # Runtimes keep the names that begin with `mcp__` for their own servers.
    valid = re.sub(r"[^A-Za-z0-9_-]|(?<=^mcp)__+", "_", name)
    if valid == name and len(name) <= _MAX_NAME_CHARS:
        return name
    return f"{valid[: _MAX_NAME_CHARS - 7]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
