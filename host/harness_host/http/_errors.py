"""How a failure becomes a response: one shape of JSON, and a status that fits."""

import logging
import math
from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from harness_host import Host, HostError
from harness_host._errors import ConflictError, ForbiddenError, NotFoundError
from harness_protocol import ErrorInfo, Record, errors

log = logging.getLogger("harness_host")

RETRY_SECONDS = 1.0

# The first class that fits decides. Any other `HostError` is a fault of the server's.
_STATUSES: dict[type[HostError], int] = {
    NotFoundError: 404,
    ForbiddenError: 403,
    ConflictError: 409,
    errors.InputError: 400,
    errors.AuthError: 401,
    errors.BusyError: 409,
    errors.SelectionError: 422,
    errors.RateLimitError: 429,
    errors.UsageLimitError: 429,
    errors.AbortedError: 503,
    errors.OverloadedError: 503,
    errors.StorageError: 503,
}
_CLASSES: dict[int, type[HostError]] = {
    401: errors.AuthError,
    403: errors.AuthError,
    429: errors.RateLimitError,
    503: errors.OverloadedError,
}


class ErrorBody(Record, frozen=True):
    """The body of every response whose status is 400 or above."""

    error: ErrorInfo


class HttpError(Exception):
    """One of our errors with the status to answer it with. Raise it where HTTP has its own."""

    def __init__(
        self, status: int, error: HostError, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(error.message)
        self.status, self.info, self.headers = status, error.info, dict(headers or {})

    def response(self) -> Response:
        response = json_response(ErrorBody(self.info), self.status, self.headers)
        if self.status == 401:
            response.headers.setdefault("www-authenticate", "Bearer")
        if (seconds := self.info.retry_after_seconds) is not None:
            response.headers.setdefault("retry-after", str(math.ceil(seconds)))
        return response


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # The same URL gives each caller something else, so no cache may keep it.
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff", **(headers or {})}
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def stopping() -> HostError:
    return errors.AbortedError(
        "this server is not running; try again", retry_after_seconds=RETRY_SECONDS
    )


def as_http_error(error: Exception, host: Host) -> HttpError:
    """What to tell the caller. An error that we did not expect is logged, and its text withheld."""
    match error:
        case HttpError():
            return error
        case HostError():
            fitting = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
            return HttpError(next(fitting, 500), error)
        case HTTPException(status_code=status):  # From the user's `authorize`.
            kind = _CLASSES.get(status, errors.InputError if status < 500 else errors.CrashedError)
            return HttpError(status, kind(str(error.detail)), error.headers)
        case RuntimeError() if not takes_turns(host):
            return HttpError(503, stopping())
    log.error("an HTTP request failed", exc_info=error)
    return HttpError(500, errors.CrashedError("the server failed; its log has the cause"))


def takes_turns(host: Host) -> bool:
    """Whether the host is open, and has not begun to close."""
    try:
        return host._open_scheduler().takes_turns
    except RuntimeError:
        return False
