"""Which fields the published schemas require, allow to be null, and have kept since 7ea90ed."""

import copy
import json

import pytest
from jsonschema import Draft202012Validator

from harness_host import server
from harness_host.config import load_config
from harness_protocol.conformance._validation import schema_problem
from harness_protocol.errors import ConfigError
from harness_protocol.stdio import messages
from harness_protocol.stdio.schema import method_table, protocol_schema, schema_dir
from wire.support import HERE
from wire.traffic import HARNESS, SERVE, real_traffic

METHODS = {HARNESS: messages.METHODS, SERVE: server.METHODS}
DOCUMENTS = {f: json.loads((schema_dir() / f).read_text()) for f in (*METHODS, "config.json")}
RELEASED = [
    line.split()
    for line in (HERE / "released_definitions.txt").read_text().splitlines()
    if not line.startswith("#")
]

# What a message of the host is valid without.
OPTIONAL = {
    HARNESS: {
        # A harness sends these types too.
        *("binding.data", "binding.revision", "call.arguments", "media.name", "steps.status"),
        # The keys of free-form objects.
        *("answers.q", "inputSchema.properties", "inputSchema.type", "outputSchema.type"),
    },
    SERVE: {
        # Only some messages have these.
        *("params.seq", "params.session", "params.turnId", "result.warnings"),
        "media.name",
        "usage.acme/m1",
    },
}


def references(schema):
    if isinstance(schema, dict) and "$ref" in schema:
        yield schema["$ref"].rpartition("/")[2]
    elif isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from references(part)


def written_by_others(file):
    """The definitions of all that a harness, a client or the author of a config may write."""
    definitions = DOCUMENTS[file]["$defs"]
    if file not in METHODS:
        return set(definitions)
    rows = method_table(DOCUMENTS[file]).values()
    found = {*references([r.get("result") if r["sender"] == "host" else r["params"] for r in rows])}
    while more := {*references([definitions[name] for name in found])} - found:
        found |= more
    return found


def fields(value, path=()):
    """The path of each member of each object in a value."""
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str):
                yield (*path, key)
            yield from fields(part, (*path, key))


def without(message, path):
    holder = message = copy.deepcopy(message)
    for key in path[:-1]:
        holder = holder[key]
    del holder[path[-1]]
    return message


def test_released_definitions_keep_their_names_and_ask_no_more_of_their_writers():
    assert [row[:2] for row in RELEASED if row[1] not in DOCUMENTS[row[0]]["$defs"]] == []
    written = {file: written_by_others(file) for file in DOCUMENTS}
    assert {"Media", "Binding", "ToolCall", "Contract"} <= written[HARNESS]
    for file, name, *required in RELEASED:
        if name in written[file]:
            assert set(DOCUMENTS[file]["$defs"][name]["required"]) <= set(required), name


def test_real_messages_are_valid_and_what_the_host_always_sends_is_required(puppet, home):
    traffic, optional = real_traffic(puppet, home), {HARNESS: set(), SERVE: set()}
    for file, sender, message, reply_to in traffic:
        assert schema_problem(message, reply_to=reply_to, file=file) is None
        for path in fields(message) if sender == "host" else ():
            name = ".".join([key for key in path if isinstance(key, str)][-2:])
            problem = schema_problem(without(message, path), reply_to=reply_to, file=file)
            if problem is None and path[0] != "error":
                optional[file].add(name)
    assert optional == OPTIONAL

    for file, methods in METHODS.items():
        seen = [sent.message for sent in traffic if sent.file == file]
        assert {message.get("method") for message in seen} | {"request/cancel", "ping"} >= {
            *methods
        }
        events = [m["params"]["event"] for m in seen if m.get("method") == "turn/event"]
        union = DOCUMENTS[file]["$defs"]["AnyEvent" if file == SERVE else "HarnessEvent"]
        assert len({event["type"] for event in events}) == len(union["anyOf"])


@pytest.mark.parametrize("file", METHODS)
@pytest.mark.parametrize(
    ("message", "is_valid"),
    [
        ({"method": "acme/progress", "params": {"done": 1}}, True),
        ({"method": "acme/ask", "id": 1}, True),
        ({"method": "request/cancel", "params": {"id": 1, "later": True}, "id": None}, True),
        ({"method": "request/cancel", "params": {"id": 1}, "id": 2}, False),
        ({"method": "request/cancel"}, False),
        ({"id": 1, "result": {}, "error": None, "method": None}, True),
        ({"id": 1, "result": None, "error": {"code": 1, "message": "no", "data": None}}, True),
        ({"id": None, "error": {"code": -32700, "message": "no"}}, True),
        ({"id": 1, "result": {}, "error": {"code": 1, "message": "no"}}, False),
        ({"id": 1, "error": None}, False),
        ({"result": {}}, False),
    ],
)
def test_the_envelope(file, message, is_valid):
    message = {"jsonrpc": "2.0", **message}
    assert Draft202012Validator(DOCUMENTS[file]).is_valid(message) == is_valid
    assert (schema_problem(message, file=file) is None) == is_valid


@pytest.mark.parametrize(
    ("config", "is_valid"),
    [
        ({"agents": None, "tools": {"deny": None, "codeMode": {"timeoutMs": None}}}, True),
        ({"harnesses": {"a": {"command": None, "env": None, "priority": None}}}, True),
        ({"harnesses": {"a": None}}, False),
        ({"harnesses": {"a": {"env": {"A": None}}}}, False),
        ({"models": {"providers": {"a": {"models": [{"id": None}]}}}}, False),
    ],
)
def test_the_config_schema_takes_a_null_where_the_reader_does(config, is_valid):
    assert Draft202012Validator(DOCUMENTS["config.json"]).is_valid(config) == is_valid
    if is_valid:
        load_config(config)
    else:
        with pytest.raises(ConfigError):
            load_config(config)


@pytest.mark.parametrize("file", METHODS)
def test_a_program_that_reads_methods_from_protocol_schema_still_works(file):
    document = protocol_schema("Mine", METHODS[file])
    assert document["methods"] == method_table(DOCUMENTS[file])
    assert document["methods"]["request/cancel"] == {
        "sender": "both",
        "params": {"$ref": "#/$defs/CancelParams"},
    }
    result = document["methods"]["turn/steer"]["result"]
    check = Draft202012Validator(
        document | {"properties": document["properties"] | {"result": result}}
    )
    assert check.is_valid({"jsonrpc": "2.0", "id": 1, "result": {"accepted": True}})
    assert not check.is_valid({"jsonrpc": "2.0", "id": 1, "result": {"accepted": "yes"}})
