"""The events of AG-UI 1.0 that the host sends. Its clients refuse a null, so none is written."""

import re
from typing import Any, Literal

import msgspec

from harness_protocol import Record
from harness_protocol.events import AnyEvent, Notice

PROTOCOL_VERSION = "1.0"
# The official client fails on an event of over 10 MiB, and JSON can take 6 bytes for a character.
_MOST_EVENT_BYTES = 9 << 20
MOST_CHARACTERS = 1 << 20


def _tag(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name.removesuffix("Event")).upper()


class BaseEvent(Record, frozen=True, omit_defaults=True, tag=_tag, tag_field="type"):
    """The base of AG-UI's events."""


class AgUiInterrupt(Record, frozen=True, kw_only=True, omit_defaults=True):
    """An open request, with its id. `metadata` is its event, as the turn's log has it."""

    id: str
    reason: Literal["tool_call", "confirmation", "input_required"]
    message: str
    tool_call_id: str | None = None
    response_schema: dict[str, Any]
    metadata: dict[str, Any]


class AgUiOutcome(Record, frozen=True, omit_defaults=True):
    """Why a run ended. A turn that was stopped is `cancelled`."""

    type: Literal["success", "interrupt", "cancelled"]
    interrupts: tuple[AgUiInterrupt, ...] = ()


class AgUiUsage(Record, frozen=True, omit_defaults=True):
    """The tokens of a whole turn."""

    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_input_tokens: int | None = None


class RunStartedEvent(BaseEvent, frozen=True):
    """The first event. `metadata` has the `turnId` and the `session`."""

    thread_id: str
    run_id: str
    protocol_version: str
    metadata: dict[str, str]


class RunFinishedEvent(BaseEvent, frozen=True):
    """The last event of a run that did not fail. `result` is the turn's structured output."""

    thread_id: str
    run_id: str
    outcome: AgUiOutcome
    result: Any = None
    usage: tuple[AgUiUsage, ...] = ()


class RunErrorEvent(BaseEvent, frozen=True):
    """The last event of a run that failed. `code` is the error's kind."""

    message: str
    code: str
    usage: tuple[AgUiUsage, ...] = ()


class TextMessageStartEvent(BaseEvent, frozen=True):
    """Begins an assistant message, or goes on with one that the front end has."""

    message_id: str
    role: Literal["assistant"]


class TextMessageContentEvent(BaseEvent, frozen=True):
    """More text of an assistant message."""

    message_id: str
    delta: str


class TextMessageEndEvent(BaseEvent, frozen=True):
    """Ends an assistant message."""

    message_id: str


class ReasoningStartEvent(BaseEvent, frozen=True):
    """Begins a span of reasoning, which holds one message with the same id."""

    message_id: str


class ReasoningMessageStartEvent(BaseEvent, frozen=True):
    """Begins a message of reasoning."""

    message_id: str
    role: Literal["reasoning"]


class ReasoningMessageContentEvent(BaseEvent, frozen=True):
    """More reasoning."""

    message_id: str
    delta: str


class ReasoningMessageEndEvent(BaseEvent, frozen=True):
    """Ends a message of reasoning."""

    message_id: str


class ReasoningEndEvent(BaseEvent, frozen=True):
    """Ends a span of reasoning."""

    message_id: str


class ToolCallStartEvent(BaseEvent, frozen=True):
    """Begins a tool call. `metadata` has its `title` and its `subagent`, if it has those."""

    tool_call_id: str
    tool_call_name: str
    parent_message_id: str
    metadata: dict[str, Any]


class ToolCallArgsEvent(BaseEvent, frozen=True):
    """More of a call's arguments, as JSON text."""

    tool_call_id: str
    delta: str


class ToolCallEndEvent(BaseEvent, frozen=True):
    """Ends a call's arguments."""

    tool_call_id: str


class ToolCallResultEvent(BaseEvent, frozen=True):
    """How a call ended. `metadata` has its `status`, and any `exitCode`."""

    message_id: str
    tool_call_id: str
    content: str | list[dict[str, Any]]
    role: Literal["tool"]
    metadata: dict[str, Any]


class ActivitySnapshotEvent(BaseEvent, frozen=True):
    """The turn's whole plan, as `steps` and `text`."""

    message_id: str
    activity_type: Literal["plan"]
    content: dict[str, Any]


class MessagesSnapshotEvent(BaseEvent, frozen=True):
    """The front end's history, after a message that it had was discarded or corrected."""

    messages: list[dict[str, Any]]


class CustomEvent(BaseEvent, frozen=True):
    """An event of the host's that AG-UI has no type for. `name` is that event's `type`."""

    name: str
    value: dict[str, Any]


AgUiEvent = (
    RunStartedEvent
    | RunFinishedEvent
    | RunErrorEvent
    | TextMessageStartEvent
    | TextMessageContentEvent
    | TextMessageEndEvent
    | ReasoningStartEvent
    | ReasoningMessageStartEvent
    | ReasoningMessageContentEvent
    | ReasoningMessageEndEvent
    | ReasoningEndEvent
    | ToolCallStartEvent
    | ToolCallArgsEvent
    | ToolCallEndEvent
    | ToolCallResultEvent
    | ActivitySnapshotEvent
    | MessagesSnapshotEvent
    | CustomEvent
)


def fits(value: object) -> bool:
    """Whether a client can take this in one event."""
    return len(msgspec.json.encode(value)) <= _MOST_EVENT_BYTES


def custom(event: AnyEvent) -> CustomEvent:
    return CustomEvent(event.type, event.to_dict())


def notice(message: str) -> CustomEvent:
    return custom(Notice(message))
