"""One attempt, as the host follows it on the wire. Nothing here reads or writes a pipe."""

from collections.abc import Callable
from typing import Any, get_args

import anyio
import msgspec
from msgspec import Raw

from harness_protocol import events
from harness_protocol._contract.harness import HostLink
from harness_protocol._data.attempt import Attempt
from harness_protocol._data.content import Approval
from harness_protocol._data.record import Record
from harness_protocol._data.result import AttemptResult
from harness_protocol.errors import HostError, ProtocolError
from harness_protocol.stdio import messages as wire
from harness_protocol.stdio._fields import Warn, decode_and_warn
from harness_protocol.transport._jsonrpc import Envelope, RequestId, decode
from harness_protocol.transport._notices import Notices

_EVENT_TYPES = {
    event.__struct_config__.tag for event in get_args(events.AnyEvent | events.HarnessEvent)
}
_DELTAS: dict[object, Callable[[str, str], events.HarnessEvent]] = {
    kind.__struct_config__.tag: kind
    for kind in (events.TextDelta, events.ReasoningDelta, events.ToolOutput)
}


class _AnyEvent(wire.AttemptParams, frozen=True):
    event: dict[str, Any]


class _Delta(Record, frozen=True, forbid_unknown_fields=True, gc=False):
    type: str
    item_id: str
    text: str
    subagent: None = None  # The Python kit sends this with each `tool_output`.


class _DeltaParams(Record, frozen=True, forbid_unknown_fields=True, gc=False):
    attempt_id: str
    event: _Delta


_decode_delta = msgspec.json.Decoder(_DeltaParams).decode


def read_delta(params: Raw) -> tuple[str, events.HarnessEvent] | None:
    """The attempt's id and the event, if a `turn/event` is a delta with only its own fields.

    Most events are, and this way they are not searched for unknown fields.
    """
    try:
        message = _decode_delta(params)
    except (ValueError, RecursionError):
        return None
    delta = message.event
    kind = _DELTAS.get(delta.type)
    return None if kind is None else (message.attempt_id, kind(delta.item_id, delta.text))


def read_event(params: Raw, *, sender: str, warn: Warn) -> wire.EventParams:
    """Decode a `turn/event`. A type that we do not know becomes a `native` event."""
    what = f"a turn/event of {sender}"
    try:
        return decode_and_warn(params, wire.EventParams, what=what, warn=warn)
    except ProtocolError:
        loose = decode(params, _AnyEvent, what=what)
        type = loose.event.get("type")
        if not isinstance(type, str) or type in _EVENT_TYPES:
            raise
        return wire.EventParams(loose.attempt_id, events.Native(type, loose.event))


def attempt_id_of(params: Raw) -> str | None:
    """The attempt that a message names, however wrong the rest of it is."""
    try:
        return msgspec.json.decode(params, type=wire.AttemptParams).attempt_id
    except (ValueError, RecursionError):
        return None


class StdioAttempt:
    """The host's state for one attempt on a stdio harness.

    It passes the harness's events and requests to the host, and keeps the outcome. `done` is set
    once the outcome is known. `released` is set once the child no longer runs the attempt, which is
    later if the host had to interrupt it.
    """

    def __init__(
        self, attempt: Attempt, host: HostLink, *, harness: str, method: str, heard_at: float
    ) -> None:
        self.id, self.session, self.access = attempt.id, attempt.session, attempt.access
        self.host, self.harness, self.method, self.heard_at = host, harness, method, heard_at
        self.done, self.released = anyio.Event(), anyio.Event()
        self.open_requests: set[RequestId] = set()
        self.stopping = False
        self.notices = Notices(self.emit)
        self._outcome: AttemptResult | HostError | None = None
        self._answered = False
        self._open_calls: dict[str, events.ToolStarted] = {}
        self._held_back: set[str] = set()  # Native calls that asked, and have had no yes.

    @property
    def runs_a_tool(self) -> bool:
        """Whether the harness has announced a native call that may be running."""
        return bool(self._open_calls.keys() - self._held_back)

    def close(self) -> None:
        """Report the calls that never got their yes, and pass on nothing more."""
        for id in self._open_calls:
            if id in self._held_back:
                self.host.emit(events.ToolFinished(id, "denied"))
        self.settle(AttemptResult(status="interrupted"))

    def result(self) -> AttemptResult:
        assert self._outcome is not None
        if isinstance(self._outcome, HostError):
            raise HostError.from_info(self._outcome.info)  # A copy: turns can share a failure.
        return self._outcome

    def emit(self, event: events.HarnessEvent) -> None:
        if isinstance(event, events.ToolStarted):
            self._open_calls[event.item_id] = event
        elif isinstance(event, events.ToolFinished):
            self._open_calls.pop(event.item_id, None)
        if self._outcome is not None:
            return
        if isinstance(event, events.Message):
            self._answered = event.phase == "final"
        elif isinstance(event, events.TextDelta | events.ToolStarted):
            self._answered = False
        self.host.emit(event)

    def settle(self, outcome: AttemptResult | HostError) -> None:
        """Record the attempt's outcome, unless it already has one."""
        if self._outcome is None:
            self._outcome = outcome
            self.done.set()

    def on_response(self, response: Envelope, warn: Warn) -> None:
        try:
            self.settle(self._read_result(response, warn))
        except ProtocolError as error:
            self.settle(error)

    def on_lost_end(self) -> None:
        """Settle an attempt that the harness no longer runs, but never sent a response for."""
        lost = f"{self.harness} dropped the turn without responding to {self.method}"
        if self._answered:
            self.emit(events.Notice(f"{lost}; its last message is taken as the answer"))
        self.settle(AttemptResult() if self._answered else ProtocolError(lost))

    async def serve(self, method: str, params: Any) -> Record:
        """Pass one of the harness's requests to the host."""
        match method:
            case "session/bind":
                await self.host.bind(params.binding)
                return wire.Empty()
            case "session/history":
                return wire.HistoryResult(tuple(await self.host.history()))
            case "tool/call":
                self._answered = False
                return await self.host.call_tool(params.call)
            case "tool/check":
                self._held_back.add(params.call.id)
                if (verdict := await self.host.check_tool(params.call)).allowed:
                    self._held_back.discard(params.call.id)
                return verdict
            case "approval/request":
                calls = self._calls_named_by(params.approval)
                self._held_back |= calls
                if approved := await self.host.approve(params.approval):
                    self._held_back -= calls
                return wire.ApprovalResult(approved)
            case _:
                return wire.InputResult(await self.host.ask(params.questions))

    def _calls_named_by(self, approval: Approval) -> set[str]:
        """The open call that an approval is for, if it says so or there is no doubt."""
        if approval.item_id is not None:
            return {approval.item_id}
        alike = {
            id
            for id, call in self._open_calls.items()
            if call.name == approval.tool
            if (approval.arguments and call.arguments == approval.arguments)
            or (approval.command and call.arguments.get("command") == approval.command)
        }
        return alike if len(alike) == 1 else set()

    def _read_result(self, response: Envelope, warn: Warn) -> AttemptResult:
        what = f"the response of {self.harness} to {self.method}"
        if fault := response.error:
            raise ProtocolError(f"{what} is error {fault.code}, not a result: {fault.message}")
        result = decode_and_warn(response.result, AttemptResult, what=what, warn=warn)
        if (result.status == "failed") != (result.error is not None):
            raise ProtocolError(f'{what} is malformed: `error` and `status` "failed" go together')
        return result
