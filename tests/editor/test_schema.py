"""The check against ACP's schema can fail, and has seen every kind of message that we send."""

import json
from typing import get_args

import pytest
from jsonschema import ValidationError

from editor.support import asker_config, check_wire, editor
from harness_host._acp import _messages as wire
from harness_host.testing import plan, say, shell, think

pytestmark = pytest.mark.natives

# What Zed offers with its beta features, and plans in free text.
CAPABILITIES = {
    "fs": {"readTextFile": True, "writeTextFile": True},
    "terminal": True,
    "auth": {"terminal": True},
    "session": {"notices": {}, "compaction": {}},
    "elicitation": {"form": {}, "url": {}},
    "_meta": {"terminal_output": True},
    "plan": {},
}
CALL = {"sessionUpdate": "tool_call", "toolCallId": "c", "title": "A call"}
DIFF = {"type": "diff", "path": "/a", "newText": ""}


def check_update(update):
    params = {"sessionId": "s", "update": update}
    message = {"jsonrpc": "2.0", "method": "session/update", "params": params}
    check_wire([{"from": "host", "message": message}])


@pytest.mark.parametrize(
    ("good", "mistake"),
    [
        (CALL, {"title": None}),
        (CALL, {"status": "denied"}),
        (CALL, {"raw_input": {}}),
        (CALL | {"content": [DIFF]}, {"content": [DIFF | {"old_text": ""}]}),
        ({"sessionUpdate": "notice", "title": "Look", "severity": "info"}, {"severity": "warn"}),
    ],
)
def test_a_misspelt_name_or_value_fails(good, mistake):
    check_update(good)
    with pytest.raises(ValidationError):
        check_update(good | mistake)


def test_every_kind_of_message_is_sent_and_valid(model):
    config = model.config("embedded")
    config["harnesses"] |= asker_config()["harnesses"]
    model.script(think("Hm."), plan("Look"), shell("true"), say("Done."))
    with editor(config, capabilities=CAPABILITIES) as client:
        client.permits = "allow_once"
        session = client.new({"name": "empty", "command": "", "args": [], "env": []})
        for prompt in ("One", "Two", "/compact"):
            client.prompt(session, prompt)
        client.choose(session, "model", "acme/m1")
        asking = client.begin(session, json.dumps([{"id": "name", "question": "Your name?"}]))
        client.next("elicitation/create")
        client.notify("session/cancel", sessionId=session)
        asking.result()
        client.choose(session, "model", "local/gpt-5.5")
        client.request("session/set_mode", sessionId=session, modeId="full")
        client.request("session/close", sessionId=session)
        client.request("session/list")
        for method in ("session/load", "session/resume"):
            client.reopen(session, method)
        client.request("session/delete", sessionId=session)
    methods = {entry["message"].get("method") for entry in client.wire}
    ours = {"session/update", "session/request_permission", "elicitation/create"}
    assert methods == {*wire.REQUESTS, *ours, "session/cancel", "$/cancel_request", None}
    kinds = {kind.__struct_config__.tag for kind in get_args(wire.Update)}
    only_read = {"compaction_summary_chunk"}
    assert {update["sessionUpdate"] for update in client.updates()} == kinds - only_read
