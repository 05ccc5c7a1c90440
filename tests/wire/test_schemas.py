import json
import re

import pytest
from jsonschema import Draft202012Validator

from harness_host import schemas, server
from harness_protocol import Contract
from harness_protocol.conformance import Scenarios
from harness_protocol.conformance._validation import schema_problem
from harness_protocol.stdio import messages
from harness_protocol.stdio.schema import schema_dir
from programs import ROOT
from wire.support import ECHO_PY, config

PROTOCOL = (ROOT / "docs" / "protocol.md").read_text()


def test_the_schemas_are_not_stale():
    committed = {path.name: path.read_text() for path in schema_dir().iterdir()}
    stale = [name for name, text in schemas.generate().items() if committed.pop(name) != text]
    assert not stale, "run: python -m harness_host.schemas schemas"
    assert list(committed) == ["script.json"]  # The tests of the doubles check that one.


@pytest.mark.parametrize("name", ["harness-protocol-1.json", "serve-1.json", "config.json"])
def test_each_is_a_json_schema(name):
    Draft202012Validator.check_schema(json.loads((schema_dir() / name).read_text()))


def test_the_config_schema_tells_good_from_bad():
    validator = Draft202012Validator(json.loads((schema_dir() / "config.json").read_text()))
    assert validator.is_valid(config(ECHO_PY))
    assert not validator.is_valid(config(ECHO_PY, priority="high"))


@pytest.mark.parametrize(
    ("message", "reply_to", "problem"),
    [
        ({"method": "tool/call", "id": 1, "params": {"attemptId": "a"}}, None, "'call'"),
        ({"method": "session/history", "params": {"attemptId": "a"}}, None, "'id'"),
        ({"id": 1}, "ping", "either"),
        ({"id": 1, "result": {"status": "done"}}, "turn/run", "$.result.status"),
        ({"id": 1, "result": {}, "jsonrpc": "1.0"}, "turn/run", "$.jsonrpc"),
    ],
)
def test_the_protocol_schema_refuses_bad_messages(message, reply_to, problem):
    assert problem in schema_problem({"jsonrpc": "2.0", **message}, reply_to=reply_to)


def test_the_pages_name_every_method_and_field():
    types = [method.params for method in messages.METHODS.values()] + [Contract]
    fields = [field for type in types for field in type.__struct_encode_fields__]
    assert [n for n in (*messages.METHODS, *fields) if f"`{n}`" not in PROTOCOL] == []
    kit = PROTOCOL + (ROOT / "docs" / "conformance.md").read_text()
    keys = Scenarios.__struct_encode_fields__
    assert [key for key in keys if not re.search(f"  {key}: |`{key}`", kit)] == []
    serve = (ROOT / "docs" / "serve.md").read_text()
    assert [name for name in server.METHODS if f"`{name}`" not in serve] == []
