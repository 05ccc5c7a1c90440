"""Checking messages against ACP's own schema. It needs `make natives`."""

import json

import jsonschema

import programs

SCHEMA = "acp-schema/node_modules/@agentclientprotocol/sdk/schema/v1/schema.json"


def checked_against_schema(wire, *, only_ours=False):
    """Validate each message by its method's own type, and return the names of those types."""
    with open(programs.installed(programs.NATIVES / SCHEMA)) as file:
        types = json.load(file)["$defs"]
    names = {(t.get("x-method"), name.endswith("Response")): name for name, t in types.items()}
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
            schema = {"$ref": f"#/$defs/{name}", "$defs": types}
            jsonschema.Draft202012Validator(schema).validate(payload)
            checked.add(name)
    return checked


def check_recording(path):
    """Check what the host sent in a recording of real agents, and return the types' names."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    children = {row["child"] for row in rows}
    wires = ([row for row in rows if row["child"] == child] for child in children)
    return {name for wire in wires for name in checked_against_schema(wire, only_ours=True)}
