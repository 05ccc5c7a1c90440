"""JSON Schema of a table of methods, and the generated files that ship with the package."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from harness_protocol.stdio.messages import Method

Schema = dict[str, Any]

DIALECT = "https://json-schema.org/draft/2020-12/schema"

_ID = {"type": ["integer", "string"]}
_ERROR = {
    "type": "object",
    "properties": {"code": {"type": "integer"}, "message": {"type": "string"}},
    "required": ["code", "message"],
}
_RESPONSE = {
    "properties": {"id": {"type": ["integer", "string", "null"]}, "error": _ERROR},
    "required": ["id"],
    "oneOf": [{"required": ["result"]}, {"required": ["error"]}],
}


def schema_dir() -> Path:
    """Where the schema files are: in the package, or beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "schemas" if (package / "schemas").is_dir() else package.parent / "schemas"


def protocol_schema(title: str, methods: Mapping[str, Method]) -> Schema:
    """A schema for any one message.

    A response does not name its method, so its result is checked with `methods.<name>.result`.
    """
    types = [type for m in methods.values() for type in (m.params, m.result) if type is not None]
    found, definitions = msgspec.json.schema_components(types)
    references = dict(zip(types, found, strict=True))
    table = {
        name: {"sender": method.sender, "params": references[method.params]}
        | ({"result": references[method.result]} if method.result else {})
        for name, method in methods.items()
    }
    return {
        "$schema": DIALECT,
        "title": title,
        "description": "One JSON-RPC 2.0 message. `methods` gives each method's params and result.",
        "type": "object",
        "properties": {"jsonrpc": {"const": "2.0"}},
        "required": ["jsonrpc"],
        "if": {"required": ["method"]},
        "then": {
            "properties": {"method": {"type": "string"}, "id": _ID},
            "allOf": [_call(name, methods[name], row["params"]) for name, row in table.items()],
        },
        "else": _RESPONSE,
        "methods": table,
        "$defs": {name: _summarised(schema) for name, schema in sorted(definitions.items())},
    }


def _call(name: str, method: Method, params: object) -> Schema:
    needs_params = any(field.required for field in msgspec.structs.fields(method.params))
    required = [*(["id"] if method.result else []), *(["params"] if needs_params else [])]
    shape: Schema = {"properties": {"params": params}, "required": required}
    if method.result is None:
        shape["not"] = {"required": ["id"]}
    return {"if": {"properties": {"method": {"const": name}}}, "then": shape}


def _summarised(schema: Schema) -> Schema:
    """Keep a docstring's first sentence, with its fields spelt as on the wire."""
    summary = " ".join(schema.get("description", "").split()).partition(". ")[0].rstrip(".")
    summary = re.sub(r"(?<=[a-z])_([a-z])(?=\w*`)", lambda match: match[1].upper(), summary)
    return schema | {"description": f"{summary}."} if summary else schema
