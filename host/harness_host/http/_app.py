"""The ASGI app: it finds a request's route, authorizes the caller, and sends the answer."""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from harness_host import Host
from harness_host._api.arguments import check_count
from harness_host._errors import NotFoundError
from harness_host.http import _paths as paths
from harness_host.http._decoding import decode_query, parse_query
from harness_host.http._errors import HttpError, as_http_error, json_response
from harness_host.http._guards import BoundedBody, refuse_forgery
from harness_host.http._health import HEALTH_PATH, check_health
from harness_host.http._openapi import DOCUMENT_PATH, document_at
from harness_host.http._route import Call, Route
from harness_host.http._routes import ROUTES
from harness_host.http._streams import EventStream, Streams
from harness_host.server._remote import Remote
from harness_protocol import Record
from harness_protocol.errors import AuthError, InputError

Authorize = Callable[[Request], str | Awaitable[str | None] | None]

MAX_BODY_BYTES = 16 << 20
MAX_STREAMS = 4096
SEND_SECONDS = 300
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@A-Z\s]+")


def app(
    host: Host,
    *,
    authorize: Authorize,
    cors_origins: Collection[str] = (),
    max_body_bytes: int = MAX_BODY_BYTES,
    max_streams: int = MAX_STREAMS,
    max_streams_per_prefix: int | None = None,
    body_seconds: float = 30,
    send_seconds: float = SEND_SECONDS,
    keep_alive_seconds: float = 15,
) -> "App":
    """An ASGI app for a host, to serve or to mount at any path. You open the host, and work.

    `authorize` takes each request. It returns the prefix of the session keys that this caller is
    confined to, which is `""` for all of them, or None to refuse it. It may be async, and must not
    block. Pages of the `cors_origins` may call the app from a browser.

    A body must arrive within `body_seconds`. A stream is dropped if its reader takes nothing for
    `send_seconds`. Raises `InputError` for a bad argument.
    """
    if not callable(authorize):
        raise InputError("authorize must be a function that takes a request and returns a prefix")
    per_prefix = max_streams if max_streams_per_prefix is None else max_streams_per_prefix
    check_count(max_body_bytes, "max_body_bytes")
    check_count(max_streams, "max_streams")
    check_count(per_prefix, "max_streams_per_prefix")
    streams = Streams(
        limit=max_streams,
        limit_per_prefix=per_prefix,
        keep_alive_seconds=_checked_seconds(keep_alive_seconds, "keep_alive_seconds"),
        send_seconds=_checked_seconds(send_seconds, "send_seconds"),
        explain=partial(as_http_error, host=host),
    )
    return App(
        host,
        authorize=authorize,
        origins=_checked_origins(cors_origins),
        streams=streams,
        max_body_bytes=max_body_bytes,
        body_seconds=_checked_seconds(body_seconds, "body_seconds"),
    )


class App:
    """The ASGI app that `app` makes."""

    def __init__(
        self,
        host: Host,
        *,
        authorize: Authorize,
        origins: frozenset[str],
        streams: Streams,
        max_body_bytes: int,
        body_seconds: float,
    ) -> None:
        self._host, self._authorize, self._origins = host, authorize, origins
        self._streams = streams
        self._max_body_bytes, self._body_seconds = max_body_bytes, body_seconds
        self._http: ASGIApp = _with_cors(self._respond, origins) if origins else self._respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # An empty router answers a lifespan's messages, and refuses a WebSocket.
        await (self._http if scope["type"] == "http" else Router())(scope, receive, send)

    @property
    def open_streams(self) -> int:
        """How many streams are open now."""
        return self._streams.count

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Request(scope).headers
        body = BoundedBody(receive, headers, self._max_body_bytes, self._body_seconds)
        with ExitStack() as held:
            try:
                answer = await self._answer(Request(scope, body), held)
            except ClientDisconnect:
                return
            except Exception as error:
                answer = as_http_error(error, self._host).response()
            if isinstance(answer, EventStream):
                await self._streams.send(answer, receive, send)
            else:
                await answer(scope, receive, send)

    async def _answer(self, request: Request, held: ExitStack) -> Response | EventStream:
        segments = paths.segments_of(request.scope)
        if paths.matches(DOCUMENT_PATH, segments):
            _require_verb(request, ["GET", "HEAD"])
            return json_response(document_at(paths.mount_path(request.scope)))
        if paths.matches(HEALTH_PATH, segments):
            _require_verb(request, ["GET", "HEAD"])
            return json_response(await check_health(self._host))
        route = _find_route(request, segments)
        remote = Remote(self._host, await self._prefix_of(request))
        if route.verb == "POST":
            refuse_forgery(request.headers, self._origins)
        path, query = (
            paths.values_in(route.path, segments),
            parse_query(request.scope["query_string"]),
        )
        if path.get("session") == "-":  # For the keys that a URL's path cannot hold, such as `..`.
            path["session"] = query.pop("session", "-")
        call = Call(route, request, remote, path, decode_query(query, route.query))
        if route.is_stream:
            held.enter_context(self._streams.slot(remote.prefix))
        answer = await route.handler(call)
        return json_response(answer, route.status) if isinstance(answer, Record) else answer

    async def _prefix_of(self, request: Request) -> str:
        if inspect.isawaitable(prefix := self._authorize(request)):
            prefix = await prefix
        if prefix is None:
            raise AuthError("the request has no valid credentials")
        if not isinstance(prefix, str):
            raise TypeError(f"authorize must return a str or None, not a {type(prefix).__name__}")
        return prefix


def _find_route(request: Request, segments: list[bytes]) -> Route:
    by_verb = {route.verb: route for route in ROUTES if paths.matches(route.path, segments)}
    if not by_verb:
        listed = paths.mount_path(request.scope) + DOCUMENT_PATH
        raise NotFoundError(f"no route has this path; {listed} lists them")
    if "GET" in by_verb and not by_verb["GET"].is_stream:
        by_verb["HEAD"] = by_verb["GET"]
    _require_verb(request, by_verb)
    return by_verb[request.method]


def _require_verb(request: Request, verbs: Collection[str]) -> None:
    if request.method not in verbs:
        allowed = ", ".join(sorted(verbs))
        raise HttpError(405, InputError(f"this path takes only {allowed}"), {"allow": allowed})


def _with_cors(inner: ASGIApp, origins: frozenset[str]) -> ASGIApp:
    return CORSMiddleware(
        inner,
        allow_origins=origins,
        allow_methods=sorted({route.verb for route in ROUTES}),
        allow_headers=["*"],  # We cannot know which ones `authorize` reads.
        allow_credentials="*" not in origins,  # Or every site could act with the user's cookies.
        expose_headers=["Location", "Retry-After"],
    )


def _checked_origins(origins: Collection[str]) -> frozenset[str]:
    if isinstance(origins, str):
        raise InputError("cors_origins must be a list of origins, not one string")
    for origin in origins:
        if not (isinstance(origin, str) and _ORIGIN.fullmatch(origin)):
            raise InputError(
                f"{origin!r} in cors_origins is not an origin; write it as https://example.com, "
                "in lower case and with no path"
            )
    return frozenset(origins)


def _checked_seconds(seconds: float, name: str) -> float:
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds > 0):
        raise InputError(f"{name} is {seconds!r}; it must be a number above 0")
    return seconds
