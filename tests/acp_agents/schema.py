"""Checking messages against ACP's own schema. It needs `make natives`."""

import functools
import json

import jsonschema

import programs

SCHEMA = "acp-schema/node_modules/@agentclientprotocol/sdk/schema/v1/schema.json"
_VALUES = ("items", "additionalProperties")


@functools.cache
def _types():
    with open(programs.installed(programs.NATIVES / SCHEMA)) as file:
        return json.load(file)["$defs"]


def _closed(node, *, is_value=False):
    """The schema without its room for extensions, through which a misspelt name would pass."""
    if isinstance(node, list):
        return [_closed(each) for each in node if not _is_catch_all(each)]
    if not isinstance(node, dict):
        return node
    closed = {key: _closed(value, is_value=key in _VALUES) for key, value in node.items()}
    if "properties" in node:
        fields = node["properties"].items()
        closed["properties"] = {name: _closed(field, is_value=True) for name, field in fields}
    is_typed = is_value and node.keys() & {"$ref", "allOf", "anyOf"}
    return {**closed, "unevaluatedProperties": False} if is_typed else closed


def _is_catch_all(variant):
    return isinstance(variant, dict) and variant.get("title") in ("other", "Other")


@functools.cache
def validator(name, *, strict=False):
    """A `strict` one also refuses the fields and the values that the schema does not name."""
    schema = {"$ref": f"#/$defs/{name}", "$defs": _types()}
    return jsonschema.Draft202012Validator(_closed(schema, is_value=True) if strict else schema)


def checked_against_schema(wire, *, only_ours=False, strict=False):
    """Validate each message by its method's own type, and return the names of those types.

    `strict` applies to the host's messages.
    """
    names = {(t.get("x-method"), name.endswith("Response")): name for name, t in _types().items()}
    asked, checked = {}, set()
    for entry in wire:
        message, from_host = entry["message"], entry["from"] == "host"
        if entry["from"] == "mcp" or "error" in message:
            continue
        if "method" in message:
            method, payload = message["method"], message["params"]
            asked[from_host, message.get("id")] = method
        else:
            method, payload = asked[not from_host, message["id"]], message["result"]
        # `session/set_model` has left the schema, but gemini-cli offers no other way.
        is_extension = method.startswith("_") or method == "session/set_model"
        if not is_extension and (from_host or not only_ours):
            name = names[method, "result" in message]
            validator(name, strict=strict and from_host).validate(payload)
            checked.add(name)
    return checked


def check_recording(path):
    """Check what the host sent in a recording of real agents, and return the types' names."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    children = {row["child"] for row in rows}
    wires = ([row for row in rows if row["child"] == child] for child in children)
    return {name for wire in wires for name in checked_against_schema(wire, only_ours=True)}
