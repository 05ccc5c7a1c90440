"""JSON Schema of a table of methods, and the generated files that ship with the package."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from harness_protocol.stdio._definitions import (
    Schema,
    define,
    describe,
    pascal_case,
    portable_definitions,
    reference,
)
from harness_protocol.stdio.messages import Method

__all__ = [
    "DIALECT",
    "Schema",
    "message_schema",
    "method_table",
    "portable_definitions",
    "protocol_schema",
    "schema_dir",
]

DIALECT = "https://json-schema.org/draft/2020-12/schema"

# A member that a kind of message lacks may also be null, as many JSON libraries write it.
_NULL = {"type": "null"}
_ID = {"anyOf": [{"type": "integer"}, {"type": "string"}]}
_ID_OR_NULL = {"anyOf": [*_ID["anyOf"], _NULL]}
_TABLES = {
    "sender": ("MethodSenders", "Who sends each method."),
    "params": ("MethodParams", "The params of each method."),
    "result": ("MethodResults", "The result of each method that is not a notification."),
}


def schema_dir() -> Path:
    """Where the schema files are: in the package, or beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "schemas" if (package / "schemas").is_dir() else package.parent / "schemas"


def protocol_schema(title: str, methods: Mapping[str, Method]) -> Schema:
    """`message_schema` with the `method_table` as `methods`, which strict validators refuse.

    A response does not name its method. To check its result, add `methods.<name>.result` to the
    schema's `properties`.
    """
    document = message_schema(title, methods)
    envelope = _message("One JSON-RPC 2.0 message.", {}, [])
    return document | envelope | {"methods": method_table(document)}


def message_schema(title: str, methods: Mapping[str, Method]) -> Schema:
    """A schema for any one message, as the published files have it."""
    whole: list[type] = []
    partial: list[type] = []
    for method in methods.values():
        (whole if method.sender == "host" else partial).append(method.params)
        if method.result:
            (partial if method.sender in ("host", "both") else whole).append(method.result)
    references, definitions = describe(whole, partial)
    calls = {
        name: define(definitions, *_call(name, method, references[method.params]))
        for name, method in methods.items()
    }
    responses = _define_responses(definitions)
    unions = []
    for side in dict.fromkeys(m.sender for m in methods.values() if m.sender != "both"):
        sent = [calls[name] for name, m in methods.items() if m.sender in (side, "both")]
        union = {"description": f"A message that the {side} sends.", "anyOf": sent + responses}
        unions.append(define(definitions, f"{pascal_case(side)}Message", union))
    tables = _define_tables(definitions, methods, references)
    unknown = define(definitions, "UnknownMessage", _unknown(methods, tables))
    return {
        "$schema": DIALECT,
        "title": title,
        "description": "One JSON-RPC 2.0 message.",
        "anyOf": [*(unions or [*calls.values(), *responses]), unknown],
        "$defs": dict(sorted(definitions.items())),
    }


def method_table(document: Schema) -> dict[str, Schema]:
    """Each method of a protocol's schema, with its `sender` and its `params` and any `result`.

    The last two are schemas that refer to the document's `$defs`.
    """
    table: dict[str, Schema] = {}
    for column, (name, _) in _TABLES.items():
        for method, cell in document["$defs"][name]["properties"].items():
            table.setdefault(method, {})[column] = cell["const"] if column == "sender" else cell
    return table


def _message(description: str, properties: Schema, required: list[str]) -> Schema:
    return {
        "description": description,
        "type": "object",
        "properties": {"jsonrpc": {"const": "2.0"}, **properties},
        "required": ["jsonrpc", *required],
    }


def _call(name: str, method: Method, params: Schema) -> tuple[str, Schema]:
    """The name and the schema of a method's request or notification."""
    kind = "Request" if method.result else "Notification"
    required = ["id", "method"] if method.result else ["method"]
    if method.sender == "host" or any(f.required for f in msgspec.structs.fields(method.params)):
        required.append("params")
    else:
        params = {"anyOf": [params, _NULL]}
    members = {"id": _ID if method.result else _NULL, "method": {"const": name}, "params": params}
    schema = _message(f"The {kind.lower()} `{name}`.", members, required)
    return pascal_case(name).removesuffix(kind) + kind, schema


def _define_responses(definitions: dict[str, Schema]) -> list[Schema]:
    error = {
        "description": "Why a request failed.",
        "type": "object",
        "properties": {"code": {"type": "integer"}, "message": {"type": "string"}, "data": {}},
        "required": ["code", "message"],
    }
    shared = {"id": _ID_OR_NULL, "method": _NULL}
    success = _message(
        "A response with a result, whose type is in `MethodResults`.",
        shared | {"result": {}, "error": _NULL},
        ["id", "result"],
    )
    failure = _message(
        "A response with an error. Its `id` is null if the request's could not be read.",
        shared | {"result": _NULL, "error": define(definitions, "ResponseError", error)},
        ["id", "error"],
    )
    return [
        define(definitions, "SuccessResponse", success),
        define(definitions, "ErrorResponse", failure),
    ]


def _define_tables(
    definitions: dict[str, Schema], methods: Mapping[str, Method], references: dict[type, Schema]
) -> Schema:
    columns = {
        "sender": {name: {"const": method.sender} for name, method in methods.items()},
        "params": {name: references[method.params] for name, method in methods.items()},
        "result": {name: references[m.result] for name, m in methods.items() if m.result},
    }
    for column, (name, description) in _TABLES.items():
        define(definitions, name, _table(description, columns[column]))
    whole = {column: reference(name) for column, (name, _) in _TABLES.items()}
    return define(definitions, "Methods", _table("The table of methods, by column.", whole))


def _table(description: str, cells: Schema) -> Schema:
    return {
        "description": description,
        "type": "object",
        "properties": cells,
        "required": list(cells),
        "additionalProperties": False,
    }


def _unknown(methods: Mapping[str, Method], tables: Schema) -> Schema:
    members = {
        "id": _ID_OR_NULL,
        "method": {"type": "string", "not": {"enum": list(methods)}},
        "params": {},
        "x-methods": tables
        | {"description": "Never sent. Some generators skip a type that nothing refers to."},
    }
    description = "A request or a notification that this release does not know."
    return _message(description, members, ["method"])
