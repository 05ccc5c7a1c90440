"""A turn's model calls, for its trace, read from the CLI's frames."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from harness_claude._failures import classify
from harness_claude._translator import Translator
from harness_claude._usage import token_usage
from harness_claude._wire import Tokens
from harness_protocol import ErrorInfo, events

_KINDS = ("stream_event", "assistant", "system/status", "system/api_retry")
_BROKEN = ErrorInfo("overloaded", "the reply broke off")
_CRASHED = ErrorInfo("crashed", "the CLI is gone")
_REASONS: dict[str | None, events.FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_call",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


class _Message(Struct):
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None


class _Event(Struct):
    type: str = ""
    message: _Message | None = None
    delta: _Message | None = None
    usage: dict[str, Any] | None = None


class _Frame(Struct):
    """The fields that tell of a model call, from all the kinds of frame that we read."""

    parent_tool_use_id: str | None = None
    event: _Event | None = None
    message: _Message | None = None
    status: str | None = None
    error: Any = None
    error_status: int | None = None
    retry_delay_ms: float = 0


class _Call(Struct):
    started_at: float
    first_chunk_at: float | None = None
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    counts: dict[str, int] = {}

    def take(self, message: _Message) -> None:
        """Add what a part of the reply says. What it leaves out stands as it was."""
        self.id, self.model = message.id or self.id, message.model or self.model
        self.stop_reason = message.stop_reason or self.stop_reason
        self.counts |= {k: v for k, v in (message.usage or {}).items() if type(v) is int}


class ModelCalls:
    """Reports each model call of one turn. The CLI does not show those that it makes on the side.

    A call begins when the CLI says that it is `requesting`, or when the wait for a retry is over.
    """

    def __init__(self, emit: Callable[[events.HarnessEvent], None]) -> None:
        self._emit = emit
        self._call: _Call | None = None
        self._reported: set[str | None] = set()
        self._heard_at = time.time()

    def feed(self, kind: str, frame: Raw) -> None:
        if kind in _KINDS:
            with suppress(msgspec.ValidationError):  # The translator judges malformed frames.
                decoded = msgspec.json.decode(frame, type=_Frame)
                if decoded.parent_tool_use_id is None:
                    self._take(kind, decoded)
                    self._heard_at = time.time()

    def close(self, turn: Translator) -> None:
        """Report the call that the end of the turn cut short, if there is one."""
        if self._call is None or self._call.started_at > time.time():
            return
        if turn.stopping:
            self._report(reason="interrupted")
        elif error := turn.result.error if turn.result else _CRASHED:
            self._report(error=error)

    def _take(self, kind: str, frame: _Frame) -> None:
        if frame.status == "requesting":
            self._report_broken()
            self._call = _Call(time.time())
        elif kind == "system/api_retry":
            status = frame.error_status
            self._report(error=classify("", {str(frame.error)}, status).info if status else _BROKEN)
            self._call = _Call(time.time() + frame.retry_delay_ms / 1000)
        elif frame.event is not None:
            self._take_event(frame.event)
        elif frame.message is not None and not frame.error:
            self._take_whole(frame.message)

    def _take_event(self, event: _Event) -> None:
        if event.type == "message_start" and event.message and self._is_new(event.message):
            call = self._call_answered()
            call.first_chunk_at = time.time()
            call.take(event.message)
        elif event.type == "message_delta" and self._call:
            stop_reason = event.delta.stop_reason if event.delta else None
            self._call.take(_Message(stop_reason=stop_reason, usage=event.usage))
        elif event.type == "message_stop" and self._call and self._call.stop_reason:
            self._report()

    def _take_whole(self, message: _Message) -> None:
        """After a stream has broken, the CLI asks for the reply in one piece."""
        if message.model != "<synthetic>" and self._is_new(message):
            self._call_answered().take(message)
            self._report()

    def _is_new(self, message: _Message) -> bool:
        return message.id not in self._reported and not (self._call and self._call.id == message.id)

    def _call_answered(self) -> _Call:
        """The call that a new reply belongs to."""
        self._report_broken()
        self._call = self._call or _Call(self._heard_at)
        return self._call

    def _report_broken(self) -> None:
        if self._call is not None and self._call.first_chunk_at is not None:
            self._report(error=_BROKEN, ended_at=self._heard_at)

    def _report(
        self,
        *,
        reason: events.FinishReason | None = None,
        error: ErrorInfo | None = None,
        ended_at: float | None = None,
    ) -> None:
        if (call := self._call) is None:
            return
        self._call = None
        self._reported.add(call.id)
        self._emit(
            events.ModelCall(
                started_at=call.started_at,
                ended_at=ended_at or time.time(),
                first_chunk_at=call.first_chunk_at,
                finish_reason="error" if error else reason or _REASONS.get(call.stop_reason),
                error=error.kind if error else None,
                usage=token_usage(msgspec.convert(call.counts, Tokens)),
                cache_creation_tokens=call.counts.get("cache_creation_input_tokens"),
                model=call.model,
                response_id=call.id,
            )
        )
