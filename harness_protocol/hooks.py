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
    """The prompt of an attempt, as given to the `before_prompt_build` and `llm_input` hooks.

    `llm_input` sees it after the changes that `before_prompt_build` made.
    """

    turn: TurnContext
    prompt: str
    instructions: str
    tools: tuple[str, ...]


class PromptChange(Record, frozen=True, kw_only=True):
    """The changes that a `before_prompt_build` hook may return.

    The transcript keeps the user's own words. `tools_allow` narrows the host tools to those that
    match one of its patterns.
    """

    instructions: str | None = None
    prepend_context: str = ""
    append_context: str = ""
    tools_allow: tuple[str, ...] | None = None


class ToolCallEvent(Record, frozen=True):
    """A tool call that has not run yet, as given to the `before_tool_call` hook."""

    turn: TurnContext
    call: ToolCall
    native: bool


class ToolDecision(Record, frozen=True, kw_only=True):
    """The decision that a `before_tool_call` hook may return.

    A native call cannot be rewritten, so changing its `arguments` blocks it.
    """

    block: bool = False
    require_approval: bool = False
    reason: str | None = None
    arguments: dict[str, Any] | None = None


class ToolResultEvent(Record, frozen=True):
    """A tool call and its result, as given to middleware and to the `after_tool_call` hook."""

    turn: TurnContext
    call: ToolCall
    native: bool
    result: ToolResult


class OutputEvent(Record, frozen=True):
    """What the model said in one attempt, as given to the `llm_output` hook."""

    turn: TurnContext
    text: str
    usage: TokenUsage


class CompactionEvent(Record, frozen=True):
    """A compaction, as given to the `before_compaction` and `after_compaction` hooks."""

    turn: TurnContext
    summary: str


class EndEvent(Record, frozen=True):
    """A finished turn with its own entries as they were stored, given to the `agent_end` hook."""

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
