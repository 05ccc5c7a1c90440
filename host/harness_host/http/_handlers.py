"""The handlers of the routes. Most routes only call their method, and so share `call_method`."""

import base64
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import asdict
from starlette.responses import Response

from harness_host import SessionInfo
from harness_host.http._errors import json_response
from harness_host.http._paths import mount_path
from harness_host.http._route import Answer, Call
from harness_host.http._streams import EventStream, Write, frame
from harness_host.server import _messages as wire
from harness_host.server._remote_messages import REMOTE_METHODS, refuse_fields
from harness_protocol import Record
from harness_protocol.errors import InputError

EVENT_ID = "^[0-9]{0,16}$"  # An empty one is how server-sent events say that there is none.


class Accepted(Record, frozen=True):
    """The id of the turn, which is stored for a worker."""

    id: str


class EventsQuery(Record, frozen=True):
    """Where a stream begins."""

    after: Annotated[int, Meta(ge=0, le=2**53 - 1, description="The last `id` seen.")] = 0


class PageQuery(Record, frozen=True):
    """Which page of sessions to list."""

    prefix: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Annotated[str, Meta(description="The `next` of the page before.")] | None = None


class SessionPage(wire.Sessions, frozen=True):
    """Sessions, the one used last first, and the `after` of the next page if there is one."""

    next: str | None


def field_of(name: str, params: type[Record]) -> str:
    """The field of a method's params that a name in a path stands for."""
    return name if name in params.__struct_fields__ else f"turn_{name}"


async def call_method(call: Call) -> Answer:
    """Call the route's method, with params from the path, the query and the body."""
    body = {} if call.route.body is None else asdict(await call.body(call.route.body))
    result: Record = await _query(call, asdict(call.query) | body)
    return result


async def submit(call: Call) -> Answer:
    assert call.route.body is not None
    fields = asdict(await call.body(call.route.body, check_names=refuse_fields))
    if (key := call.header("Idempotency-Key")) is not None:
        if fields["idempotency_key"] not in (None, key):
            raise InputError("the header `Idempotency-Key` and the field `idempotencyKey` differ")
        fields["idempotency_key"] = key
    if fields["idempotency_key"] == "":  # Most likely a variable that was not set.
        raise InputError("`Idempotency-Key` or `idempotencyKey` is empty; leave it out instead")
    return _accepted(call, await _query(call, fields))


async def compact(call: Call) -> Answer:
    return _accepted(call, await call_method(call))


async def list_sessions(call: Call) -> Answer:
    query: PageQuery = call.query
    after = None if query.after is None else _row_of(query.after)
    # One row more than was asked for shows whether there is another page.
    found = await _query(call, {"prefix": query.prefix, "limit": query.limit + 1, "after": after})
    page = found.sessions[: query.limit]
    return SessionPage(page, _cursor_of(page[-1]) if len(found.sessions) > len(page) else None)


async def stream_events(call: Call) -> Answer:
    after = _last_event_id(call)
    turn = await call.remote.turn(call.path["id"])
    if after and await turn.state() == "ended" and not await anext(turn.events(after), None):
        # An `EventSource` reconnects whenever a stream ends, until it gets this status.
        return Response(status_code=204, headers={"cache-control": "no-store"})

    async def produce(write: Write) -> None:
        async for seq, event in turn.events(after):
            await write(frame(event, id=seq))

    return EventStream(produce)


async def _query(call: Call, fields: dict[str, Any]) -> Any:
    method = call.route.method
    assert method is not None
    kind = REMOTE_METHODS[method].params
    try:
        params = kind(
            **{field_of(name, kind): value for name, value in call.path.items()}, **fields
        )
    except ValueError as error:
        raise InputError(f"the request is malformed: {error}") from None
    return await call.remote.query(method, params)


def _accepted(call: Call, submitted: Any) -> Response:
    location = f"{mount_path(call.request.scope)}/v1/turns/{submitted.turn_id}"
    return json_response(Accepted(submitted.turn_id), call.route.status, {"location": location})


def _last_event_id(call: Call) -> int:
    """A browser that reconnects keeps its URL, so the header must outrank the query."""
    if not (given := call.header("Last-Event-ID")):
        return int(call.query.after)
    if not re.fullmatch(EVENT_ID, given):
        raise InputError("the header `Last-Event-ID` must be the `id` of an event")
    return int(given)


def _cursor_of(row: SessionInfo) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(row)).decode().rstrip("=")


def _row_of(cursor: str) -> SessionInfo:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(f"{cursor}=="), type=SessionInfo)
    except (ValueError, RecursionError):
        raise InputError("the query parameter `after` must be the `next` of a page") from None
