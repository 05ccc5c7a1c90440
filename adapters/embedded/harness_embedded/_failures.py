"""A provider's error, as one of ours, and what its headers say of a retry."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

import msgspec

from harness_protocol.errors import (
    AuthError,
    ContextOverflowError,
    ModelError,
    OverloadedError,
    RateLimitError,
    UsageLimitError,
)
from harness_protocol.provider_errors import ProviderError

_REMEDIES: dict[type[ModelError], str] = {
    AuthError: "check the provider's apiKey",
    UsageLimitError: "add credit, or use another model",
    RateLimitError: "wait, or configure fallbacks",
    OverloadedError: "try again, or configure fallbacks",
    ContextOverflowError: "lower contextTokens to the model's window, or send less",
    ModelError: "check the model's id and the provider's baseUrl, api and params",
}
# Local servers answer a part that they do not know, such as a file, with the status 500 or 501.
_UNKNOWN_PART = re.compile(r"(?i)(unsupported|unknown|invalid) (content|part)\S* ?(part )?type")


class Refusal(ModelError):
    """The provider will never take this request, but may take a changed one. `said` is why."""

    said = ""


def http_failure(status: int, body: bytes, headers: Mapping[str, str]) -> ModelError:
    try:
        error = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        error = body.decode(errors="replace")
    failure = provider_failure(error, status)
    failure.retry_after_seconds = _retry_after(headers)
    return failure


def provider_failure(body: object, status: int | None = None) -> ModelError:
    """Read an error's body. Inside a stream there is no `status`, unless the body repeats it."""
    error = ProviderError.read(body, status)
    what = f"HTTP {error.status}" if error.status else "an error"
    is_lasting = error.kind is OverloadedError and _UNKNOWN_PART.search(error.message)
    kind = ModelError if is_lasting else error.kind
    message = f"the provider sent {what}: {error}; {_REMEDIES[kind]}"
    if kind is not ModelError:
        return kind(message)
    refusal = Refusal(message)
    refusal.said = str(error)
    return refusal


def should_retry(status: int, headers: Mapping[str, str]) -> bool | None:
    """Whether a response settles if its request is retried. None leaves that to the error."""
    advice = headers.get("x-should-retry")
    if advice == "false":
        return False
    return True if status == 409 or (status >= 400 and advice == "true") else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("retry-after", "")
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif ":" in value:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        else:
            seconds = float(value)
    except ValueError:
        return None
    return max(seconds, 0) if math.isfinite(seconds) else None
