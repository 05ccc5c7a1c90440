"""Real messages of both protocols, from a client of `serve` whose turns run on a stdio harness."""

import json
from contextlib import closing
from typing import NamedTuple

from wire.client import Client
from wire.puppet import EVERYTHING
from wire.support import config, write_json

SERVE, HARNESS = "serve-1.json", "harness-protocol-1.json"

EVERY_EVENT = """
ask('session/bind', binding={'thread': 't'})
emit('reasoning_delta', itemId='r', text='hm')
emit('text_delta', itemId='draft', text='Let me')
emit('message_discarded', itemId='draft')
emit('plan_updated', steps=[{'text': 'look'}])
emit('tool_started', itemId='n', name='exec')
ask('tool/check', call={'id': 'n', 'name': 'exec'})
ask('approval/request', approval={'tool': 'exec', 'itemId': 'n'})
emit('tool_output', itemId='n', text='a')
emit('tool_finished', itemId='n', exitCode=None, media=[{'data': 'aGk=', 'mimeType': 'text/plain'}])
ask('tool/call', call={'id': 'c', 'name': 'lookup'})
ask('input/request', questions=[{'id': 'q', 'question': 'Which?', 'options': [{'label': 'a'}]}])
emit('usage', inputTokens=3)
emit('notice', message='note')
emit('native', method='odd', params=None)
emit('provider_data', itemId='answer', data={})
emit('model_call', startedAt=1.5, endedAt=2.5)
answer('marmalade')
"""
HANG = "ask('session/history'); hang(); end(status='interrupted')"
DEFERRED = """
ask('approval/request', approval={'tool': 'exec'})
ask('input/request', questions=[{'id': 'q', 'question': 'Who?'}])
answer('[1, null]')
"""


class Sent(NamedTuple):
    """A message, the schema file that describes it, and the method that it responds to, if any."""

    file: str
    sender: str
    message: dict
    reply_to: str | None


def real_traffic(puppet, folder):
    """It has every method of `serve`, and every event of both protocols."""
    to_harness, to_host = folder / "to-harness.jsonl", folder / "to-host.jsonl"
    script = 'in=$1 out=$2; shift 2; tee -a "$in" | "$@" | tee -a "$out"'
    command = ["sh", "-c", script, "sh", str(to_harness), str(to_host)]
    command += puppet.command(EVERYTHING | {"credentials": True})
    settings = config(command, maxChildren=1) | {"plugins": {"allow": ["stdio"]}}
    with closing(Client(write_json(folder / "traffic.json", settings))) as client:
        hello = {"approvals": True, "questions": True, "credentials": True, "aprovals": True}
        client.initialize(tools=[{"name": "lookup"}], **hello)
        _run_turns(client)
        _query(client)
        _run_submitted_turn(client)
        client.process.stdin.close()
        assert client.process.wait(30) == 0
    heard, said = ([*map(json.loads, f.read_bytes().splitlines())] for f in (to_harness, to_host))
    # A second process would number its requests from the start again.
    assert [message.get("method") for message in heard].count("initialize") == 1
    return [
        *_one_way(SERVE, "host", client.received, client.sent),
        *_one_way(SERVE, "client", client.sent, client.received),
        *_one_way(HARNESS, "host", heard, said),
        *_one_way(HARNESS, "harness", said, heard),
    ]


def _one_way(file, sender, messages, opposite):
    asked = {each["id"]: each["method"] for each in opposite if {"id", "method"} <= each.keys()}
    for message in messages:
        yield Sent(file, sender, message, asked[message["id"]] if "result" in message else None)


def _answer(client, method, **result):
    client.send(id=client.request(method)["id"], result=result)


def _start(client, method, **params):
    id = client.post(method, **params)
    _answer(client, "credentials/request", apiKey=None)
    return id


def _run_turns(client):
    id = _start(client, "turn/run", session="s", prompt=EVERY_EVENT)
    _answer(client, "approval/request", approved=True)
    _answer(client, "tool/call", text="found")
    _answer(client, "input/request", answers="a")
    assert client.response(id)["result"]["text"] == "marmalade"

    client.event(id := _start(client, "turn/run", session="s", prompt=HANG), "text_delta")
    client.call("turn/steer", requestId=id, text="left")
    client.call("turn/interrupt", requestId=id)
    client.send(method="request/cancel", params={"id": id})
    client.response(_start(client, "session/compact", session="s"))
    client.call("turn/run", prompt="x", runtime="ghost")
    client.refusal("model/select", runtime="ghost")


def _query(client):
    client.send(id="bare", method="ping", params=None)
    client.response("bare")
    for method in ("session/list", "session/usage", "model/list", "model/select", "harness/list"):
        client.call(method)
    client.call("session/search", words="marmalade")
    first, *_ = client.call("session/transcript", session="s")["entries"]
    client.call("session/fork", session="s", key="copy")
    client.call("session/setModel", session="s", model=None)
    for method in ("status", "interrupt"):
        client.call(f"session/{method}", session="s")
    client.call("session/rewind", session="s", turnId=first["turnId"])
    for method in ("reset", "delete"):
        client.call(f"session/{method}", session="s")
    client.call("session/prune", olderThan=3600)


def _run_submitted_turn(client):
    turn = client.call("turn/submit", session="d", prompt=DEFERRED, outputSchema={"type": "array"})
    client.call("turn/status", **turn)
    worker = _start(client, "worker/run")
    for method, answer in [("approval", {"approved": "always"}), ("input", {"answers": "me"})]:
        _answer(client, f"{method}/request", defer=True)
        [request] = client.call("request/list")["requests"]
        client.call("request/answer", id=request["id"], **answer)
    assert client.call("turn/wait", **turn)["output"] == [1, None]
    client.call("turn/events", **turn)
    client.call("host/drain", seconds=5)
    client.response(worker)
