"""A turn's options, its key, forks, rewinds and "always", through `serve`."""

import base64
import subprocess
from contextlib import closing

import pytest

from cli.support import configure
from durable.support import on_disk
from harness_host.testing import ScriptedModel, call, patch, say
from wire.client import Client

pytestmark = pytest.mark.slow

KEY = "sk-of-acme-0123"
REFUND = {"name": "refund", "needsApproval": True}


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def client(model):
    with closing(Client(configure(model.config("embedded")))) as client:
        yield client


def reply(client, method, **response):
    """Answer the host's next request of a method, and return its params."""
    request = client.request(method)
    client.send(id=request["id"], **response)
    return request["params"]


def test_options_and_files_take_effect_and_the_result_has_the_diff(client, model, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / "AGENTS.md").write_text("Speak like a pirate.")
    client.initialize()
    turn = {"prompt": "hi", "workspace": str(workspace), "access": "full"}
    csv = {"data": base64.b64encode(b"May,4217").decode(), "mimeType": "text/csv", "name": "a.csv"}
    model.script(patch("new.txt", "fresh\n"), say("Done."), call("refund"))
    assert "+fresh" in client.call("turn/run", **turn, files=[csv])["diff"]
    limits = {"projectInstructions": False, "maxToolCalls": 0, "tools": [{"name": "refund"}]}
    assert client.call("turn/run", **turn, **limits)["error"]["kind"] == "budget"
    first, *_, last = model.requests
    assert "May,4217" in first.prompt
    assert ["pirate" in str(request.body) for request in (first, last)] == [True, False]
    assert client.call("turn/run", **turn, skills=["/nonexistent"])["error"]["kind"] == "input"
    for bad in ({"maxTokens": -1}, {"env": {"A": 1}}, {"os_sandbox": True}):
        assert client.refusal("turn/run", **turn, **bad)["code"] == -32602


def test_the_client_gives_the_key_of_each_kind_of_turn(client, model, home):
    client.initialize(credentials=True)
    run = client.post("turn/run", session="acme", prompt="hi")
    asked = reply(client, "credentials/request", result={"apiKey": KEY})
    assert (asked["requestId"], asked["turn"]["session"]) == (run, "acme")
    assert client.response(run)["result"]["status"] == "completed"

    compaction = client.post("session/compact", session="acme")
    reply(client, "credentials/request", result={"apiKey": KEY})
    assert client.response(compaction)["result"]["status"] == "completed"

    client.post("worker/run")
    for key in (KEY, None):
        turn = client.call("turn/submit", session="acme", prompt="hi")["turnId"]
        assert reply(client, "credentials/request", result={"apiKey": key})["turnId"] == turn
        assert client.call("turn/wait", turnId=turn)["status"] == "completed"
    assert [KEY in str(request.headers) for request in model.requests] == [True, True, True, False]
    assert KEY.encode() not in b"".join(client.process.communicate(timeout=60))
    assert KEY.encode() not in on_disk(home)


def test_a_client_that_gives_no_key_never_gets_the_configs(client, model):
    client.initialize(credentials=True)
    for response in (
        {"error": {"code": 1, "message": "the vault is down"}},
        {"result": {"api_key": KEY}},
        {"result": {"apiKey": ""}},
        {"result": KEY},
        {"result": None},
    ):
        run = client.post("turn/run", prompt="hi")
        reply(client, "credentials/request", **response)
        error = client.response(run)["result"]["error"]
        assert (error["kind"], KEY in error["message"]) == ("auth", False)
    assert model.requests == []


def test_fork_and_rewind(client, model):
    client.initialize()
    for fruit in ("apple", "banana", "cherry"):
        client.call("turn/run", session="a", prompt=fruit)
    banana = client.call("session/transcript", session="a")["entries"][2]["turnId"]
    assert client.refusal("session/fork", session="a", key="b", turnId=banana)["code"] == -32602
    assert client.call("session/fork", session="a", key="b", at=banana) == {"session": "b"}
    assert client.call("session/rewind", session="a", turnId=banana) == {"undone": 2}
    assert client.refusal("session/rewind", session="a", turnId=banana)["data"]["kind"] == "input"
    for session, recalled in (("a", ["apple"]), ("b", ["apple", "banana"])):
        client.call("turn/run", session=session, prompt="Which?")
        assert [m for m in model.requests[-1].texts if m in "apple banana cherry"] == recalled


@pytest.mark.parametrize("deferred", [False, True])
def test_always_is_an_answer(client, model, deferred):
    model.script(call("refund"), call("refund"), say("Done."))
    client.initialize(tools=[REFUND], approvals=True)
    run = client.post("turn/run", session="s", prompt="hi")
    answer = {"defer": True} if deferred else {"approved": "always"}
    id = reply(client, "approval/request", result=answer)["id"]
    if deferred:
        assert client.call("request/answer", id=id, approved="always") == {"accepted": True}
    for _ in range(2):
        reply(client, "tool/call", result={"text": "refunded"})
    assert client.response(run)["result"]["text"] == "Done."
    assert {message.get("method") for message in client.unread} == {"turn/event"}


def test_a_message_with_the_running_turns_key_still_joins_it(client, model):
    client.initialize(credentials=True)
    model.script(call("refund"), say("Done."))
    run = client.post("turn/run", session="acme", prompt="hi", tools=[{"name": "refund"}])
    reply(client, "credentials/request", result={"apiKey": KEY})
    tool_call = client.request("tool/call")
    more = client.post("turn/run", session="acme", prompt="and more", ifBusy="steer")
    reply(client, "credentials/request", result={"apiKey": KEY})
    assert client.response(more)["result"]["steered"]
    client.send(id=tool_call["id"], result={"text": "refunded"})
    assert client.response(run)["result"]["status"] == "completed"
