"""The table of routes. The app answers from it, and the OpenAPI document is made from it."""

from typing import Any

import msgspec

from harness_host.http import _ag_ui
from harness_host.http import _handlers as handlers
from harness_host.http._paths import names_in
from harness_host.http._route import Route
from harness_host.server._remote_messages import REMOTE_METHODS
from harness_protocol import Record
from harness_protocol.events import AnyEvent
from harness_protocol.stdio._definitions import pascal_case


def _route(line: str, method: str, name: str, summary: str, **rest: Any) -> Route:
    """A route for a method. The params that its path lacks are its query, or else its body."""
    verb, path = line.split()
    types = REMOTE_METHODS[method]
    place, suffix = ("query", "Query") if verb in ("GET", "DELETE") else ("body", "Body")
    in_path = [handlers.field_of(each, types.params) for each in names_in(path)]
    usual: dict[str, Any] = {
        "handler": handlers.call_method,
        "result": types.result,
        place: _without(types.params, in_path, pascal_case(name) + suffix),
    }
    return Route(verb=verb, path=path, method=method, name=name, summary=summary, **usual | rest)


def _without(params: type[Record], names: list[str], name: str) -> type:
    fields = [
        (each.name, each.type, msgspec.field(default=each.default))
        for each in msgspec.structs.fields(params)
        if each.name not in names
    ]
    return msgspec.defstruct(
        name, fields, bases=(Record,), frozen=True, kw_only=True, forbid_unknown_fields=True
    )


_ACCEPTED: dict[str, Any] = {"status": 202, "result": handlers.Accepted}
_SESSION = "/v1/sessions/{session}"

ROUTES = (
    _route(
        "POST /v1/turns",
        "turn/submit",
        "submitTurn",
        "Store a turn for a worker to run",
        handler=handlers.submit,
        example={"session": "acme:42", "prompt": "Refund order 7"},
        headers={
            "Idempotency-Key": {
                "description": "Within a session, the same key gives the same turn.",
                "type": "string",
                "minLength": 1,
            }
        },
        **_ACCEPTED,
    ),
    _route("GET /v1/turns/{id}", "turn/status", "getTurn", "Get a turn's state and its result"),
    Route(
        verb="GET",
        path="/v1/turns/{id}/events",
        method="turn/events",
        name="streamEvents",
        summary="Stream a turn's events, up to `turn_ended`",
        handler=handlers.stream_events,
        query=handlers.EventsQuery,
        result=AnyEvent,
        is_stream=True,
        headers={
            "Last-Event-ID": {
                "description": "The last `id` seen. It outranks `after`.",
                "type": "string",
                "pattern": handlers.EVENT_ID,
            }
        },
        other_statuses={204: "The turn has ended, and you have had all its events."},
    ),
    _route(
        "POST /v1/turns/{id}/interrupt",
        "turn/interrupt",
        "interruptTurn",
        "Stop a turn, and wait for its end",
    ),
    _route("POST /v1/turns/{id}/steer", "turn/steer", "steerTurn", "Add a message to a turn"),
    _route(
        "GET /v1/requests", "request/list", "listRequests", "List the open approvals and questions"
    ),
    _route(
        "POST /v1/requests/{id}",
        "request/answer",
        "answerRequest",
        "Answer with either `approved` or `answers`",
        example={"approved": True},
    ),
    _route(
        "GET /v1/sessions",
        "session/list",
        "listSessions",
        "List a page of sessions",
        handler=handlers.list_sessions,
        query=handlers.PageQuery,
        result=handlers.SessionPage,
    ),
    _route(
        f"GET {_SESSION}", "session/status", "getSession", "See what its next turn would run on"
    ),
    _route(f"DELETE {_SESSION}", "session/delete", "deleteSession", "Delete a session"),
    _route(
        f"GET {_SESSION}/transcript", "session/transcript", "getTranscript", "Get its transcript"
    ),
    _route(f"PUT {_SESSION}/model", "session/setModel", "setModel", "Set its later turns' model"),
    _route(f"POST {_SESSION}/interrupt", "session/interrupt", "interruptSession", "Stop its turn"),
    _route(
        f"POST {_SESSION}/compact",
        "session/compact",
        "compactSession",
        "Store a turn that shortens its history",
        handler=handlers.compact,
        **_ACCEPTED,
    ),
    _route(
        f"POST {_SESSION}/fork",
        "session/fork",
        "forkSession",
        "Copy it to a new session",
        example={"key": "acme:43"},
    ),
    _route(
        f"POST {_SESSION}/rewind",
        "session/rewind",
        "rewindSession",
        "Undo a turn and all later ones",
    ),
    _route(f"POST {_SESSION}/reset", "session/reset", "resetSession", "Start it afresh"),
    _route("GET /v1/search", "session/search", "search", "Search the transcripts"),
    _route("GET /v1/usage", "session/usage", "getUsage", "Add up tokens and cost, by model"),
    _route("POST /v1/prune", "session/prune", "prune", "Delete the sessions that have been idle"),
    _route("GET /v1/models", "model/list", "listModels", "List the models that you may pick"),
    _ag_ui.ROUTE,
)
