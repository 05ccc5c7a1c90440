"""The CLI's error codes, as our errors."""

from harness_claude._launch import how_to_log_in
from harness_protocol import errors

# In order of precedence: a spent quota comes as a 429, and an interrupt as any error.
_BY_CODE: dict[str, type[errors.HostError]] = {
    "aborted_streaming": errors.AbortedError,
    "aborted_tools": errors.AbortedError,
    "prompt_too_long": errors.ContextOverflowError,
    "blocking_limit": errors.ContextOverflowError,
    "billing_error": errors.UsageLimitError,
    "insufficient_quota": errors.UsageLimitError,
    "authentication_failed": errors.AuthError,
    "rate_limit": errors.RateLimitError,
    "rate_limit_error": errors.RateLimitError,
    "server_error": errors.OverloadedError,
    "overloaded_error": errors.OverloadedError,
}


def classify(
    message: str, codes: set[str | None], status: int | None, retry_after: float | None = None
) -> errors.HostError:
    """The error for the codes that the CLI gave, or else for the HTTP status."""
    known = (kind for code, kind in _BY_CODE.items() if code in codes)
    kind = next(known, errors.for_http_status(status))
    # A `rate_limit_event` says so of a spent subscription, even while paid usage carries on.
    if kind is errors.RateLimitError and "rejected" in codes:
        kind = errors.UsageLimitError
    remedy = f" ({how_to_log_in()})" if kind is errors.AuthError else ""
    return kind(f"claude-cli: {message}{remedy}", retry_after_seconds=retry_after)
