"""The results of attempts and turns, and the rules for an empty or a `NO_REPLY` answer."""

import re
import unicodedata
from typing import Any, Literal

from harness_protocol._data.attempt import Binding
from harness_protocol._data.content import Media
from harness_protocol._data.record import Record

Status = Literal["completed", "failed", "interrupted"]
Outcome = Literal["empty", "reasoning-only", "planning-only"]
ThreadState = Literal["new", "resumed", "rebuilt"]
ErrorKind = Literal[
    "aborted",
    "auth",
    "budget",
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

SILENT_TOKEN = "NO_REPLY"

_TAGS = ("think", "thinking", "thought")
_TAG = f"(?:{'|'.join(_TAGS)})"
_OPENERS = (*(f"<{tag}>" for tag in _TAGS), "thinking:")
_THOUGHTS = re.compile(rf"(?:\s*<{_TAG}>.*?</{_TAG}>)+|\s*thinking:[^\n]*\n", re.I | re.S)
_OPEN_THOUGHT = re.compile(rf"\s*(?:<{_TAG}>|thinking:)", re.I)
_ENVELOPE = '{"action":"NO_REPLY"}'


class ErrorInfo(Record, frozen=True):
    """A failure as data.

    `retryable` says that the cause may be temporary. Whether it is safe to retry is a separate
    question, which the result's `replay_safe` answers.
    """

    kind: ErrorKind
    message: str
    retryable: bool = False
    retry_after_seconds: float | None = None

    @property
    def never_began(self) -> bool:
        """Whether this kind of error comes before any prompt is sent, so that a retry is safe."""
        return self.kind in ("config", "input", "selection", "handshake", "busy")


class TokenUsage(Record, frozen=True):
    """Token counts and their cost, None where unknown.

    The input count includes the cached tokens, and the output count includes the reasoning tokens.
    `cost_usd` is known only where the runtime reports it.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    reasoning_tokens: int | None = None
    total_tokens: int | None = None
    cost_usd: float | None = None

    def plus(self, other: "TokenUsage") -> "TokenUsage":
        """The sum. A count stays unknown only if neither side knows it."""
        pairs = ((getattr(self, n), getattr(other, n)) for n in TokenUsage.__struct_fields__)
        return TokenUsage(*(b if a is None else a + (b or 0) for a, b in pairs))


class AttemptResult(Record, frozen=True, kw_only=True):
    """A harness's account of an attempt. The answer itself travels as a `Message` event.

    Set `replay_safe` only when certain that no native tool ran. Set `model` to the bare id that
    answered, if the provider rerouted the request. A `binding` replaces the one that was given to
    `HostLink.bind`, and is stored in the same commit as the turn's result.
    """

    status: Status = "completed"
    error: ErrorInfo | None = None
    replay_safe: bool = False
    model: str | None = None
    binding: Binding | None = None


class AttemptSummary(Record, frozen=True, kw_only=True):
    """One model that a turn tried, and why it ended."""

    model: str
    runtime: str | None
    status: Status
    outcome: Outcome | None = None
    error: ErrorInfo | None = None


class TurnResult(Record, frozen=True, kw_only=True):
    """How a turn ended, what ran, and whether it is safe to send the same message again.

    `diff` is what changed in a git workspace during the turn, as a patch. It is None elsewhere.
    """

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
    diff: str | None = None


def classify_outcome(*, text: str, reasoning: str = "", plan: str = "") -> Outcome | None:
    """Why a completed turn has nothing to show, or None if it has. `NO_REPLY` is an answer."""
    if text.strip():
        return None
    if plan.strip():
        return "planning-only"
    return "reasoning-only" if reasoning.strip() else "empty"


def is_silent(text: str, *, has_media: bool = False) -> bool:
    """Whether the text is a deliberate `NO_REPLY`, with nothing else to deliver."""
    if has_media or SILENT_TOKEN not in text.upper():
        return False
    if thought := _THOUGHTS.match(text) or _OPEN_THOUGHT.match(text):
        text = text[thought.end() :]
    words = _trim(text).upper().split()
    return set(words) == {SILENT_TOKEN} or "".join(text.split()) == _ENVELOPE


def may_become_silent(text: str) -> bool:
    """Whether the start of a message could still turn out to be `NO_REPLY`."""
    if thought := _THOUGHTS.match(text):
        text = text[thought.end() :]
    if _OPEN_THOUGHT.match(text):
        return True
    if any(opener.startswith(text.lstrip().lower()) for opener in _OPENERS):
        return True
    if _ENVELOPE.startswith("".join(text.split())):
        return True
    *whole, last = _trim(text).upper().split() or [""]
    return set(whole) <= {SILENT_TOKEN} and SILENT_TOKEN.startswith(last)


def _trim(text: str) -> str:
    """Strip white space and punctuation. Backticks and angle brackets are symbols, and stay."""
    edging = (c for c in set(text) if c.isspace() or unicodedata.category(c).startswith("P"))
    return text.strip("".join(edging))
