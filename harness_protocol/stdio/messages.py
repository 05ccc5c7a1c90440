"""The messages of Harness Protocol 1, and the one table of its methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from harness_protocol._contract.harness import Contract, Report
from harness_protocol._data.attempt import Attempt, Binding, Route
from harness_protocol._data.content import (
    Answers,
    Approval,
    Entry,
    Question,
    ToolCall,
    ToolResult,
    Verdict,
)
from harness_protocol._data.record import Record
from harness_protocol._data.result import AttemptResult
from harness_protocol.deadlines import HARNESS_STOP_SECONDS
from harness_protocol.events import HarnessEvent
from harness_protocol.transport._jsonrpc import INVALID_REQUEST, RequestId, RpcError

PROTOCOL_VERSION = 1
INTERRUPT_GRACE_SECONDS = HARNESS_STOP_SECONDS

STALE_ATTEMPT = -32001
UNSUPPORTED_VERSION = -32002


class Empty(Record, frozen=True):
    """An object with no required member."""


class Program(Record, frozen=True):
    """A program's name and version."""

    name: str
    version: str


class InitializeParams(Record, frozen=True, kw_only=True):
    """The host's greeting.

    `state_dir` is the harness's own, and may not exist yet. `host_state_dir` holds every session of
    the host, and `private_files` may hold its keys. `config` is that of the harness's settings.
    """

    protocol_versions: tuple[int, ...]
    host: Program
    state_dir: str
    host_state_dir: str | None = None
    private_files: tuple[str, ...] = ()
    config: dict[str, Any] = {}


class InitializeResult(Record, frozen=True, kw_only=True):
    """The protocol version that the harness chose, who it is, and what it can do."""

    protocol_version: int
    name: str
    version: str
    contract: Contract = Contract()


class RunParams(Attempt, frozen=True, kw_only=True):
    """One try of one user message, on one model."""

    id: str = msgspec.field(name="attemptId")


class AttemptParams(Record, frozen=True):
    """Names the attempt that a message is about."""

    attempt_id: str


class SteerParams(AttemptParams, frozen=True):
    """A user message for a running attempt."""

    text: str


class SteerResult(Record, frozen=True):
    """Whether the running turn will see the message."""

    accepted: bool


class PingResult(Record, frozen=True):
    """The ids of the attempts that have been received and not yet answered."""

    running: tuple[str, ...]


class ResetParams(Record, frozen=True):
    """A session that was reset or deleted, and the binding that it had."""

    session: str
    binding: Binding | None = None


class InspectParams(Record, frozen=True):
    """The route to report on, or null for the harness's own login."""

    route: Route | None = None


class EventParams(AttemptParams, frozen=True):
    """Something that happened in an attempt."""

    event: HarnessEvent


class BindParams(AttemptParams, frozen=True):
    """The native thread that the attempt's session now uses."""

    binding: Binding


class HistoryResult(Record, frozen=True):
    """The conversation before this turn, oldest first."""

    entries: tuple[Entry, ...]


class ToolParams(AttemptParams, frozen=True):
    """A call of a tool."""

    call: ToolCall


class ApprovalParams(AttemptParams, frozen=True):
    """An action to put to a person."""

    approval: Approval


class ApprovalResult(Record, frozen=True):
    """Whether the action may go ahead."""

    approved: bool


class InputParams(AttemptParams, frozen=True):
    """Questions to put to a person."""

    questions: tuple[Question, ...]


class InputResult(Record, frozen=True):
    """The answers, by question id. An unanswered question has an empty list."""

    answers: Answers


class CancelParams(Record, frozen=True):
    """The id of a request whose sender no longer wants its result."""

    id: RequestId


@dataclass(frozen=True)
class Method:
    """One row of a protocol's table of methods: who sends the method, and with which types.

    A method with no `result` is a notification.
    """

    sender: Literal["host", "harness", "client", "both"]
    params: type[Record]
    result: type[Record] | None = None


METHODS = {
    "initialize": Method("host", InitializeParams, InitializeResult),
    "turn/run": Method("host", RunParams, AttemptResult),
    "turn/interrupt": Method("host", AttemptParams, Empty),
    "turn/steer": Method("host", SteerParams, SteerResult),
    "ping": Method("host", Empty, PingResult),
    "session/compact": Method("host", RunParams, AttemptResult),
    "session/reset": Method("host", ResetParams, Empty),
    "harness/inspect": Method("host", InspectParams, Report),
    "turn/event": Method("harness", EventParams),
    "session/bind": Method("harness", BindParams, Empty),
    "session/history": Method("harness", AttemptParams, HistoryResult),
    "tool/call": Method("harness", ToolParams, ToolResult),
    "tool/check": Method("harness", ToolParams, Verdict),
    "approval/request": Method("harness", ApprovalParams, ApprovalResult),
    "input/request": Method("harness", InputParams, InputResult),
    "request/cancel": Method("both", CancelParams),
}


def choose_version(offered: Sequence[int], *, speaker: str) -> int:
    """The protocol version to speak, or an `RpcError` that names both sides."""
    if PROTOCOL_VERSION not in offered:
        raise RpcError(
            UNSUPPORTED_VERSION,
            f"{speaker} speaks protocol version {PROTOCOL_VERSION}, but was offered {[*offered]}",
            {"protocolVersions": [PROTOCOL_VERSION]},
        )
    return PROTOCOL_VERSION


def out_of_order(method: str) -> RpcError:
    """The refusal of a second `initialize`, or of anything else before the first."""
    return RpcError(INVALID_REQUEST, f"unexpected {method}: send initialize first, and only once")
