"""How attempts and turns end."""

from typing import Any, Literal

from harness_protocol._content import Media
from harness_protocol._record import Record

Status = Literal["completed", "failed", "interrupted"]
Outcome = Literal["empty", "reasoning-only", "planning-only"]
ThreadState = Literal["new", "resumed", "rebuilt"]
ErrorKind = Literal[
    "aborted",
    "auth",
    "busy",
    "config",
    "context_overflow",
    "crashed",
    "handshake",
    "input",
    "invalid_output",
    "model",
    "overloaded",
    "protocol",
    "rate_limit",
    "selection",
    "stalled",
    "storage",
    "timeout",
    "usage_limit",
]


class ErrorInfo(Record, frozen=True):
    """A failure as data. `retryable` says that it may pass; `replay_safe`, that a retry is safe."""

    kind: ErrorKind
    message: str
    retryable: bool = False
    retry_after_seconds: float | None = None


class TokenUsage(Record, frozen=True):
    """Token counts, None where unknown. Cached tokens are part of input, reasoning of output."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    reasoning_tokens: int | None = None
    total_tokens: int | None = None

    def plus(self, other: "TokenUsage") -> "TokenUsage":
        """The sum. A count stays unknown only if neither side knows it."""
        pairs = ((getattr(self, n), getattr(other, n)) for n in TokenUsage.__struct_fields__)
        return TokenUsage(*(b if a is None else a + (b or 0) for a, b in pairs))


class AttemptResult(Record, frozen=True, kw_only=True):
    """A harness's account of an attempt. The answer itself travels as a `Message` event.

    Set `replay_safe` only when certain that no native tool ran. Set `model` to the bare id that
    answered, if the provider rerouted the request.
    """

    status: Status = "completed"
    error: ErrorInfo | None = None
    replay_safe: bool = False
    model: str | None = None


class AttemptSummary(Record, frozen=True, kw_only=True):
    """One model that a turn tried, and why it ended."""

    model: str
    runtime: str | None
    status: Status
    outcome: Outcome | None = None
    error: ErrorInfo | None = None


class TurnResult(Record, frozen=True, kw_only=True):
    """How a turn ended, what ran, and whether it is safe to send the same message again."""

    status: Status
    text: str = ""
    media: tuple[Media, ...] = ()
    output: Any = None
    silent: bool = False
    outcome: Outcome | None = None
    steered: bool = False
    model: str | None = None
    runtime: str | None = None
    runtime_version: str | None = None
    thread: ThreadState | None = None
    usage: TokenUsage = TokenUsage()
    replay_safe: bool = True
    attempts: tuple[AttemptSummary, ...] = ()
    error: ErrorInfo | None = None
