"""A row of the table of routes, and what its handler is given."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from harness_host.http._decoding import as_text, decode_body
from harness_host.http._guards import require_json
from harness_host.http._streams import EventStream
from harness_host.server._remote import Remote
from harness_protocol import Record, run_in_thread
from harness_protocol.errors import InputError
from harness_protocol.stdio.messages import Empty

T = TypeVar("T")

_LARGE_BODY_BYTES = 1 << 16


@dataclass(frozen=True)
class Call:
    """A request whose caller is authorized, with the values of its path and its decoded query."""

    route: "Route"
    request: Request
    remote: Remote
    path: Mapping[str, str]
    query: Any

    async def body(
        self,
        type: type[T],
        *,
        allow_unknown: bool = False,
        check_names: Callable[[Iterable[str]], None] | None = None,
    ) -> T:
        """The body, decoded within the app's limits. No body counts as `{}`."""
        if body := await self.request.body():
            require_json(self.request.headers)
        decode = partial(
            decode_body, body or b"{}", type, allow_unknown=allow_unknown, check_names=check_names
        )
        return await run_in_thread(decode) if len(body) > _LARGE_BODY_BYTES else decode()

    def header(self, name: str) -> str | None:
        values = self.request.headers.getlist(name)
        if len(values) > 1:
            raise InputError(f"the header `{name}` is given twice")
        return as_text(values[0].encode("latin-1"), f"the header `{name}`") if values else None


Answer = Record | Response | EventStream


@dataclass(frozen=True, kw_only=True)
class Route:
    """A verb and a path, with the handler and all that the OpenAPI document says of them.

    The handler raises a `HostError` or an `HttpError` to refuse. `result` is the type of the JSON
    that it returns, or with `is_stream` that of each event's data. A stream's handler runs only
    if there is room for one more stream.
    """

    verb: str
    path: str
    name: str
    summary: str
    handler: Callable[[Call], Awaitable[Answer]]
    query: type[Record] = Empty
    body: type | None = None
    example: Mapping[str, Any] | None = None  # Of the body.
    result: Any = Any
    status: int = 200
    is_stream: bool = False
    method: str | None = None  # The method of `serve` that the route stands for.
    headers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Schemas, by name.
    other_statuses: Mapping[int, str] = field(default_factory=dict)  # Those with no body.
