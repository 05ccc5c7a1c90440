"""Durable turns through `serve`. Servers that share a state directory stand for processes."""

import json
import signal
import time
from contextlib import ExitStack, closing

import pytest

from wire.client import Client
from wire.puppet import EVERYTHING
from wire.support import write_json

BIND = "ask('session/bind', binding={'thread': 't'}); "
HANG = "hang(); end(status='interrupted')"
REFUND = {"name": "refund", "inputSchema": {"type": "object"}, "needsApproval": True}
CALL = "{'id': 'c', 'name': 'refund', 'arguments': {'order': 7}}"
REFUNDING = f"""result = ask('tool/call', call={CALL}).get('result')
answer(result['text']) if result else end(status='interrupted')"""
QUESTION = "{'id': 'q', 'question': 'Who?'}"
ASKING = f"answer(json.dumps(ask('input/request', questions=[{QUESTION}])['result']))"


@pytest.fixture
def serve(puppet, home):
    """Starts a server, and greets it with these params."""

    def serve(**hello):
        client = clients.enter_context(closing(Client(config)))
        client.initialize(**hello)
        return client

    config = write_json(home / "config.json", puppet.config(EVERYTHING))
    with ExitStack() as clients:
        yield serve


def submit(client, prompt, session="s", **params):
    return client.call("turn/submit", session=session, prompt=prompt, **params)["turnId"]


def wait_for(client, turn, type):
    return client.event(client.post("turn/events", turnId=turn), type)["params"]


def leaves_quietly(client, status=0):
    return (client.process.wait(30), client.process.stderr.read()) == (status, b"")


def test_a_submitted_turn_runs_once_on_the_clients_tools_and_can_be_read_from_a_cursor(serve):
    client = serve(tools=[REFUND], approvals=True)
    turn = submit(client, REFUNDING, idempotencyKey="k")
    assert submit(client, REFUNDING, idempotencyKey="k") == turn
    status = client.call("turn/status", turnId=turn)
    assert (status["state"], "none is running" in status["waitsFor"]) == ("queued", True)

    origin = {"requestId": client.post("worker/run"), "turnId": turn, "session": "s"}
    asked = client.request("approval/request")
    assert asked["params"].items() >= origin.items()
    client.send(id=asked["id"], result={"approved": True})
    called = client.request("tool/call")
    call = {"itemId": "c", "name": "refund", "arguments": {"order": 7}}
    assert called["params"] == origin | {"call": call}
    client.send(id=called["id"], result={"text": "refunded"})
    result = client.call("turn/wait", turnId=turn)
    assert result["text"] == "refunded"
    assert client.call("turn/status", turnId=turn)["result"] == result
    assert client.call("turn/run", session="s", prompt=REFUNDING, idempotencyKey="k") == result

    whole = client.post("turn/events", turnId=turn)
    assert client.response(whole)["result"] == result
    log = client.log(whole)
    assert [log[0][1]["type"], log[-1][1]["type"]] == ["turn_started", "turn_ended"]
    for seen in (2, len(log)):
        rest = client.post("turn/events", turnId=turn, after=log[seen - 1][0])
        assert client.response(rest)["result"] == result
        assert client.log(rest) == log[seen:]
    assert {message["method"] for message in client.unread} == {"turn/event"}


def test_deferred_requests_are_listed_and_answered(serve):
    client = serve(approvals="defer", questions="defer")
    client.post("worker/run", tools=[REFUND])
    refund, question = submit(client, REFUNDING), submit(client, ASKING, session="t")
    approval = wait_for(client, refund, "approval_requested")["event"]["id"]
    input = wait_for(client, question, "input_requested")["event"]["id"]
    listed = {r["id"]: (r["type"], r["turnId"]) for r in client.call("request/list")["requests"]}
    assert listed == {approval: ("approval", refund), input: ("input", question)}
    [only] = client.call("request/list", session="s")["requests"]
    assert (only["tool"], only["arguments"]) == ("refund", {"order": 7})

    for wrong in ({}, {"answers": "yes"}, {"approved": "yes"}, {"approved": True, "answers": "y"}):
        assert client.refusal("request/answer", id=approval, **wrong)["code"] == -32602
    assert client.call("request/answer", id=approval, approved=False) == {"accepted": True}
    assert client.call("request/answer", id=approval, approved=True) == {"accepted": False}
    assert client.call("request/answer", id=input, answers={"q": "Ann"}) == {"accepted": True}
    assert "denied" in client.call("turn/wait", turnId=refund)["text"]
    assert "Ann" in client.call("turn/wait", turnId=question)["text"]
    assert {message.get("method") for message in client.unread} <= {"turn/event", None}


def test_a_client_can_defer_a_request_that_it_was_asked(serve):
    client = serve(approvals=True, questions=True)
    approving = "answer(ask('approval/request', approval={'tool': 'exec'})['result']['approved'])"
    for prompt, method, answer, text in [
        (approving, "approval/request", {"approved": True}, "True"),
        (ASKING, "input/request", {"answers": "Ann"}, '{"answers": {"q": ["Ann"]}}'),
    ]:
        run = client.post("turn/run", session="s", prompt=prompt)
        asked = client.request(method)
        client.send(id=asked["id"], result={"defer": True})
        assert len(client.call("request/list")["requests"]) == 1
        assert client.call("request/answer", id=asked["params"]["id"], **answer)["accepted"]
        assert client.response(run)["result"]["text"] == text
    for unclear in ({}, {"defer": False}, {"approved": True, "defer": True}):
        run = client.post("turn/run", prompt=approving)
        client.send(id=client.request("approval/request")["id"], result=unclear)
        assert client.response(run)["result"]["text"] == "False"


def test_a_turn_is_steered_and_interrupted_by_its_id(serve):
    client = serve()
    client.post("worker/run")
    steered = submit(client, BIND + "emit('plan_updated', text='p'); answer(steers.get())")
    stopped = submit(client, HANG, session="t")
    wait_for(client, steered, "plan_updated")
    assert client.call("turn/steer", turnId=steered, text="left") == {"accepted": True}
    assert client.call("turn/wait", turnId=steered)["text"] == "left"
    waiting = client.post("turn/wait", turnId=stopped)
    client.send(method="request/cancel", params={"id": waiting})
    assert client.response(waiting)["error"]["code"] == -32800
    assert client.call("turn/interrupt", turnId=stopped) == {"found": True}
    assert client.call("turn/interrupt", turnId=stopped) == {"found": False}
    assert client.call("turn/wait", turnId=stopped)["status"] == "interrupted"
    failed = submit(client, "x", runtime="ghost")
    assert client.call("turn/wait", turnId=failed)["error"]["kind"] == "selection"

    params = {"session": "u", "prompt": HANG, "idempotencyKey": "k"}
    run = {"id": "t", "method": "turn/run", "params": params}
    stop = {"id": "i", "method": "turn/interrupt", "params": {"requestId": "t"}}
    client.write(f"{json.dumps(run)}\n{json.dumps(stop)}\n".encode())
    assert client.response("t")["result"]["status"] == "interrupted"


def test_bad_params_are_refused_and_change_nothing(serve):
    client = serve()
    turn = submit(client, "first", idempotencyKey="k")
    [row] = client.call("session/list")["sessions"]
    for method, params, named in [
        ("turn/submit", {"prompt": "x"}, "session"),
        ("turn/submit", {"session": "s", "prompt": "x", "tools": []}, "tools"),
        ("turn/submit", {"session": "s", "prompt": "other", "idempotencyKey": "k"}, "key"),
        *((f"turn/{verb}", {"turnId": "nope"}, "nope") for verb in ("status", "wait", "events")),
        ("turn/interrupt", {"turnId": "nope"}, "nope"),
        ("turn/interrupt", {}, "exactly one"),
        ("turn/steer", {"turnId": turn, "requestId": 1, "text": "x"}, "exactly one"),
        ("turn/events", {"turnId": turn, "after": -1}, "after"),
        ("request/answer", {"id": "nope", "approved": True}, "nope"),
        ("request/list", {"sesion": "s"}, "sesion"),
        ("worker/run", {"concurrency": 0}, "concurrency"),
        ("host/drain", {"seconds": -1}, "seconds"),
        ("session/list", {"limit": 0}, "limit"),
        ("session/list", {"after": "s"}, "after"),
        ("session/list", {"after": row | {"updatedAt": "0001-01-01T00:00:00"}}, "updatedAt"),
        ("session/usage", {"since": "yesterday"}, "since"),
        ("session/prune", {}, "olderThan"),
        ("session/prune", {"olderThan": 0, "session": "other"}, "session"),
    ]:
        refusal = client.refusal(method, **params)
        assert (refusal["code"], named in refusal["message"]) == (-32602, True), refusal
    assert client.call("session/list")["sessions"] == [row]
    assert client.call("turn/status", turnId=turn)["state"] == "queued"


def test_paging_usage_and_pruning(serve):
    client = serve()
    for key in ("a:1", "a:2", "b:1", "a:3"):
        client.call("turn/run", session=key, prompt="emit('usage', totalTokens=5); answer('ok')")
    page = client.call("session/list", prefix="a:", limit=2)["sessions"]
    page += client.call("session/list", prefix="a:", limit=2, after=page[-1])["sessions"]
    assert [row["key"] for row in page] == ["a:3", "a:2", "a:1"]
    usage = client.call("session/usage", prefix="a:", since="2020-01-01T00:00:00Z")["usage"]
    assert usage["acme/m1"]["totalTokens"] == 15
    hits = client.call("session/search", words="ok", prefix="b:", limit=1)["hits"]
    assert [hit["session"] for hit in hits] == ["b:1"]
    assert client.call("request/list", prefix="b:") == {"requests": []}
    assert client.call("session/usage", since=time.time() + 60) == {"usage": {}}
    assert client.call("session/prune", olderThan=3600) == {"deleted": 0}
    assert client.call("session/prune", olderThan=0, prefix="%") == {"deleted": 0}
    assert client.call("session/prune", olderThan=0) == {"deleted": 4}


@pytest.mark.slow
def test_a_drain_finishes_the_running_turn_and_leaves_the_queued_one(serve):
    client = serve(tools=[REFUND | {"needsApproval": False}])
    work = client.post("worker/run")
    running, queued = submit(client, REFUNDING), submit(client, "answer('later')")
    called = client.request("tool/call")
    drain = client.post("host/drain", seconds=60)
    assert client.refusal("turn/run", prompt="x")["data"]["kind"] == "aborted"
    client.send(id=called["id"], result={"text": "refunded"})
    assert client.response(drain)["result"] == client.response(work)["result"] == {}
    assert "stopping" in client.refusal("session/list")["message"]
    client.process.stdin.close()
    assert leaves_quietly(client)
    other = serve()
    assert other.call("turn/status", turnId=running)["result"]["text"] == "refunded"
    assert other.call("turn/status", turnId=queued)["state"] == "queued"


GOING_AWAY = {
    "end of input": (lambda client: client.process.stdin.close(), 0),
    "closed output": (lambda client: client.process.stdout.close(), 0),
    "SIGTERM": (lambda client: client.process.send_signal(signal.SIGTERM), 143),
    "broken line": (lambda client: client.write(b'{"params": ' + b"[" * 50_000 + b"\n"), 9),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", GOING_AWAY)
def test_a_client_that_goes_away_leaves_its_turns_as_a_closing_worker_does(serve, how):
    first = serve(tools=[REFUND], approvals=True)
    first.post("worker/run")
    waiting, queued = submit(first, REFUNDING), submit(first, "answer('later')")
    running = submit(first, HANG, session="t", idempotencyKey="k")
    request = first.request("approval/request")["params"]["id"]
    wait_for(first, running, "text_delta")
    first.post("turn/wait", turnId=waiting)
    leave, status = GOING_AWAY[how]
    leave(first)
    assert first.process.wait(30) == status
    assert b"Traceback" not in first.process.stderr.read()

    second = serve(tools=[REFUND], approvals=True)
    states = [second.call("turn/status", turnId=turn) for turn in (waiting, queued, running)]
    assert [status["state"] for status in states] == ["waiting", "queued", "ended"]
    assert states[2]["result"]["status"] == "interrupted"
    second.post("worker/run")
    asked = second.request("approval/request")
    assert asked["params"]["id"] == request
    second.send(id=asked["id"], result={"approved": True})
    called = second.request("tool/call")["params"]
    assert (called["turnId"], called["call"]["arguments"]) == (waiting, {"order": 7})
    assert called["call"]["itemId"] == asked["params"]["approval"]["itemId"] == "c"


@pytest.mark.slow
def test_a_client_that_only_watches_or_repeats_a_turn_does_not_stop_it_by_leaving(serve):
    owner, watcher = serve(), serve()
    params = {"session": "s", "prompt": HANG, "idempotencyKey": "k"}
    turn = owner.event(owner.post("turn/run", **params), "turn_started")["params"]["event"][
        "turnId"
    ]
    repeat, wait = watcher.post("turn/run", **params), watcher.post("turn/wait", turnId=turn)
    watcher.event(repeat, "text_delta")
    watcher.process.stdin.close()
    assert {watcher.response(id)["error"]["data"]["kind"] for id in (repeat, wait)} == {"aborted"}
    assert leaves_quietly(watcher)
    assert owner.call("turn/status", turnId=turn)["state"] == "running"

    assert serve().call("turn/interrupt", turnId=turn) == {"found": True}
    late = serve()
    last = [late.post(method, turnId=turn) for method in ("turn/wait", "turn/events")]
    late.process.stdin.close()
    assert [late.response(id)["result"]["status"] for id in last] == ["interrupted"] * 2
