"""The error tree: one class for each `kind`, under `HostError`."""

from typing import ClassVar

from harness_protocol._data.result import AttemptResult, ErrorInfo, ErrorKind, TurnResult

_BY_KIND: dict[ErrorKind, type["HostError"]] = {}


class HostError(Exception):
    """The base of this library's errors. The message names the cause and the remedy.

    If the error ended a turn, `result` is that turn's result.
    """

    kind: ClassVar[ErrorKind]
    retryable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _BY_KIND.setdefault(cls.kind, cls)

    def __init__(self, message: str, *, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.retry_after_seconds = retry_after_seconds
        self.result: TurnResult | None = None

    @staticmethod
    def from_info(info: ErrorInfo) -> "HostError":
        return _BY_KIND[info.kind](info.message, retry_after_seconds=info.retry_after_seconds)

    @property
    def info(self) -> ErrorInfo:
        return ErrorInfo(self.kind, self.message, self.retryable, self.retry_after_seconds)

    def as_result(self, *, replay_safe: bool) -> AttemptResult:
        """A failed attempt, for a harness that knows whether a native tool may have run."""
        return AttemptResult(status="failed", error=self.info, replay_safe=replay_safe)


class ConfigError(HostError):
    """The config, a plugin or a tool's definition is wrong."""

    kind = "config"


class InputError(HostError):
    """The prompt, an image or an option is wrong."""

    kind = "input"


class SelectionError(HostError):
    """A pin or a restriction cannot be honoured. Nothing ran."""

    kind = "selection"


class HandshakeError(HostError):
    """The program is too old, has no version, or never answered."""

    kind = "handshake"


class BusyError(HostError):
    """Another turn or process holds the session."""

    kind = "busy"
    retryable = True


class StorageError(HostError):
    """The state directory or the database cannot be used."""

    kind = "storage"


class ModelError(HostError):
    """The model or its provider failed. Subclasses are the causes that we can tell apart."""

    kind: ClassVar[ErrorKind] = "model"


class AuthError(ModelError):
    """There is no credential, or the provider refused it."""

    kind = "auth"


class RateLimitError(ModelError):
    """Too many requests for now."""

    kind = "rate_limit"
    retryable = True


class UsageLimitError(ModelError):
    """The account's quota or credit is spent."""

    kind = "usage_limit"


class OverloadedError(ModelError):
    """The provider is overloaded, down or out of reach."""

    kind = "overloaded"
    retryable = True


class ContextOverflowError(ModelError):
    """The conversation does not fit the model's context window."""

    kind = "context_overflow"


class InvalidOutputError(HostError):
    """The final answer does not match the `output` schema."""

    kind = "invalid_output"


class TurnTimeoutError(HostError):
    """The turn ran past its `timeout`."""

    kind = "timeout"
    retryable = True


class BudgetError(HostError):
    """The turn went past its `max_tokens` or its `max_tool_calls`."""

    kind = "budget"


class StalledError(HostError):
    """The harness stopped answering."""

    kind = "stalled"
    retryable = True


class AbortedError(HostError):
    """The turn was interrupted although nobody asked for it."""

    kind = "aborted"
    retryable = True


class CrashedError(HostError):
    """The harness exited, or raised something that is not a `HostError`."""

    kind = "crashed"
    retryable = True


class ProtocolError(HostError):
    """A message broke the protocol or one of its limits."""

    kind = "protocol"


def for_http_status(status: int | None) -> type[ModelError]:
    """The class of a provider's HTTP failure, so that every runtime reads a status alike."""
    if status in (401, 403):
        return AuthError
    if status == 402:
        return UsageLimitError
    if status == 429:
        return RateLimitError
    if status is not None and (status == 408 or status >= 500):
        return OverloadedError
    return ModelError


__all__ = [
    "AbortedError",
    "AuthError",
    "BudgetError",
    "BusyError",
    "ConfigError",
    "ContextOverflowError",
    "CrashedError",
    "HandshakeError",
    "HostError",
    "InputError",
    "InvalidOutputError",
    "ModelError",
    "OverloadedError",
    "ProtocolError",
    "RateLimitError",
    "SelectionError",
    "StalledError",
    "StorageError",
    "TurnTimeoutError",
    "UsageLimitError",
    "for_http_status",
]
