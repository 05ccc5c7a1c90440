"""Reading a model provider's error, so that every runtime gives it the same kind and words."""

import json
import re
from contextlib import suppress
from typing import Any, Literal

from harness_protocol._data.record import Record
from harness_protocol.errors import (
    AuthError,
    ContextOverflowError,
    ModelError,
    OverloadedError,
    RateLimitError,
    UsageLimitError,
    for_http_status,
)

__all__ = ["ProviderError", "refused_part"]

_CODES: dict[type[ModelError], str] = {
    AuthError: "invalid_api_key authentication_error permission_error API_KEY_INVALID",
    UsageLimitError: "insufficient_quota usage_limit_reached usage_not_included billing_error "
    "billing_hard_limit_reached billing_not_active",
    RateLimitError: "rate_limit_exceeded rate_limit_error RESOURCE_EXHAUSTED",
    OverloadedError: "server_error server_is_overloaded service_unavailable slow_down "
    "overloaded_error api_error timeout_error UNAVAILABLE",
    ContextOverflowError: "context_length_exceeded exceed_context_size_error request_too_large",
}
_BY_CODE = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
_TELLS_NOTHING = ("error", "invalid_request_error", "BadRequestError", "INVALID_ARGUMENT")

# Many servers give these the code of any other bad request, and some even the status 500.
_OVERFLOW = (
    r"(prompt|input) is too long|maximum (context|prompt|model) length|input token count .*exceeds"
    r"|exceeds? (the )?(available |model's |max(imum)? )?context (size|length|window|limit)"
    r"|context size has been exceeded|(greater|longer) than the (model's )?context length"
    r"|context length of only|reduce the length of the messages"
)
_BY_WORDING: dict[type[ModelError], str] = {
    UsageLimitError: "credit balance is too low",
    AuthError: "API key not valid|pass a valid API key",
}
# After a hyphen, such a word is a part of a model's name.
_MEDIA = r"(?<![a-z-])(images?|vision|multi-?modal|mmproj|pdf|audio|media.type)(?![a-z])"
_UNSUPPORTED = r"not support|unsupported|not a multi|missing data required|failed to (load|decode)"
# llama.cpp and Ollama answer these with the status 500, although no retry can mend them.
_PERMANENT = (
    r"requires --jinja|unsupported param|roles must alternate|jinja exception"
    r"|unable to generate parser|schema conversion failed|failed to parse (messages|tools)"
    r"|does not support tools|requires more system memory"
)
_REASONING = (
    r"encrypted.content|thought.signature|signature.{0,40}thinking|thinking.{0,40}signature"
    r"|thinking`? blocks?|\brs_\w+|required 'reasoning' item|previous.response|earlier reasoning"
)
_MAX_MESSAGE_CHARS = 2000
_MAX_WRAPPERS = 4  # A gateway quotes the error of the provider behind it.


class ProviderError(Record, frozen=True):
    """What a provider said of a failed request. `str()` gives it as one line, with no JSON."""

    message: str
    codes: tuple[str, ...] = ()
    status: int | None = None

    @classmethod
    def read(cls, error: object, status: int | None = None) -> "ProviderError":
        """Read a decoded body, or a text that may quote one, as a program's own message does."""
        codes: list[object] = []
        for _ in range(_MAX_WRAPPERS):
            if not (fields := _fields(error)):
                break
            codes += (fields.get(name) for name in ("code", "type", "status"))
            error = _reason(fields)
        return cls(
            " ".join(str(error or "no reason")[:_MAX_MESSAGE_CHARS].split()),
            tuple(code[:100] for code in codes if code and isinstance(code, str)),
            status or next((c for c in codes if isinstance(c, int) and 400 <= c < 600), None),
        )

    def __str__(self) -> str:
        code = next((code for code in self.codes if code not in _TELLS_NOTHING), None)
        is_news = code is not None and code not in _BY_CODE and code not in self.message
        return f"{self.message} ({code})" if is_news else self.message

    @property
    def kind(self) -> type[ModelError]:
        """The class of the failure. The code decides first, then the status, then the wording."""
        by_code = next((_BY_CODE[code] for code in self.codes if code in _BY_CODE), None)
        by_status = for_http_status(self.status)
        if by_code is not None and by_code is not OverloadedError:
            return by_code
        if by_status not in (ModelError, OverloadedError):
            return by_status
        if _says(self.message, _OVERFLOW):
            return ContextOverflowError
        refuses_media = _says(self.message, _MEDIA) and _says(self.message, _UNSUPPORTED)
        if refuses_media or _says(self.message, _PERMANENT):
            return ModelError
        # Ollama says `api_error` for a missing model too, so a status overrules such a code.
        if by_status is OverloadedError or (by_code and not self.status):
            return OverloadedError
        worded = (kind for kind, words in _BY_WORDING.items() if _says(self.message, words))
        return next(worded, ModelError)


def refused_part(message: str) -> Literal["media", "reasoning"] | None:
    """The part of the conversation that the message of a `model` error blames, if it names one.

    `reasoning` is what a provider has sealed or signed for one account, and only a thread holds.
    """
    if _says(message, _REASONING):
        return "reasoning"
    return "media" if _says(message, _MEDIA) else None


def _says(message: str, words: str) -> bool:
    return re.search(words, message, re.IGNORECASE) is not None


def _fields(error: object) -> dict[str, Any]:
    if isinstance(error, str) and (start := error.find("{")) >= 0:
        with suppress(ValueError, RecursionError):
            error = json.JSONDecoder().raw_decode(error, start)[0]
    if isinstance(error, list) and error:  # Gemini
        error = error[0]
    if not isinstance(error, dict):
        return {}
    if isinstance(inner := error.get("error"), dict):
        return inner
    return error if error.keys() & {"error", "message", "detail", "code"} else {}


def _reason(fields: dict[str, Any]) -> object:
    metadata = fields.get("metadata")  # OpenRouter keeps the real reason here.
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    return raw or fields.get("message") or fields.get("detail") or fields.get("error")
