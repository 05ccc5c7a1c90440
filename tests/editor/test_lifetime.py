"""However the process ends, nothing of it is left, and a slow editor holds up no turn."""

import signal

import anyio
import psutil
import pytest

import programs
from editor.support import editor, on_host
from harness_host.testing import Gate, say, shell, wait
from processes import descendants, is_running, wait_until

pytestmark = pytest.mark.natives

LONG = "0123456789" * 40_000


def sleepers():
    return descendants(lambda argv: argv == ["sleep", "654"])


@pytest.mark.parametrize(
    ("closes", "sent", "statuses"),
    [
        (True, None, {0}),
        (True, signal.SIGTERM, {0, 143, -15}),
        (False, signal.SIGTERM, {143}),
        (False, signal.SIGKILL, {-9}),
    ],
    ids=["end of input", "as acpx does", "SIGTERM", "SIGKILL"],
)
def test_a_stop_in_mid_turn_leaves_no_process_and_a_usable_conversation(
    model, closes, sent, statuses
):
    config = model.config("codex", programs.codex())
    model.script(say("Noted."), shell("sleep 654"))
    with editor(config, "--access", "full") as client:
        client.prompt(session := client.new(), "Remember the zebra")
        call = client.begin(session, "Sleep")
        anyio.run(wait_until, sleepers)
        family = psutil.Process(client.process.pid).children(recursive=True)
        if closes:
            client.process.stdin.close()
        if sent:
            client.process.send_signal(sent)
        assert client.process.wait(60) in statuses
        if sent != signal.SIGKILL:
            assert call.result() == {"stopReason": "cancelled"}
        anyio.run(wait_until, lambda: not any(map(is_running, family)))
    with editor(config) as client:
        client.reopen(session)
        assert "has not ended" not in client.said()
        assert {call["status"] for call in client.updates("tool_call")} <= {"failed"}
        assert client.prompt(session, "Which animal?") == "end_turn"
    assert "Remember the zebra" in "".join(model.requests[-1].texts)


def finish_unread(client, model, sessions):
    """Run a turn in each session, with more text than a pipe holds, while nothing is read."""

    async def wait_for_all(host):
        for session in sessions:
            first, *_ = await host.session(session).transcript()
            assert (await (await host.turn(first.turn_id)).wait()).text == LONG

    model.script(default=[wait(gate := Gate()), say(LONG, deltas=200)])
    calls = [client.begin(session, "Talk") for session in sessions]
    gate.wait_reached(len(sessions))
    client.reads.clear()
    gate.open()
    on_host(wait_for_all)
    assert not any(call.done() for call in calls)
    return calls


def test_turns_end_while_the_editor_reads_nothing_and_it_then_gets_all(model):
    with editor(model.config("embedded")) as client:
        sessions = [client.new(), client.new()]
        calls = finish_unread(client, model, sessions)
        client.reads.set()
        assert [call.result() for call in calls] == [{"stopReason": "end_turn"}] * 2
    assert [client.said(session) == LONG for session in sessions] == [True, True]


def test_an_editor_that_never_reads_cannot_keep_the_process_from_ending(model):
    with editor(model.config("embedded")) as client:
        finish_unread(client, model, [client.new()])
        client.process.stdin.close()
        assert client.process.wait(60) == 0
