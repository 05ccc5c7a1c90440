"""A provider's error, as one of ours. The code decides, then the status."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from harness_protocol.errors import (
    AuthError,
    ContextOverflowError,
    ModelError,
    OverloadedError,
    RateLimitError,
    UsageLimitError,
    for_http_status,
)

_CODES: dict[type[ModelError], str] = {
    AuthError: "invalid_api_key authentication_error permission_error API_KEY_INVALID",
    UsageLimitError: "insufficient_quota usage_limit_reached usage_not_included billing_error "
    "billing_hard_limit_reached billing_not_active",
    RateLimitError: "rate_limit_exceeded rate_limit_error RESOURCE_EXHAUSTED",
    OverloadedError: "server_error server_is_overloaded service_unavailable slow_down "
    "overloaded_error api_error timeout_error UNAVAILABLE",
    ContextOverflowError: "context_length_exceeded exceed_context_size_error request_too_large",
}
_BY_CODE = {code: cls for cls, codes in _CODES.items() for code in codes.split()}
# Anthropic, vLLM and Gemini give these the code of any other bad request.
_BY_WORDING: dict[type[ModelError], str] = {
    ContextOverflowError: "prompt is too long|maximum context length|input token count .*exceeds",
    UsageLimitError: "credit balance is too low",
    AuthError: "API key not valid|pass a valid API key",
}
_REMEDIES: dict[type[ModelError], str] = {
    AuthError: "check the provider's apiKey",
    UsageLimitError: "add credit, or use another model",
    RateLimitError: "wait, or configure fallbacks",
    OverloadedError: "try again, or configure fallbacks",
    ContextOverflowError: "lower contextTokens to the model's window, or send less",
    ModelError: "check the model's id and the provider's baseUrl, api and params",
}
_MAX_MESSAGE_CHARS = 2000


def http_failure(status: int, body: bytes, headers: Mapping[str, str]) -> ModelError:
    try:
        error = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        error = body.decode(errors="replace")
    failure = provider_failure(error, status)
    failure.retry_after_seconds = _retry_after(headers)
    return failure


def provider_failure(error: Any, status: int | None = None) -> ModelError:
    """Read an error body. Inside a stream there is no `status`, unless the body repeats it."""
    fields = _fields(error)
    message = " ".join(str(fields.get("message") or fields.get("detail") or "no reason").split())
    codes = [fields.get(name) for name in ("code", "type", "status")]
    status = status or next((code for code in codes if isinstance(code, int)), None)
    cls = _classify([code for code in codes if isinstance(code, str)], status, message)
    said = f"HTTP {status}" if status else "an error"
    return cls(f"the provider sent {said}: {message[:_MAX_MESSAGE_CHARS]}; {_REMEDIES[cls]}")


def _classify(codes: list[str], status: int | None, message: str) -> type[ModelError]:
    by_code = next((_BY_CODE[code] for code in codes if code in _BY_CODE), None)
    by_status = for_http_status(status)
    # Ollama says `api_error` for a missing model too, which no retry will mend.
    if by_code and not (by_code is OverloadedError and status):
        return by_code
    if by_status is not ModelError:
        return by_status
    worded = (cls for cls, words in _BY_WORDING.items() if re.search(words, message))
    return next(worded, ModelError)


def _fields(error: Any) -> dict[str, Any]:
    if isinstance(error, list) and error:  # Gemini
        error = error[0]
    if isinstance(error, dict) and error.get("error"):
        error = error["error"]
    return error if isinstance(error, dict) else {"message": error}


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
