import json
import signal
import subprocess
import time

import psutil
import pytest

from programs import HARNESS_HOST
from wire.client import Client
from wire.puppet import EVERYTHING
from wire.support import write_json

BIND = "ask('session/bind', binding={'thread': 't'}); "
HANG = "hang(); end(status='interrupted')"
FLOOD = "[emit('text_delta', itemId='a', text='x' * 100) for _ in range(20_000)]; "
LOOKUP = {
    "name": "lookup",
    "inputSchema": {"type": "object", "properties": {"n": {"type": "integer"}}},
}


def calls(name="lookup", **arguments):
    call = {"id": "c", "name": name, "arguments": arguments}
    return f"answer(json.dumps(ask('tool/call', call={call})['result']))"


@pytest.fixture
def client(puppet, home):
    settings = puppet.config(EVERYTHING) | {
        "tools": {"deny": ["forbidden"]},
        "plugins": {"allow": ["stdio"]},
    }
    client = Client(write_json(home / "config.json", settings))
    yield client
    client.close()


def test_the_handshake_comes_first_and_once(client):
    assert client.refusal("session/list")["code"] == -32600
    refusal = client.refusal("initialize", protocolVersions=[7])
    assert refusal["code"] == -32002
    assert "version 1, but was offered [7]" in refusal["message"]
    assert client.initialize()["protocolVersion"] == 1
    assert client.refusal("initialize", protocolVersions=[1])["code"] == -32600


def test_bad_input_is_answered_and_the_server_goes_on(client):
    client.initialize()
    for line, code in [
        (b"{nope", -32700),
        (b"\xff", -32700),
        (b"[]", -32600),
        (b"{}", -32600),
        (b'{"method": "ping"}', -32600),
    ]:
        client.write(line + b"\n")
        assert client.response(None)["error"]["code"] == code
    client.send(id="bare", method="ping", params=None)
    assert client.response("bare")["result"] == {"running": []}
    assert client.refusal("tool/call")["code"] == -32601
    assert "runtme" in client.refusal("turn/run", prompt="x", runtme="mine")["message"]
    assert "sesion" in client.refusal("session/search", words="x", sesion="a")["message"]
    assert "$.access" in client.refusal("turn/run", prompt="x", access="all")["message"]
    assert client.refusal("turn/run", prompt="x", session=" ")["data"]["kind"] == "input"
    assert client.refusal("model/select", runtime="ghost")["data"]["kind"] == "selection"
    assert client.call("turn/run", prompt="answer('fine')")["text"] == "fine"


def test_a_failed_turn_is_a_result_after_its_events(client):
    client.initialize()
    result = client.response(id := client.post("turn/run", prompt="x", runtime="ghost"))["result"]
    assert (result["status"], result["error"]["kind"]) == ("failed", "selection")
    assert [event["type"] for event in client.events(id)] == ["turn_started", "turn_ended"]
    assert client.events(id)[-1]["result"] == result


def test_turns_run_at_once_and_can_be_steered_interrupted_and_cancelled(client):
    client.initialize()
    steered = client.post("turn/run", session="a", prompt=BIND + "answer(steers.get())")
    stopped, cancelled = (client.post("turn/run", prompt=HANG) for _ in range(2))
    client.event(stopped, "text_delta")
    client.event(cancelled, "text_delta")
    assert client.call("ping")["running"] == [steered, stopped, cancelled]
    busy = client.call("turn/run", session="a", prompt="x", ifBusy="reject")
    assert busy["error"]["kind"] == "busy"

    assert client.call("turn/steer", requestId=steered, text="left") == {"accepted": True}
    assert client.call("turn/interrupt", requestId=stopped) == {"found": True}
    client.send(method="request/cancel", params={"id": cancelled})
    assert client.response(steered)["result"]["text"] == "left"
    assert client.response(stopped)["result"]["status"] == "interrupted"
    assert client.response(cancelled)["error"]["code"] == -32800
    assert client.call("turn/steer", requestId=steered, text="late") == {"accepted": False}
    assert client.call("turn/interrupt", requestId=stopped) == {"found": False}


def test_an_interrupt_in_the_same_write_as_its_turn_is_not_lost(client):
    client.initialize()
    run = {"id": "t", "method": "turn/run", "params": {"prompt": HANG}}
    stop = {"id": "i", "method": "turn/interrupt", "params": {"requestId": "t"}}
    client.write(f"{json.dumps(run)}\n{json.dumps(stop)}\n".encode())
    assert client.response("t")["result"]["status"] == "interrupted"


def test_the_clients_tools_pass_through_the_hosts_policy(client):
    client.initialize(tools=[LOOKUP, {"name": "forbidden"}])
    id = client.post("turn/run", prompt=calls(n=7))
    request = client.request("tool/call")
    call = {"itemId": "c", "name": "lookup", "arguments": {"n": 7}}
    assert request["params"] == {"requestId": id, "call": call}
    client.send(id=request["id"], result={"text": "seven"})
    assert json.loads(client.response(id)["result"]["text"])["text"] == "seven"

    guarded = [LOOKUP | {"needsApproval": True}]
    for prompt, tools in [(calls(n="x"), []), (calls("forbidden"), []), (calls(n=1), guarded)]:
        assert json.loads(client.call("turn/run", prompt=prompt, tools=tools)["text"])["isError"]
    assert {message.get("method") for message in client.unread} == {"turn/event"}


def test_calls_and_approvals_carry_the_id_of_their_events_even_if_a_harness_reuses_one(client):
    client.initialize(tools=[LOOKUP | {"needsApproval": True}], approvals=True)
    prompt = """
import concurrent.futures
def call(n, ask=ask):
    return ask('tool/call', call={'id': 'same', 'name': 'lookup', 'arguments': {'n': n}})
list(concurrent.futures.ThreadPoolExecutor(3).map(call, range(3)))
answer('done')"""
    id = client.post("turn/run", prompt=prompt)
    asked = [client.request("approval/request") for _ in range(3)]
    for request in reversed(asked):
        client.send(id=request["id"], result={"approved": True})
    called = [client.request("tool/call") for _ in range(3)]
    for request in called:
        client.send(id=request["id"], result={})
    assert client.response(id)["result"]["text"] == "done"

    def ids(items):
        return {item["arguments"]["n"]: item["itemId"] for item in items}

    started = ids(event for event in client.events(id) if event["type"] == "tool_started")
    assert len(set(started.values())) == 3
    assert ids(request["params"]["approval"] for request in asked) == started
    assert ids(request["params"]["call"] for request in called) == started


def test_a_tool_that_fails_or_never_answers_is_a_failed_call(client):
    client.initialize(tools=[LOOKUP])
    id = client.post("turn/run", prompt=calls())
    client.send(id=client.request("tool/call")["id"], error={"code": 1, "message": "no database"})
    assert "no database" in client.response(id)["result"]["text"]

    id = client.post("turn/run", prompt=calls(), tools=[LOOKUP | {"timeout": 0.05}])
    assert client.request("request/cancel")["params"] == {"id": client.request("tool/call")["id"]}
    assert json.loads(client.response(id)["result"]["text"])["isError"]


def test_approvals_and_questions_reach_a_client_that_takes_them(client):
    client.initialize(approvals=True, questions=True)
    question = {"id": "q", "question": "Which?", "options": [{"label": "a"}, {"label": "b"}]}
    prompt = f"""answer(json.dumps([
        ask('approval/request', approval={{'tool': 'exec', 'command': 'ls'}})['result'],
        ask('input/request', questions=[{question}])['result']]))"""
    id = client.post("turn/run", prompt=prompt, outputSchema={"type": "array"})
    request = client.request("approval/request")
    assert request["params"]["approval"]["command"] == "ls"
    client.send(id=request["id"], result={"approved": True})
    request = client.request("input/request")
    assert "2. b" in request["params"]["prompt"]
    client.send(id=request["id"], result={"answers": "2"})
    output = client.response(id)["result"]["output"]
    assert output == [{"approved": True}, {"answers": {"q": ["b"]}}]


def test_the_session_operations(client):
    client.initialize()
    client.call("turn/run", session="s", prompt=BIND + "answer('marmalade')")
    assert [session["key"] for session in client.call("session/list")["sessions"]] == ["s"]
    assert client.call("session/search", words="marmalade")["hits"][0]["session"] == "s"
    assert client.call("session/transcript", session="s")["entries"][-1]["text"] == "marmalade"
    client.call("session/setModel", session="s", model="acme/m2")
    assert client.call("session/status", session="s")["model"] == "acme/m2"
    compact = client.post("session/compact", session="s")
    assert client.response(compact)["result"]["status"] == "completed"
    assert "compaction" in [event["type"] for event in client.events(compact)]
    assert client.call("session/interrupt", session="s") == {"found": False}
    assert client.call("session/reset", session="s") == {"found": True}
    assert client.call("session/transcript", session="s") == {"entries": []}
    assert client.call("session/delete", session="s") == {"found": True}
    assert client.call("session/delete", session="s") == {"found": False}
    assert client.call("model/select")["runtime"] == "mine"
    assert {"model": "acme/m1", "runtime": "mine"} in client.call("model/list")["models"]
    assert "mine" in [harness["id"] for harness in client.call("harness/list")["harnesses"]]


@pytest.mark.parametrize(("stop", "status"), [(None, 0), (signal.SIGTERM, 143)])
def test_stopping_interrupts_the_turns_and_leaves_nothing(client, puppet, stop, status):
    client.initialize(tools=[LOOKUP])
    id = client.post(
        "turn/run", prompt="ask('tool/call', call={'id': 'c', 'name': 'lookup'}); " + HANG
    )
    client.request("tool/call")
    client.process.send_signal(stop) if stop else client.process.stdin.close()
    assert client.response(id)["result"]["status"] == "interrupted"
    assert (client.process.wait(30), client.process.stderr.read()) == (status, b"")
    assert not any(map(psutil.pid_exists, puppet.pids()))


def test_a_slow_client_holds_up_no_harness_and_loses_no_text(client, home):
    client.initialize()
    id = client.post("turn/run", prompt=FLOOD + f"answer('done'); open('{home}/sent', 'w')")
    while not (home / "sent").exists():
        time.sleep(0.01)
    messages = (json.loads(line) for line in client.process.stdout)
    deltas = []
    while (message := next(messages)).get("id") != id:
        deltas += [e["text"] for e in [message["params"]["event"]] if e["type"] == "text_delta"]
    assert "".join(deltas).count("x") == 2_000_000
    assert len(deltas) < 20_000


@pytest.mark.parametrize("closes_output", [True, False], ids=["vanished", "never reads"])
@pytest.mark.slow
def test_a_client_that_goes_away_in_mid_flood_leaves_nothing(client, puppet, home, closes_output):
    client.initialize()
    client.post("turn/run", prompt=FLOOD + f"open('{home}/sent', 'w'); " + HANG)
    while not (home / "sent").exists():
        time.sleep(0.01)
    if closes_output:
        client.process.stdout.close()
    client.process.stdin.close()
    assert (client.process.wait(30), client.process.stderr.read()) == (0, b"")
    assert not any(map(psutil.pid_exists, puppet.pids()))


def test_a_client_that_vanishes_is_noticed_though_its_input_stays_open(client, puppet):
    client.initialize(approvals=True)
    client.post("turn/run", prompt="ask('approval/request', approval={'tool': 'exec'}); " + HANG)
    client.request("approval/request")
    client.process.stdout.close()
    assert (client.process.wait(30), client.process.stderr.read()) == (0, b"")
    assert not any(map(psutil.pid_exists, puppet.pids()))


@pytest.mark.parametrize(
    ("filler", "size", "why"), [(b"x", 65 << 20, b"64 MiB"), (b"[", 1 << 20, b"nested")]
)
def test_a_line_over_a_limit_ends_the_server_with_a_reason(client, filler, size, why):
    _, said = client.process.communicate(b'{"params": ' + filler * size, timeout=60)
    assert (client.process.returncode, why in said) == (9, True)


def test_requests_before_end_of_input_are_answered():
    hello = {"id": 1, "method": "initialize", "params": {"protocolVersions": [1]}}
    lines = f"{json.dumps(hello)}\n{json.dumps({'id': 2, 'method': 'session/list'})}".encode()
    done = subprocess.run([HARNESS_HOST, "serve"], input=lines, capture_output=True, check=True)
    assert json.loads(done.stdout.splitlines()[1])["result"] == {"sessions": []}


def test_a_bad_config_exits_2_with_nothing_on_the_wire(home):
    argv = [HARNESS_HOST, "serve", "--config", str(home / "missing.json5")]
    done = subprocess.run(argv, input=b"", capture_output=True)
    assert (done.returncode, done.stdout, b"missing.json5" in done.stderr) == (2, b"", True)


EXPORTS = """
from harness_host import Manifest, Plugin, tool

@tool
def export() -> str:
    "Export."
    return "x" * (65 << 20)

plugin = Plugin("exports", Manifest(), lambda api: api.register_tool(export))
"""


@pytest.mark.slow
def test_a_tool_result_that_exceeds_a_line_reaches_the_client_cut_short(puppet, home, monkeypatch):
    # Tools that are not the client's own come from plugins, which are found by entry point.
    (home / "exports.py").write_text(EXPORTS)
    (home / "exports-1.dist-info").mkdir()
    (home / "exports-1.dist-info" / "entry_points.txt").write_text(
        "[harness_host.plugins]\nexports = exports:plugin\n"
    )
    (home / "exports-1.dist-info" / "METADATA").write_text("Name: exports\nVersion: 1\n")
    monkeypatch.setenv("PYTHONPATH", str(home))
    settings = puppet.config(EVERYTHING) | {"plugins": {"allow": ["stdio", "exports"]}}
    client = Client(write_json(home / "config.json", settings))
    try:
        client.initialize()
        call = {"id": "c", "name": "export", "arguments": {}}
        id = client.post("turn/run", prompt=f"ask('tool/call', call={call}); answer('done')")
        finished = client.event(id, "tool_finished")["params"]["event"]
        assert finished["output"].endswith("were left out. Ask for less at a time.]")
        assert client.response(id)["result"]["text"] == "done"
    finally:
        client.close()
