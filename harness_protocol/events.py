"""What a turn reports as it runs, the same from every runtime. `to_dict()` is the wire form."""

import re
from typing import Any, Literal

from msgspec import UNSET, UnsetType

from harness_protocol._data.changes import FileChange, ToolKind
from harness_protocol._data.content import (
    Approval,
    Media,
    Phase,
    PlanStep,
    Question,
    ToolStatus,
)
from harness_protocol._data.record import Record
from harness_protocol._data.result import ErrorKind, TokenUsage, TurnResult

FinishReason = Literal["stop", "tool_call", "length", "content_filter", "error", "interrupted"]


def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()


class Event(Record, frozen=True, tag=_snake_case, tag_field="type"):
    """The base of all events."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class TurnStarted(Event, frozen=True):
    """The first event of a turn.

    `model` and `runtime` are None if the turn fails before they are chosen.
    """

    turn_id: str
    session: str | None = None
    model: str | None = None
    runtime: str | None = None


class TextDelta(Event, frozen=True, gc=False):
    """More text of the assistant message `item_id`."""

    item_id: str
    text: str


class Message(Event, frozen=True):
    """A whole assistant message.

    A harness marks as `final` whatever may be the answer. The host turns it into `commentary` if
    a tool or another such message follows, so callers see at most one.
    """

    item_id: str
    text: str
    phase: Phase = "final"


class MessageDiscarded(Event, frozen=True):
    """Forget the deltas of `item_id`: the message was abandoned, as on a retry."""

    item_id: str


class ReasoningDelta(Event, frozen=True, gc=False):
    """More of the model's reasoning, or of its summary."""

    item_id: str
    text: str


class PlanUpdated(Event, frozen=True):
    """The whole current plan: a checklist, free text, or both."""

    steps: tuple[PlanStep, ...] = ()
    text: str = ""


class ToolStarted(Event, frozen=True):
    """A tool call began. `title` is one line for people, such as the shell command.

    `subagent` is set if a subagent made the call, and is the same for all the calls of that one.
    The rest is for display, and optional: the `kind` of work where the name does not tell it, the
    `paths` that the call acts on, and the `changes` that it is about to make to files.
    """

    item_id: str
    name: str
    arguments: dict[str, Any] = {}
    title: str = ""
    native: bool = True
    subagent: str | None = None
    kind: ToolKind | UnsetType = UNSET
    paths: tuple[str, ...] | UnsetType = UNSET
    changes: tuple[FileChange, ...] | UnsetType = UNSET


class ToolOutput(Event, frozen=True, gc=False):
    """More output of a running tool. The host fills in `subagent`."""

    item_id: str
    text: str
    subagent: str | None = None


class ToolFinished(Event, frozen=True):
    """A tool call ended, with the `status` `unknown` if its outcome was never reported.

    The host fills in `name` and `subagent`. Any `changes` replace those of the call's start.
    """

    item_id: str
    status: ToolStatus = "completed"
    output: str = ""
    exit_code: int | None = None
    media: tuple[Media, ...] = ()
    name: str = ""
    subagent: str | None = None
    changes: tuple[FileChange, ...] | UnsetType = UNSET


class ApprovalRequested(Event, Approval, frozen=True, kw_only=True):
    """The turn is waiting for the caller's `approve` handler to allow or deny an action."""

    id: str


class ApprovalDecided(Event, frozen=True):
    """The answer to the approval `id`. `reason` explains a denial that no person gave."""

    id: str
    approved: bool
    reason: str | None = None


class InputRequested(Event, frozen=True):
    """The turn is waiting for the caller's `ask` handler to answer questions."""

    id: str
    questions: tuple[Question, ...]


class Compaction(Event, frozen=True):
    """The runtime is shortening its history. Few runtimes reveal the `summary`."""

    phase: Literal["started", "finished"]
    summary: str = ""


class Usage(Event, TokenUsage, frozen=True):
    """The tokens used so far: each such event replaces the one before."""


class Notice(Event, frozen=True):
    """Something that the user may want to know. The turn goes on."""

    message: str
    kind: Literal["warning", "retry", "reroute", "fallback"] = "warning"


class Native(Event, frozen=True):
    """A message from the runtime's program that has no matching event type, passed on as it is."""

    method: str
    params: Any = None


class ProviderData(Event, frozen=True):
    """What the provider wants back in later turns with the message or tool call `item_id`.

    A harness emits it before that item. The host stores it in the item's entry, and does not pass
    the event on.
    """

    item_id: str
    data: dict[str, Any]


class ModelCall(Event, frozen=True, kw_only=True):
    """One request to the model, reported once it is over. A retry is another call.

    The host makes a span of it, and does not pass the event on. Times are Unix times in seconds.
    `usage` counts this call alone, and its input tokens include the `cache_creation_tokens`.
    `model` is the one that the response names. A call that failed has an `error`.
    """

    started_at: float
    ended_at: float
    first_chunk_at: float | None = None
    finish_reason: FinishReason | None = None
    error: ErrorKind | None = None
    usage: TokenUsage = TokenUsage()
    cache_creation_tokens: int | None = None
    model: str | None = None
    response_id: str | None = None


class TurnEnded(Event, frozen=True):
    """The last event, exactly once."""

    result: TurnResult


_PassedOn = (
    TextDelta
    | Message
    | MessageDiscarded
    | ReasoningDelta
    | PlanUpdated
    | ToolStarted
    | ToolOutput
    | ToolFinished
    | Compaction
    | Usage
    | Notice
    | Native
)

HarnessEvent = _PassedOn | ProviderData | ModelCall
"""The events that a harness may emit. The rest are the host's alone."""

AnyEvent = (
    _PassedOn | TurnStarted | ApprovalRequested | ApprovalDecided | InputRequested | TurnEnded
)
"""The events that the reader of a turn may get."""

__all__ = [
    "AnyEvent",
    "ApprovalDecided",
    "ApprovalRequested",
    "Compaction",
    "Event",
    "FinishReason",
    "HarnessEvent",
    "InputRequested",
    "Message",
    "MessageDiscarded",
    "ModelCall",
    "Native",
    "Notice",
    "PlanUpdated",
    "ProviderData",
    "ReasoningDelta",
    "TextDelta",
    "ToolFinished",
    "ToolOutput",
    "ToolStarted",
    "TurnEnded",
    "TurnStarted",
    "Usage",
]
