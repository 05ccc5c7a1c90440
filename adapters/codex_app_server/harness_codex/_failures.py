"""What a failure of the model call means, from Codex's code for it."""

import re

from harness_codex._wire import Failure
from harness_protocol import errors

_BY_CODE: dict[str, type[errors.ModelError]] = {
    "unauthorized": errors.AuthError,
    "usageLimitExceeded": errors.UsageLimitError,
    "sessionBudgetExceeded": errors.UsageLimitError,
    "apiKeySpendLimitExceeded": errors.UsageLimitError,
    "projectSpendLimitExceeded": errors.UsageLimitError,
    "organizationSpendLimitExceeded": errors.UsageLimitError,
    "insufficient_quota": errors.UsageLimitError,
    "rateLimitExceeded": errors.RateLimitError,
    "serverOverloaded": errors.OverloadedError,
    "internalServerError": errors.OverloadedError,
    "flexUnavailable": errors.OverloadedError,
    "policyCapacityUnavailable": errors.OverloadedError,
    "contextWindowExceeded": errors.ContextOverflowError,
    "context_length_exceeded": errors.ContextOverflowError,
}
_REMEDIES: dict[type[errors.ModelError], str] = {
    errors.AuthError: "check the provider's apiKey, or else the Codex login or OPENAI_API_KEY",
    errors.UsageLimitError: "wait for the limit to reset, or use another account or model",
    errors.RateLimitError: "try again later, or use another model",
    errors.ContextOverflowError: "compact or reset the session",
}
_TRANSPORT_CODES = (
    "httpConnectionFailed",
    "responseStreamConnectionFailed",
    "responseStreamDisconnected",
    "responseTooManyFailedAttempts",
)

# Where Codex's code is `other`, the status or the provider's own code is still in the message.
_STATUS = re.compile(r"unexpected status (\d{3})")
_PROVIDER_CODE = re.compile(r'"code":\s*"(\w+)"')
_RETRYING = re.compile(r"\AReconnecting\.\.\. \d+/\d+(: )?")
_DROPPED = "stream disconnected before completion"
_NEVER_CONNECTED = "error sending request"


def _code_and_status(failure: Failure) -> tuple[str, int | None]:
    match failure.codex_error_info:
        case str(code) if code != "other":
            return code, None
        case dict(info) if info:
            code, details = next(iter(info.items()))
            return code, details.get("httpStatusCode") if isinstance(details, dict) else None
    status, named = _STATUS.match(failure.message), _PROVIDER_CODE.search(failure.message)
    if failure.message.startswith(_DROPPED):
        return "responseStreamDisconnected", None
    return named[1] if named else "other", int(status[1]) if status else None


def describe(failure: Failure) -> str:
    return ": ".join(filter(None, (failure.message, failure.additional_details)))


def classify(failure: Failure) -> errors.ModelError:
    code, status = _code_and_status(failure)
    if code in _TRANSPORT_CODES and status is None:
        kind: type[errors.ModelError] = errors.OverloadedError
    else:
        kind = _BY_CODE.get(code) or errors.for_http_status(status)
    reason = _RETRYING.sub("", describe(failure)).rstrip(".")  # No retry follows any more.
    message = reason or f"Codex failed the turn ({code}) and gave no reason"
    return kind("; ".join(filter(None, (message, _REMEDIES.get(kind)))))


def is_hopeless(failure: Failure) -> bool:
    """Whether Codex's retries would only delay the same failure.

    A 403 does not count, because it may come from a proxy that refuses only WebSockets.
    """
    code, status = _code_and_status(failure)
    return status in (401, 402) or _BY_CODE.get(code) in (errors.UsageLimitError, errors.AuthError)


def broke_a_reply(failure: Failure) -> bool:
    """Whether the model may have begun to reply, in which case a tool call may have run."""
    dropped = _code_and_status(failure) == ("responseStreamDisconnected", None)
    return dropped and _NEVER_CONNECTED not in describe(failure)
