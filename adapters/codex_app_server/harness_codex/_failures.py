"""What a failure of the model call means, from Codex's code for it and the provider's words."""

import re

from harness_codex._wire import Failure
from harness_protocol import errors
from harness_protocol.provider_errors import ProviderError, refused_part

_BY_CODE: dict[str, type[errors.ModelError]] = {
    "unauthorized": errors.AuthError,
    "usageLimitExceeded": errors.UsageLimitError,
    "sessionBudgetExceeded": errors.UsageLimitError,
    "apiKeySpendLimitExceeded": errors.UsageLimitError,
    "projectSpendLimitExceeded": errors.UsageLimitError,
    "organizationSpendLimitExceeded": errors.UsageLimitError,
    "rateLimitExceeded": errors.RateLimitError,
    "serverOverloaded": errors.OverloadedError,
    "internalServerError": errors.OverloadedError,
    "flexUnavailable": errors.OverloadedError,
    "policyCapacityUnavailable": errors.OverloadedError,
    "contextWindowExceeded": errors.ContextOverflowError,
}
_REMEDIES: dict[type[errors.ModelError], str] = {
    errors.AuthError: "check the provider's apiKey, or else the Codex login or OPENAI_API_KEY",
    errors.UsageLimitError: "wait for the limit to reset, or use another account or model",
    errors.RateLimitError: "try again later, or use another model",
    errors.ContextOverflowError: "compact or reset the session, or use a larger context window",
}
_TRANSPORT_CODES = (
    "httpConnectionFailed",
    "responseStreamConnectionFailed",
    "responseStreamDisconnected",
    "responseTooManyFailedAttempts",
)

# Where Codex's code is `other`, the status is still in the message.
_STATUS = re.compile(r"unexpected status (\d{3})")
_RETRYING = re.compile(r"\AReconnecting\.\.\. \d+/\d+(: )?")
_RATE_LIMIT = re.compile(r"\brate.limit", re.IGNORECASE)
_LOST_RESPONSE = re.compile("previous.response", re.IGNORECASE)
_DROPPED = "stream disconnected before completion"
_NEVER_CONNECTED = "error sending request"
_STATUS_500 = "experiencing high demand"  # Codex says this, whatever the provider said.
# While it retries, Codex gives these the code of a dropped reply, although none began.
_REFUSED = (_STATUS_500, "model is at capacity")
_REASON_LOST = "the provider failed with status 500, and Codex does not pass its reason on"


def _code_and_status(failure: Failure) -> tuple[str, int | None]:
    match failure.codex_error_info:
        case str(code) if code != "other":
            return code, None
        case dict(info) if info:
            code, details = next(iter(info.items()))
            return code, details.get("httpStatusCode") if isinstance(details, dict) else None
    if _DROPPED in failure.message:
        return "responseStreamDisconnected", None
    status = _STATUS.search(failure.message)
    return "other", int(status[1]) if status else None


def _text(failure: Failure) -> str:
    return ": ".join(filter(None, (failure.message, failure.additional_details)))


def describe(failure: Failure) -> str:
    """Codex's words, with the provider's sentence in place of any JSON that they quote."""
    if _STATUS_500 in _text(failure):
        return f"{failure.message}: {_REASON_LOST}" if failure.additional_details else _REASON_LOST
    before, brace, rest = _text(failure).partition("{")
    return before.removesuffix("[") + str(ProviderError.read(brace + rest)) if brace else before


def _kind(failure: Failure) -> type[errors.ModelError]:
    code, status = _code_and_status(failure)
    if _NEVER_CONNECTED in _text(failure):  # The words are Codex's, and the URL could mislead us.
        return errors.OverloadedError
    kind = _BY_CODE.get(code) or ProviderError.read(_text(failure), status).kind
    if kind is errors.ModelError and code in _TRANSPORT_CODES and status is None:
        # Of an error inside the stream, Codex passes on the message but not the code.
        if _RATE_LIMIT.search(_text(failure)):
            return errors.RateLimitError
        return errors.ModelError if _blames_content(failure) else errors.OverloadedError
    return kind


def _blames_content(failure: Failure) -> bool:
    # When a WebSocket has lost the previous response, Codex's retry sends the whole request.
    return bool(refused_part(_text(failure))) and not _LOST_RESPONSE.search(_text(failure))


def classify(failure: Failure, *, retry_after_seconds: float | None = None) -> errors.ModelError:
    kind = _kind(failure)
    reason = _RETRYING.sub("", describe(failure)).rstrip(".")  # No retry follows any more.
    code, _ = _code_and_status(failure)
    parts = [reason or f"Codex failed the turn ({code}) and gave no reason"]
    if retry_after_seconds is not None:
        parts.append(f"the next try was {retry_after_seconds:.0f} s away")
    message = "; ".join(filter(None, (*parts, _REMEDIES.get(kind))))
    return kind(message, retry_after_seconds=retry_after_seconds)


def refused_image(failure: Failure, *, is_new: bool) -> errors.ModelError | None:
    """The likely meaning of a last failure, on a server other than OpenAI's.

    llama.cpp refuses an image with the status 500. If we took that for an outage, the image would
    stay in the thread and fail every later turn. `is_new` says that this turn has added one.
    """
    if _STATUS_500 not in failure.message:
        return None
    if is_new:
        return errors.ModelError(f"{_REASON_LOST}; its model may not take images")
    return errors.OverloadedError(f"{_REASON_LOST}; it may be down, or may refuse an earlier image")


def is_hopeless(failure: Failure) -> bool:
    """Whether Codex's retries would only delay the same failure.

    A 403 does not count, because it may come from a proxy that refuses only WebSockets.
    """
    kind = _kind(failure)
    if kind is errors.ModelError:
        return _blames_content(failure)
    return not kind.retryable and _code_and_status(failure)[1] != 403


def is_rate_limit(failure: Failure) -> bool:
    return _kind(failure) is errors.RateLimitError


def broke_a_reply(failure: Failure) -> bool:
    """Whether the model may have begun to reply, in which case a tool call may have run.

    A provider that refuses a request does so before the model's first word, even in a stream.
    """
    if _code_and_status(failure) != ("responseStreamDisconnected", None):
        return False
    never_began = any(words in _text(failure) for words in (_NEVER_CONNECTED, *_REFUSED))
    return not never_began and _kind(failure) is errors.OverloadedError
