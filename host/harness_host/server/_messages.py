"""The messages of `harness-host serve`, and the table of its methods.

The options of a turn, a tool and a search refuse unknown fields, so that a typo cannot drop a pin
or a restriction.
"""

from typing import Annotated, Any

from msgspec import Meta

from harness_host import (
    HarnessInfo,
    ModelInfo,
    SearchHit,
    Selection,
    SessionInfo,
    SessionStatus,
    TranscriptEntry,
)
from harness_host._spec import IfBusy
from harness_protocol import (
    Access,
    Approval,
    Media,
    Question,
    Record,
    Thinking,
    Tool,
    ToolResult,
    TurnResult,
)
from harness_protocol.events import AnyEvent
from harness_protocol.stdio.messages import ApprovalResult, CancelParams, Empty, Method, SteerResult
from harness_protocol.transport import RequestId

Seconds = Annotated[float, Meta(ge=0)]


class ClientTool(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A tool that the client runs."""

    name: str
    description: str = ""
    input_schema: dict[str, Any] | None = None
    timeout: Seconds = Tool.timeout
    needs_approval: bool = False
    replay_safe: bool = False


class InitializeParams(Record, frozen=True, kw_only=True):
    """The client's greeting, with its tools and whether it answers approvals and questions."""

    protocol_versions: tuple[int, ...]
    tools: tuple[ClientTool, ...] = ()
    approvals: bool = False
    questions: bool = False


class InitializeResult(Record, frozen=True, kw_only=True):
    """The protocol version that the host chose, and the host's name and version."""

    protocol_version: int
    name: str
    version: str


class SelectParams(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The options that decide a model and a runtime."""

    agent: str | None = None
    channel: str | None = None
    model: str | None = None
    runtime: str | None = None
    access: Access | None = None


class RunParams(SelectParams, frozen=True, kw_only=True):
    """A user message and its options, in a session or else as a one-off turn."""

    prompt: str
    session: str | None = None
    workspace: str | None = None
    instructions: str | None = None
    thinking: Thinking | None = None
    timeout: Seconds | None = None
    images: tuple[Media, ...] = ()
    output_schema: dict[str, Any] | None = None
    if_busy: IfBusy | None = None
    tools: tuple[ClientTool, ...] = ()


class TurnParams(Record, frozen=True):
    """Names a turn by the JSON-RPC id of the request that began it."""

    request_id: RequestId


class SteerParams(TurnParams, frozen=True):
    """A user message for a running turn."""

    text: str


class EventParams(TurnParams, frozen=True):
    """Something that happened in a turn."""

    event: AnyEvent


class Call(Record, frozen=True):
    """A call of one of the client's tools, with validated arguments."""

    name: str
    arguments: dict[str, Any]


class ToolParams(TurnParams, frozen=True):
    """A tool for the client to run."""

    call: Call


class ApprovalParams(TurnParams, frozen=True):
    """An action to put to a person, with the `id` of its events."""

    id: str
    approval: Approval


class InputParams(TurnParams, frozen=True):
    """Questions to put to a person, also as one text in `prompt`."""

    id: str
    questions: tuple[Question, ...]
    prompt: str


class InputResult(Record, frozen=True):
    """Answers by question id, or the person's reply to `prompt` as one text."""

    answers: dict[str, str | list[str]] | str


class SessionParams(Record, frozen=True):
    """Names a session by its key."""

    session: str


class SetModelParams(SessionParams, frozen=True):
    """The model for a session's later turns, or null for the configured one."""

    model: str | None


class TranscriptParams(SessionParams, frozen=True):
    """A session, and whether to add what came before each reset."""

    archived: bool = False


class SearchParams(Record, frozen=True, forbid_unknown_fields=True):
    """A search for the transcript entries that hold all of the words."""

    words: str
    session: str | None = None
    limit: int = 20


class Found(Record, frozen=True):
    """Whether there was anything to act on."""

    found: bool


class Transcript(Record, frozen=True):
    """A conversation, oldest first."""

    entries: list[TranscriptEntry]


class Sessions(Record, frozen=True):
    """The stored sessions, most recently used first."""

    sessions: list[SessionInfo]


class Hits(Record, frozen=True):
    """Matching entries, newest first."""

    hits: list[SearchHit]


class Models(Record, frozen=True):
    """Every model that the config or a provider names."""

    models: list[ModelInfo]


class Harnesses(Record, frozen=True):
    """Every runtime."""

    harnesses: list[HarnessInfo]


class Running(Record, frozen=True):
    """The ids of the `turn/run` requests whose turns are running or queued."""

    running: list[RequestId]


METHODS = {
    "initialize": Method("client", InitializeParams, InitializeResult),
    "ping": Method("client", Empty, Running),
    "turn/run": Method("client", RunParams, TurnResult),
    "turn/steer": Method("client", SteerParams, SteerResult),
    "turn/interrupt": Method("client", TurnParams, Found),
    "session/list": Method("client", Empty, Sessions),
    "session/search": Method("client", SearchParams, Hits),
    "session/status": Method("client", SessionParams, SessionStatus),
    "session/transcript": Method("client", TranscriptParams, Transcript),
    "session/setModel": Method("client", SetModelParams, Empty),
    "session/interrupt": Method("client", SessionParams, Found),
    "session/compact": Method("client", SessionParams, TurnResult),
    "session/reset": Method("client", SessionParams, Found),
    "session/delete": Method("client", SessionParams, Found),
    "model/list": Method("client", Empty, Models),
    "model/select": Method("client", SelectParams, Selection),
    "harness/list": Method("client", Empty, Harnesses),
    "turn/event": Method("host", EventParams),
    "tool/call": Method("host", ToolParams, ToolResult),
    "approval/request": Method("host", ApprovalParams, ApprovalResult),
    "input/request": Method("host", InputParams, InputResult),
    "request/cancel": Method("both", CancelParams),
}
