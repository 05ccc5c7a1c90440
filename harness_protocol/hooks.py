"""What plugins' hooks and middleware are given, and what they may return."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from harness_protocol._data.attempt import Access
from harness_protocol._data.content import Entry, ToolCall, ToolResult
from harness_protocol._data.record import Record
from harness_protocol._data.result import TokenUsage, TurnResult

HookName = Literal[
    "before_prompt_build",
    "before_tool_call",
    "after_tool_call",
    "llm_input",
    "llm_output",
    "before_compaction",
    "after_compaction",
    "agent_end",
]


class TurnContext(Record, frozen=True, kw_only=True):
    """Where a turn runs. A tool gets it by annotating a parameter with this type."""

    turn_id: str
    session: str | None
    channel: str | None
    agent: str | None
    workspace: str
    access: Access
    model: str
    runtime: str


class PromptEvent(Record, frozen=True):
    """For `before_prompt_build`, and for `llm_input`, which sees the outcome of it."""

    turn: TurnContext
    prompt: str
    instructions: str
    tools: tuple[str, ...]


class PromptChange(Record, frozen=True, kw_only=True):
    """From `before_prompt_build`. The transcript keeps the user's own words.

    `tools_allow` narrows the host tools to those that match one of its patterns.
    """

    instructions: str | None = None
    prepend_context: str = ""
    append_context: str = ""
    tools_allow: tuple[str, ...] | None = None


class ToolCallEvent(Record, frozen=True):
    """For `before_tool_call`."""

    turn: TurnContext
    call: ToolCall
    native: bool


class ToolDecision(Record, frozen=True, kw_only=True):
    """From `before_tool_call`. A native call cannot be rewritten: `arguments` blocks it."""

    block: bool = False
    require_approval: bool = False
    reason: str | None = None
    arguments: dict[str, Any] | None = None


class ToolResultEvent(Record, frozen=True):
    """For middleware and `after_tool_call`."""

    turn: TurnContext
    call: ToolCall
    native: bool
    result: ToolResult


class OutputEvent(Record, frozen=True):
    """For `llm_output`: what one attempt said."""

    turn: TurnContext
    text: str
    usage: TokenUsage


class CompactionEvent(Record, frozen=True):
    """For `before_compaction` and `after_compaction`."""

    turn: TurnContext
    summary: str


class EndEvent(Record, frozen=True):
    """For `agent_end`: the turn's own entries, as they were stored."""

    turn: TurnContext
    entries: tuple[Entry, ...]
    result: TurnResult
    duration_seconds: float


Hook = Callable[[Any], Any]
Middleware = Callable[[ToolResultEvent], Awaitable[ToolResult | None]]

__all__ = [
    "CompactionEvent",
    "EndEvent",
    "Hook",
    "HookName",
    "Middleware",
    "OutputEvent",
    "PromptChange",
    "PromptEvent",
    "ToolCallEvent",
    "ToolDecision",
    "ToolResultEvent",
    "TurnContext",
]
