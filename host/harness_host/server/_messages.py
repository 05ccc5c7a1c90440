"""The messages of `harness-host serve`, and the table of its methods.

Params that hold options, a filter or an answer refuse unknown fields, so that a typo cannot drop a
pin or a restriction.
"""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from harness_host import (
    ApprovalRequest,
    HarnessInfo,
    InputRequest,
    ModelInfo,
    SearchHit,
    Selection,
    SessionInfo,
    SessionStatus,
    TranscriptEntry,
    TurnContext,
    TurnStatus,
)
from harness_host._spec import IfBusy
from harness_protocol import (
    Access,
    Approval,
    Media,
    Question,
    Record,
    Thinking,
    TokenUsage,
    Tool,
    ToolResult,
    TurnResult,
)
from harness_protocol.events import AnyEvent
from harness_protocol.stdio.messages import CancelParams, Empty, Method, SteerResult
from harness_protocol.transport import RequestId

Seconds = Annotated[float, Meta(ge=0)]
Approved = bool | Literal["always"]
Budget = Annotated[int, Meta(ge=0)]
Answers = dict[str, str | list[str]] | str


class ClientTool(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A tool that the client runs."""

    name: str
    description: str = ""
    input_schema: dict[str, Any] | None = None
    timeout: Seconds = Tool.timeout
    needs_approval: bool = False
    replay_safe: bool = False


class InitializeParams(Record, frozen=True, kw_only=True):
    """The client's greeting, with its tools and which of the host's requests it answers."""

    protocol_versions: tuple[int, ...]
    tools: tuple[ClientTool, ...] = ()
    approvals: bool | Literal["defer"] = False
    questions: bool | Literal["defer"] = False
    credentials: bool = False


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


class OptionParams(SelectParams, frozen=True, kw_only=True):
    """The options that a worker has in common with a turn."""

    workspace: str | None = None
    instructions: str | None = None
    thinking: Thinking | None = None
    timeout: Seconds | None = None
    project_instructions: bool | None = None
    os_sandbox: bool | None = None
    network: bool | None = None
    writable: tuple[str, ...] | None = None
    env: dict[str, str] | None = None
    skills: tuple[str, ...] | None = None
    max_tokens: Budget | None = None
    max_tool_calls: Budget | None = None


class PromptParams(OptionParams, frozen=True, kw_only=True):
    """A user message, and those of its options that are data."""

    prompt: str
    images: tuple[Media, ...] = ()
    files: tuple[Media, ...] = ()
    output_schema: dict[str, Any] | None = None
    if_busy: Annotated[IfBusy, Meta(title="IfBusy")] | None = None
    idempotency_key: str | None = None


class RunParams(PromptParams, frozen=True, kw_only=True):
    """A user message and its options, in a session or else as a one-off turn."""

    session: str | None = None
    tools: tuple[ClientTool, ...] = ()


class SubmitParams(PromptParams, frozen=True, kw_only=True):
    """A user message and its options, to be stored for a worker."""

    session: str


class Submitted(Record, frozen=True):
    """The id of the stored turn."""

    turn_id: str


class WorkParams(OptionParams, frozen=True, kw_only=True):
    """How many submitted turns to run at once, with more tools and the options that they lack."""

    concurrency: int = 16
    tools: tuple[ClientTool, ...] = ()


class DrainParams(Record, frozen=True, forbid_unknown_fields=True):
    """How long the running turns may take to finish."""

    seconds: Seconds


class TurnIdParams(Record, frozen=True):
    """Names a stored turn by its id."""

    turn_id: str


class EventsParams(TurnIdParams, frozen=True, forbid_unknown_fields=True):
    """A stored turn, and the `seq` of the last event that the client has seen."""

    after: int = 0


class TurnParams(Record, frozen=True, kw_only=True):
    """Names a turn by the JSON-RPC id of the request that began it, or else by its own id."""

    request_id: RequestId | None = None
    turn_id: str | None = None

    def __post_init__(self) -> None:
        _require_one(requestId=self.request_id, turnId=self.turn_id)


class SteerParams(TurnParams, frozen=True, kw_only=True):
    """A user message for a running turn."""

    text: str


class EventParams(Record, frozen=True):
    """Something that happened in a turn, with its `seq` if it was read from the turn's log."""

    request_id: RequestId
    event: AnyEvent
    seq: int | UnsetType = UNSET


class Origin(Record, frozen=True, kw_only=True):
    """The client's request that one of the host's belongs to. A worker's also names its turn."""

    request_id: RequestId
    turn_id: str | UnsetType = UNSET
    session: str | UnsetType = UNSET


class Call(Record, frozen=True):
    """A call of one of the client's tools, with validated arguments and its events' `item_id`."""

    item_id: str
    name: str
    arguments: dict[str, Any]


class ToolParams(Origin, frozen=True, kw_only=True):
    """A tool for the client to run."""

    call: Call


class ApprovalParams(Origin, frozen=True, kw_only=True):
    """An action to put to a person, with the `id` of its events."""

    id: str
    approval: Approval


class ApprovalResult(Record, frozen=True):
    """Whether the action may go ahead, or else `defer` to leave that to `request/answer`."""

    approved: Approved | None = None
    defer: bool = False

    def __post_init__(self) -> None:
        _require_one(approved=self.approved, defer=self.defer or None)


class InputParams(Origin, frozen=True, kw_only=True):
    """Questions to put to a person, also as one text in `prompt`."""

    id: str
    questions: tuple[Question, ...]
    prompt: str


class InputResult(Record, frozen=True):
    """Answers by question id, the person's reply to `prompt` as one text, or else `defer`."""

    answers: Answers | None = None
    defer: bool = False

    def __post_init__(self) -> None:
        _require_one(answers=self.answers, defer=self.defer or None)


class CredentialsParams(Origin, frozen=True, kw_only=True):
    """The turn that needs an API key, with the model that it is about to call."""

    turn: TurnContext


class CredentialsResult(Record, frozen=True):
    """The turn's API key, or null for the config's."""

    # It has no default, so that a misspelt field cannot put a tenant's turn on the config's key.
    api_key: str | None


class RequestsParams(Record, frozen=True, forbid_unknown_fields=True):
    """The session whose open requests to list, or the start of the sessions' keys, or neither."""

    session: str | None = None
    prefix: str | None = None


class OpenApproval(ApprovalRequest, frozen=True, kw_only=True, tag="approval"):
    """An action that waits for a person's consent."""


class OpenInput(InputRequest, frozen=True, kw_only=True, tag="input"):
    """Questions that wait for a person's answers."""


class Requests(Record, frozen=True):
    """The open approvals and questions, oldest first."""

    requests: list[Annotated[OpenApproval | OpenInput, Meta(title="OpenRequest")]]


class AnswerParams(Record, frozen=True, forbid_unknown_fields=True):
    """The answer to an open request: `approved` for an approval, or `answers` for questions."""

    id: str
    approved: Approved | None = None
    answers: Answers | None = None

    def __post_init__(self) -> None:
        _require_one(approved=self.approved, answers=self.answers)


class Answered(Record, frozen=True):
    """Whether this answer was the first, and so counts."""

    accepted: bool


class ListParams(Record, frozen=True):
    """A page of sessions, where `after` is the last row of the page before."""

    prefix: str | None = None
    limit: int | None = None
    after: SessionInfo | None = None

    def __post_init__(self) -> None:
        if self.after is not None and self.after.updated_at.tzinfo is None:
            raise ValueError("`after.updatedAt` has no time zone; send the row as it came")


class UsageParams(Record, frozen=True, forbid_unknown_fields=True):
    """The start of the sessions' keys, and the time from which their turns count."""

    prefix: str | None = None
    since: Annotated[datetime, Meta(tz=True)] | float | None = None


class UsageByModel(Record, frozen=True):
    """What the stored turns have used, by model."""

    usage: dict[str, TokenUsage]


class PruneParams(Record, frozen=True, forbid_unknown_fields=True):
    """For how many seconds a session must have been idle to be deleted, and how its key begins."""

    older_than: Seconds
    prefix: str | None = None


class Pruned(Record, frozen=True):
    """How many sessions were deleted."""

    deleted: int


class SessionParams(Record, frozen=True):
    """Names a session by its key."""

    session: str


class SetModelParams(SessionParams, frozen=True):
    """The model for a session's later turns, or null for the configured one."""

    model: str | None


class TranscriptParams(SessionParams, frozen=True):
    """A session, and whether to add what came before each reset."""

    archived: bool = False


class ForkParams(SessionParams, frozen=True, forbid_unknown_fields=True):
    """A session, the key for its copy, and the id of the last turn to copy, or null for all."""

    key: str
    at: str | None = None


class Forked(Record, frozen=True):
    """The key of the new session."""

    session: str


class RewindParams(SessionParams, frozen=True, forbid_unknown_fields=True):
    """A session, and the first of its turns to undo."""

    turn_id: str


class Rewound(Record, frozen=True):
    """How many turns were undone."""

    undone: int


class SearchParams(Record, frozen=True, forbid_unknown_fields=True):
    """A search for the transcript entries that hold all of the words."""

    words: str
    session: str | None = None
    limit: int = 20
    prefix: str | None = None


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


def _require_one(**fields: object) -> None:
    if sum(value is not None for value in fields.values()) != 1:
        raise ValueError(f"it needs exactly one of `{'` and `'.join(fields)}`")


METHODS = {
    "initialize": Method("client", InitializeParams, InitializeResult),
    "ping": Method("client", Empty, Running),
    "turn/run": Method("client", RunParams, TurnResult),
    "turn/steer": Method("client", SteerParams, SteerResult),
    "turn/interrupt": Method("client", TurnParams, Found),
    "turn/submit": Method("client", SubmitParams, Submitted),
    "turn/status": Method("client", TurnIdParams, TurnStatus),
    "turn/wait": Method("client", TurnIdParams, TurnResult),
    "turn/events": Method("client", EventsParams, TurnResult),
    "request/list": Method("client", RequestsParams, Requests),
    "request/answer": Method("client", AnswerParams, Answered),
    "worker/run": Method("client", WorkParams, Empty),
    "host/drain": Method("client", DrainParams, Empty),
    "session/list": Method("client", ListParams, Sessions),
    "session/usage": Method("client", UsageParams, UsageByModel),
    "session/prune": Method("client", PruneParams, Pruned),
    "session/search": Method("client", SearchParams, Hits),
    "session/status": Method("client", SessionParams, SessionStatus),
    "session/transcript": Method("client", TranscriptParams, Transcript),
    "session/setModel": Method("client", SetModelParams, Empty),
    "session/interrupt": Method("client", SessionParams, Found),
    "session/compact": Method("client", SessionParams, TurnResult),
    "session/fork": Method("client", ForkParams, Forked),
    "session/rewind": Method("client", RewindParams, Rewound),
    "session/reset": Method("client", SessionParams, Found),
    "session/delete": Method("client", SessionParams, Found),
    "model/list": Method("client", Empty, Models),
    "model/select": Method("client", SelectParams, Selection),
    "harness/list": Method("client", Empty, Harnesses),
    "turn/event": Method("host", EventParams),
    "tool/call": Method("host", ToolParams, ToolResult),
    "approval/request": Method("host", ApprovalParams, ApprovalResult),
    "input/request": Method("host", InputParams, InputResult),
    "credentials/request": Method("host", CredentialsParams, CredentialsResult),
    "request/cancel": Method("both", CancelParams),
}
