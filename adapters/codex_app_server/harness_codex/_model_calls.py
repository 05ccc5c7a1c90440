"""A turn's model calls, for its trace, worked out from the order of Codex's notifications."""

import time
from collections.abc import Callable

from harness_codex import _failures, _wire
from harness_protocol import AttemptResult, ErrorInfo, TokenUsage, events

_TEXTS = ("agentMessage", "reasoning", "plan")


class ModelCalls:
    """Reports each model call of one turn, without those of its subagents.

    Codex marks a call only by its token count, which comes after the call's tools have run, or by
    its error. So we take a call to begin at the mark before it, and to end with its last text or
    as its first tool starts.
    """

    def __init__(self, emit: Callable[[events.HarnessEvent], None]) -> None:
        self._emit = emit
        self._model: str | None = None
        self._begin()

    def _begin(self) -> None:
        self._started_at = time.time()
        self._first_output_at: float | None = None
        self._ended_at: float | None = None
        self._reason: events.FinishReason | None = None

    def hear(self, report: object, *, is_end: bool) -> None:
        """Take a decoded notification of the turn. `is_end` says that it completes an item."""
        match report:
            case _wire.ItemReport(item) if item.type in _wire.ECHOES:
                if self._first_output_at is None:
                    self._begin()
            case _wire.ItemReport(item) if item.type in _TEXTS:
                answered = is_end and item.type == "agentMessage" and item.phase != "commentary"
                self._note_output("stop" if answered else None, is_end=is_end)
            case _wire.ItemReport(item):
                # A command that was left running can end in the middle of a later call.
                if not is_end and item.type not in ("contextCompaction", "subAgentActivity"):
                    self.note_tool_call()
            case _wire.PlanReport():
                self.note_tool_call()
            case _wire.Reroute():
                self._model = report.to_model
            case _wire.ErrorReport():
                self._report(error=_failures.classify(report.error).info)

    def note_tool_call(self) -> None:
        self._note_output("tool_call", is_end=True)

    def count(self, tokens: _wire.Tokens) -> None:
        """Take the token count that marks a call."""
        given, made = tokens.input_tokens, tokens.output_tokens
        if given or made:
            cached, reasoning = tokens.cached_input_tokens, tokens.reasoning_output_tokens
            self._report(usage=TokenUsage(given, made, cached, reasoning, given + made))

    def close(self, result: AttemptResult | None, *, was_stopped: bool) -> None:
        """Report a call that has given output, but was never marked."""
        if self._first_output_at is None:
            return
        if self._reason is not None:
            self._report()
        elif was_stopped:
            self._reason, self._ended_at = "interrupted", None
            self._report()
        else:
            self._report(error=result.error if result else None)

    def _note_output(self, reason: events.FinishReason | None, *, is_end: bool) -> None:
        if self._reason != "tool_call":
            now = time.time()
            self._first_output_at = self._first_output_at or now
            self._reason, self._ended_at = reason, now if is_end else None

    def _report(self, *, usage: TokenUsage | None = None, error: ErrorInfo | None = None) -> None:
        call = events.ModelCall(
            started_at=self._started_at,
            ended_at=self._ended_at or time.time(),
            first_chunk_at=self._first_output_at,
            finish_reason="error" if error else self._reason,
            error=error.kind if error else None,
            usage=usage or TokenUsage(),
            model=self._model,
        )
        self._emit(call)
        self._begin()
