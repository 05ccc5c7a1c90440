"""What goes into a prompt, and each way in which one ends."""

import base64

import pytest

from codex.support import PIXEL
from editor.support import asker_config, editor, on_host, refusal
from harness_host import DEFER
from harness_host.testing import Gate, call, comment, empty, fail, say, shell, usage, wait
from harness_protocol import run_in_thread

pytestmark = pytest.mark.natives

CANCELLED = {"stopReason": "cancelled"}


def cancel(session):
    return {"method": "session/cancel", "params": {"sessionId": session}}


def test_text_links_resources_and_images_reach_the_model(model):
    pixel, table = base64.b64encode(PIXEL).decode(), base64.b64encode(b"a,b\n").decode()
    blocks = (
        "Compare ",
        {"type": "resource_link", "uri": "file:///p/a.py", "name": "a.py"},
        " with ",
        {"type": "resource", "resource": {"uri": "file:///p/b%20c.py#L1:2", "text": "unsaved"}},
        ".",
        "Be brief.",
        {"type": "image", "data": pixel, "mimeType": "image/jpeg"},
        {"type": "image", "data": table, "mimeType": "image/svg+xml"},
    )
    blob = {"type": "resource", "resource": {"uri": "file:///p/t.csv", "blob": table}}
    with editor(model.config("embedded")) as client:
        session = client.new()
        client.prompt(session, *blocks)
        client.prompt(session, blob)
    first = model.requests[0]
    assert first.prompt.startswith(
        "Compare [@a.py](file:///p/a.py) with [@b c.py](file:///p/b%20c.py#L1:2).\nBe brief.\n\n"
        '<context ref="file:///p/b%20c.py#L1:2">\nunsaved\n</context>'
    )
    # A provider would refuse the whole request for an image that is not what it claims to be.
    assert first.images == [f"data:image/png;base64,{pixel}"]
    (file,) = on_host(lambda host: host.session(session).transcript())[2].media
    assert (file.name, file.data) == ("t.csv", b"a,b\n")


def test_a_second_prompt_waits_and_another_session_does_not(model):
    model.script(wait(gate := Gate()), say("One."), say("Other."), say("Two."))
    with editor(model.config("embedded")) as client:
        session, other = client.new(), client.new()
        first = client.begin(session, "First")
        gate.wait_reached()
        second = client.begin(session, "Second")
        assert client.prompt(other, "Meanwhile") == "end_turn"
        gate.open()
        assert second.result() == first.result(0) == {"stopReason": "end_turn"}
    assert (client.said(session), client.said(other)) == ("One.Two.", "Other.")
    assert model.requests[-1].texts == ["First", "One.", "Second"]


def test_a_cancel_stops_every_open_prompt_and_no_later_one(model):
    with editor(model.config("embedded")) as client:
        session = client.new()
        assert client.begin(session, "Never begun", then=[cancel(session)]).result() == CANCELLED
        model.script(wait(gate := Gate()), say("never"))
        calls = [client.begin(session, "Running"), client.begin(session, "Waiting")]
        gate.wait_reached()
        client.send(cancel(session))
        assert [each.result() for each in calls] == [CANCELLED] * 2
        client.send(cancel(session), cancel("unknown"))
        assert client.prompt(session, "Later") == "end_turn"
    assert [request.prompt for request in model.requests] == ["Running", "Later"]


def test_cancelling_a_request_stops_only_its_prompt(model):
    model.script(wait(gate := Gate()), say("never"))
    with editor(model.config("embedded")) as client:
        session = client.new()
        running, withdrawn, kept = (client.begin(session, word) for word in ("A", "B", "C"))
        gate.wait_reached()
        for each in (withdrawn, running):
            client.notify("$/cancel_request", requestId=each.id)
            assert refusal(each.result).code == -32800
        assert kept.result() == {"stopReason": "end_turn"}
    assert [request.prompt for request in model.requests] == ["A", "C"]


def test_another_process_watches_and_stops_an_editors_turn(model):
    model.script(wait(gate := Gate()), say("never"))

    async def stop(host):
        (entry,) = await host.session(session).transcript()
        turn = await host.turn(entry.turn_id)
        state = await turn.state()
        await turn.interrupt()
        return state, [event.type async for _, event in turn.events()]

    with editor(model.config("embedded")) as client:
        running = client.begin(session := client.new(), "Wait")
        gate.wait_reached()
        assert on_host(stop) == ("running", ["turn_started", "turn_ended"])
        assert running.result() == CANCELLED


def test_the_editor_is_told_of_a_turn_that_another_process_runs(model, workspace):
    async def meanwhile(host):
        turn = await host.session("s").start("First", workspace=workspace, approve=lambda _: DEFER)
        async for _, event in turn.events():
            if event.type == "approval_requested":
                break
        await run_in_thread(load_and_prompt)
        assert await turn.state() == "waiting"

    def load_and_prompt():
        client.reopen("s")
        waiting = client.begin("s", "Second")
        client.until(lambda: "this prompt waits" in client.said())
        client.send(cancel("s"))
        assert waiting.result() == CANCELLED

    model.script(shell("true"))
    with editor(model.config("embedded")) as client:
        on_host(meanwhile)
        assert client.updates("tool_call")[-1]["status"] == "pending"
        assert "this turn has not ended" in client.said()
        client.reopen("s")
        assert client.updates("tool_call")[-1]["status"] == "failed"
        assert client.prompt("s", "Third") == "end_turn"
    assert client.said().count("this prompt waits") == 1


def test_a_failed_turn_is_an_error_with_our_kind_and_the_session_goes_on(model):
    model.script(fail(401), fail(402, "insufficient_quota"))
    with editor(model.config("embedded")) as client:
        session = client.new()
        errors = [refusal(client.prompt, session, "Hello") for _ in range(2)]
        assert [(e.code, e.kind) for e in errors] == [(-32000, "auth"), (-32603, "usage_limit")]
        assert errors[0].message in client.said()  # Zed drops the message of this code.
        assert client.prompt(session, "Hello") == "end_turn"
        model.script(default=empty())
        assert client.prompt(session, "Hello") == "end_turn"
    assert "without an answer" in client.said()


def test_each_budget_has_its_stop_reason(model):
    look = call("read", path=".")
    flags = ("--max-tokens", "1000", "--max-tool-calls", "1")
    with editor(model.config("embedded"), *flags) as client:
        model.script(look, look)
        assert client.prompt(client.new(), "Look twice") == "max_turn_requests"
        model.script(usage(5000, 10), comment("Looking."), look)
        assert client.prompt(client.new(), "Spend") == "max_tokens"
    assert "Looking.\n\n**Warning:** the turn used 5,010 tokens" in client.said()


def test_a_harness_that_names_no_budget_gives_an_error():
    with editor(asker_config()) as client:
        assert refusal(client.prompt, client.new(), "Stop").kind == "budget"


def test_the_slash_command_compacts(model):
    capabilities = {"session": {"compaction": {}}}
    with editor(model.config("embedded"), capabilities=capabilities) as client:
        session = client.new()
        assert "nothing to compact" in refusal(client.prompt, session, "/compact").message
        for prompt in ("One", "Two"):
            client.prompt(session, prompt)
        model.script(wait(gate := Gate()), say("never"), say("The gist."))
        stopped = client.begin(session, "/compact")
        gate.wait_reached()
        client.send(cancel(session))
        assert stopped.result() == CANCELLED
        assert client.prompt(session, "/compact") == "end_turn"
        client.prompt(session, "/compact is a word too")
    statuses = [update["status"] for update in client.updates("compaction_update")]
    assert statuses == ["in_progress", "cancelled", "in_progress", "completed"]
    assert model.requests[-1].prompt == "/compact is a word too"
    assert "The gist." in str(model.requests[-1].messages)
