"""What a request must pass before its route sees it: the limits on its body, and its origin."""

from collections.abc import Collection

import anyio
from starlette.datastructures import Headers
from starlette.types import Message, Receive

from harness_host.http._errors import HttpError
from harness_protocol.errors import InputError, TurnTimeoutError


class BoundedBody:
    """Stands in for ASGI's `receive`, and raises once the body is too large or too late.

    It bounds whoever reads the body, which may also be the user's `authorize`.
    """

    def __init__(self, receive: Receive, headers: Headers, max_bytes: int, seconds: float) -> None:
        self._receive, self._max_bytes, self._seconds = receive, max_bytes, seconds
        length = headers.get("content-length", "")
        self._declared = float(length) if length.isdecimal() else 0
        self._received = 0
        self._deadline: float | None = None

    async def __call__(self) -> Message:
        self._require_room(self._declared)
        self._deadline = self._deadline or anyio.current_time() + self._seconds
        with anyio.CancelScope(deadline=self._deadline):
            message = await self._receive()
            self._received += len(message.get("body", b""))
            self._require_room(self._received)
            return message
        late = TurnTimeoutError(f"the body did not arrive within {self._seconds:g} s")
        raise HttpError(408, late, {"connection": "close"})

    def _require_room(self, size: float) -> None:
        if size > self._max_bytes:
            limit = f"the body is over the limit of {self._max_bytes:,} bytes"
            raise HttpError(413, InputError(limit))


def require_json(headers: Headers) -> None:
    """A form cannot send a bearer token. So with one any type will do, such as `curl -d` gives."""
    if not (_is_json(headers) or _has_token(headers)):
        raise HttpError(415, InputError("the header `Content-Type` must be application/json"))


def refuse_forgery(headers: Headers, trusted_origins: Collection[str]) -> None:
    """Refuse a POST that another site's page could have made a browser send, with its cookies.

    A browser asks us first before it sends JSON to another origin. Any other POST names its origin.
    A token does not clear it of suspicion, since a proxy may have made that from a cookie.
    """
    if _is_json(headers) or ("*" in trusted_origins and _has_token(headers)):
        return
    if "content-type" in headers:
        require_json(headers)
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    if site is not None:
        is_own = site in ("same-origin", "none")
    else:  # Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback.
        is_own = origin is None or origin.partition("://")[2] == headers.get("host")
    if not (is_own or origin in trusted_origins):
        refusal = "a POST from another origin needs the header `Content-Type: application/json`"
        raise HttpError(403, InputError(refusal))


def _is_json(headers: Headers) -> bool:
    return headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"


def _has_token(headers: Headers) -> bool:
    return headers.get("authorization", "").lower().startswith("bearer ")
