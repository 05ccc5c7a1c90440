"""An agent's error reply, as one of our errors."""

import re
from collections.abc import Sequence

import msgspec

from harness_acp._wire import AUTH_REQUIRED, AuthMethod
from harness_protocol import HostError, errors
from harness_protocol.transport import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    REQUEST_CANCELLED,
    RpcError,
)

_BY_CODE: dict[int, type[HostError]] = {
    AUTH_REQUIRED: errors.AuthError,
    INVALID_PARAMS: errors.ProtocolError,
    INVALID_REQUEST: errors.ProtocolError,
    METHOD_NOT_FOUND: errors.ProtocolError,
    REQUEST_CANCELLED: errors.AbortedError,
}
_STATUS_KEYS = ("status", "statusCode", "httpStatus")
# ACP has no codes for a model's failures, and opencode passes on only the provider's sentence.
_BY_WORDING: dict[str, type[HostError]] = {
    r"insufficient_quota|exceeded your current quota|usage.limit|credit balance|\b402\b": (
        errors.UsageLimitError
    ),
    r"context.(length|window|overflow)|ContextOverflow|prompt is too long": (
        errors.ContextOverflowError
    ),
    r"rate.limit|too many requests|\b429\b": errors.RateLimitError,
    r"api.?key|unauthori[sz]ed|authentication|AuthError|\b40[13]\b": errors.AuthError,
    r"overloaded|service unavailable|\b(50[0234]|529)\b": errors.OverloadedError,
}
_LONGEST_DETAIL = 1000


def classify(error: RpcError, agent: str, logins: Sequence[AuthMethod]) -> HostError:
    """Classify by ACP's code, else by an HTTP status, and only then by wording."""
    said = error.message
    if error.data:
        said += f" {msgspec.json.encode(error.data).decode()[:_LONGEST_DETAIL]}"
    kind = _BY_CODE.get(error.code) or _by_status(error) or _by_wording(said)
    if kind is errors.AuthError:
        ways = "; ".join(way.description or way.name for way in logins)
        said += ". Log in with the agent itself, or put its key in the harness's env"
        said += f" (it offers: {ways})" if ways else ""
    return kind(f"{agent} answered: {said}")


def _by_status(error: RpcError) -> type[HostError] | None:
    data = error.data if isinstance(error.data, dict) else {}
    for status in (error.code, *map(data.get, _STATUS_KEYS)):
        if isinstance(status, int) and 400 < status < 600:  # A 400 tells nothing.
            return errors.for_http_status(status)
    return None


def _by_wording(said: str) -> type[HostError]:
    kinds = (kind for words, kind in _BY_WORDING.items() if re.search(words, said, re.IGNORECASE))
    return next(kinds, errors.ModelError)
