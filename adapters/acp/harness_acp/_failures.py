"""An agent's report of a failure, as one of our errors."""

import re
from collections.abc import Sequence

import msgspec

from harness_protocol import HostError, errors
from harness_protocol._acp import AUTH_REQUIRED, RESOURCE_NOT_FOUND, AuthMethod
from harness_protocol.provider_errors import ProviderError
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
_STATUS_IN_TEXT = re.compile(r"(?:status:?|API Error:) ([45]\d\d)\b")
# ACP has no codes for a model's failures, and agents put the provider's error in their own words.
_BY_WORDING: dict[type[HostError], str] = {
    errors.UsageLimitError: r"insufficient_quota|exceeded your current quota|quota exceeded\."
    r"|usage.?limit|credit balance|billing_error|\b402\b",
    errors.ContextOverflowError: r"context.(length|window|overflow)|ContextOverflow",
    errors.RateLimitError: r"rate.limit|too many requests|\b429\b",
    errors.AuthError: r"api.?key|unauthori[sz]ed|authentication|AuthError|\b40[13]\b",
    errors.OverloadedError: r"overloaded|service unavailable|high demand|at capacity|server_error"
    r"|stream disconnected|connection failed|\b(50[0234]|529)\b",
}
_LONGEST_DETAIL = 1000
_CODEX_STATUS_500 = "currently experiencing high demand"


def classify(error: RpcError, agent: str, logins: Sequence[AuthMethod]) -> HostError:
    """Classify by ACP's code, else as the provider's error, and only then by the agent's words."""
    said = error.message
    if error.data:
        said += f" {msgspec.json.encode(error.data).decode()[:_LONGEST_DETAIL]}"
    kind = _BY_CODE.get(error.code) or _kind(said, _status(error))
    if kind is errors.AuthError:
        ways = "; ".join(way.description or way.name for way in logins)
        said += ". Log in with the agent itself, or put its key in the harness's env"
        said += f" (it offers: {ways})" if ways else ""
    return kind(f"{agent} answered: {said}")


def from_text(said: str) -> HostError:
    """The error for a failure that the agent told only in words."""
    if _CODEX_STATUS_500 in said:
        # llama.cpp refuses an image so. Since we name one, the host tries a repeat without any.
        return errors.OverloadedError(
            "the provider answered with the status 500, and Codex does not pass on why; it may be "
            "down, or may refuse an image"
        )
    return _kind(said)(f"the agent failed: {ProviderError.read(said.strip())}")


def is_unknown_session(error: RpcError) -> bool:
    return error.code in (RESOURCE_NOT_FOUND, INVALID_PARAMS)


def _status(error: RpcError) -> int | None:
    data = error.data if isinstance(error.data, dict) else {}
    statuses = (error.code, *map(data.get, _STATUS_KEYS))
    return next((s for s in statuses if isinstance(s, int) and 400 <= s < 600), None)


def _kind(said: str, status: int | None = None) -> type[HostError]:
    if status is None and (found := _STATUS_IN_TEXT.search(said)):
        status = int(found[1])
    kind = ProviderError.read(said, status).kind
    worded = [each for each, words in _BY_WORDING.items() if re.search(words, said, re.IGNORECASE)]
    if kind is errors.RateLimitError and errors.UsageLimitError in worded:
        return errors.UsageLimitError  # Providers send both with the status 429.
    is_open = kind is errors.ModelError and status in (None, 400)  # A 400 tells nothing.
    return worded[0] if is_open and worded else kind
