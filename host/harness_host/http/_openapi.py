"""The OpenAPI document, made from the table of routes and their types."""

from functools import cache
from typing import Any, get_args

import msgspec

from harness_host.http._errors import ErrorBody
from harness_host.http._health import HEALTH_PATH, Health
from harness_host.http._paths import names_in
from harness_host.http._route import Route
from harness_host.http._routes import ROUTES
from harness_host.http._streams import StreamError
from harness_protocol.events import AnyEvent
from harness_protocol.stdio._definitions import Schema, describe, name_of

DOCUMENT_PATH = "/openapi.json"

_ERRORS = {
    400: ("BadRequest", "A field is wrong. The message names it."),
    401: ("Unauthorized", "The credentials are missing or wrong."),
    403: ("Forbidden", "The caller may not use this session key, field or model."),
    404: ("NotFound", "There is no such turn or request, or it is another caller's."),
    408: ("RequestTimeout", "The body did not arrive in time."),
    409: ("Conflict", "The session is busy, or the key is taken."),
    413: ("ContentTooLarge", "The body is over the limit."),
    415: ("UnsupportedMediaType", "The body is not `application/json`, and there is no token."),
    422: ("UnprocessableContent", "No runtime can be selected for the model and its options."),
    429: ("TooManyRequests", "The caller has its limit of open streams."),
    500: ("InternalServerError", "The server's config or its `authorize` failed."),
    503: ("ServiceUnavailable", "The server is stopping or full, or its store cannot be used."),
}
_ONLY_WITH_BODY = (408, 413, 415)
_SOME_TEXT = {"type": "string", "minLength": 1}
_IN_PATH = {
    "id": "The id of the turn or the request.",
    "session": (
        "The session's whole key, percent-encoded. For a key that a path cannot hold, such as `..`,"
        " write `-` here and give the key as the query parameter `session`."
    ),
}


def document_at(mount: str) -> Schema:
    """The document of an app that is mounted at this path."""
    return _document() | {"servers": [{"url": mount or "/"}]}


@cache
def _document() -> Schema:
    types = _Types()
    paths: dict[str, Schema] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.verb.lower()] = _operation(route, types)
    paths[HEALTH_PATH] = _public(
        "getHealth", "See whether this server can take requests", types.schema(Health), 503
    )
    paths[DOCUMENT_PATH] = _public("getOpenApi", "Get this document", {"type": "object"})
    errors = {name: _response(text, types.schema(ErrorBody)) for name, text in _ERRORS.values()}
    document = {
        "openapi": "3.1.0",
        "info": {
            "title": "harness-host",
            "version": "1",
            "description": "Submit agent turns, follow them, answer them, and manage sessions.",
        },
        "servers": [],
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {
                "bearer": {
                    "description": "The command's token. A mounted app may ask for something else.",
                    "type": "http",
                    "scheme": "bearer",
                }
            },
            "responses": errors,
            "schemas": types.components(),
        },
    }
    moved = msgspec.json.encode(document).replace(b'"#/$defs/', b'"#/components/schemas/')
    return msgspec.json.decode(moved, type=Schema)


class _Types:
    """The schemas of all the types that the routes name."""

    def __init__(self) -> None:
        results = [each for route in ROUTES for each in _members(route.result)]
        self._queries = {route.query for route in ROUTES}
        bodies = [route.body for route in ROUTES if route.body]
        self._references, self._definitions = describe(
            [*results, ErrorBody, StreamError, Health], [*bodies, *self._queries]
        )
        self._definitions["AnyEvent"] = {"title": "AnyEvent", **self.schema(AnyEvent)}

    def schema(self, type: Any) -> Schema:
        options = [self._references[each] for each in _members(type)]
        return {"anyOf": options} if len(options) > 1 else next(iter(options), {})

    def definition(self, record: type) -> Schema:
        return self._definitions[name_of(self._references[record])]

    def components(self) -> dict[str, Schema]:
        """A query's fields are parameters, so its record is left out unless it is a result too."""
        results = {route.result for route in ROUTES}
        unused = {name_of(self._references[each]) for each in self._queries - results}
        return {
            name: each for name, each in sorted(self._definitions.items()) if name not in unused
        }


def _members(type: Any) -> tuple[Any, ...]:
    return () if type is Any else get_args(type) or (type,)


def _operation(route: Route, types: _Types) -> Schema:
    operation: Schema = {
        "operationId": route.name,
        "summary": route.summary,
        "tags": [route.method.partition("/")[0] if route.method else route.name],
        "parameters": _parameters(route, types),
    }
    if route.body is not None:
        example = {} if route.example is None else {"example": route.example}
        operation["requestBody"] = {
            # A body that needs one field or another has no required one, but has an example.
            "required": bool(types.definition(route.body).get("required") or example),
            "content": {"application/json": {"schema": types.schema(route.body), **example}},
        }
    responses = {route.status: _success(route, types)}
    responses |= {status: {"description": text} for status, text in route.other_statuses.items()}
    for status in _ERRORS:
        if (status not in _ONLY_WITH_BODY or route.body) and (status != 429 or route.is_stream):
            responses[status] = _error(status)
    return operation | {"responses": {str(status): each for status, each in responses.items()}}


def _parameters(route: Route, types: _Types) -> list[Schema]:
    query = types.definition(route.query)
    return [
        *(
            _parameter(name, "path", {"description": _IN_PATH[name], **_SOME_TEXT}, True)
            for name in names_in(route.path)
        ),
        *(
            _parameter(name, "query", _not_null(schema), name in query.get("required", ()))
            for name, schema in query["properties"].items()
        ),
        *(
            _parameter(name, "header", dict(schema), False)
            for name, schema in route.headers.items()
        ),
    ]


def _parameter(name: str, place: str, schema: Schema, is_required: bool) -> Schema:
    schema = dict(schema)
    described = {"description": schema.pop("description")} if "description" in schema else {}
    return {"name": name, "in": place, **described, "required": is_required, "schema": schema}


def _not_null(schema: Schema) -> Schema:
    """A query cannot spell null. It leaves the parameter out instead."""
    options = [each for each in schema.get("anyOf", [schema]) if each != {"type": "null"}]
    return options[0] if len(options) == 1 else {"anyOf": options}


def _success(route: Route, types: _Types) -> Schema:
    if route.is_stream:
        return _stream(route, types)
    response = _response(types.definition(route.result)["description"], types.schema(route.result))
    if route.status == 202:
        location = {"description": "The path of the turn.", "required": True, "schema": _SOME_TEXT}
        response["headers"] = {"Location": location}
        response["links"] = {
            each.name: {"operationId": each.name, "parameters": {"id": "$response.body#/id"}}
            for each in ROUTES
            if each.path.startswith("/v1/turns/{id}")
        }
    return response


def _stream(route: Route, types: _Types) -> Schema:
    """OpenAPI 3.1 has no word for the items of a stream, so the schema is that of one event."""
    data = types.schema(route.result)
    if route.result is AnyEvent:
        data = {"anyOf": [{"$ref": "#/$defs/AnyEvent"}, types.schema(StreamError)]}
    event = {
        "type": "object",
        "properties": {
            "id": {"type": "string"},
            "event": {"type": "string"},
            "data": {
                "type": "string",
                "contentMediaType": "application/json",
                "contentSchema": data,
            },
        },
        "required": ["data"],
    }
    return _response("Server-sent events, each with JSON as its data.", event, "text/event-stream")


def _public(name: str, summary: str, schema: Schema, *errors: int) -> Schema:
    responses = {"200": _response("OK.", schema), **{str(each): _error(each) for each in errors}}
    operation = {"operationId": name, "summary": summary, "tags": ["server"], "security": []}
    return {"get": operation | {"responses": responses}}


def _response(description: str, schema: Schema, media_type: str = "application/json") -> Schema:
    return {"description": description, "content": {media_type: {"schema": schema}}}


def _error(status: int) -> Schema:
    return {"$ref": f"#/components/responses/{_ERRORS[status][0]}"}
