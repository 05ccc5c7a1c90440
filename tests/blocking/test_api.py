"""The blocking host has the async one's methods, and they do the same from any thread."""

import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import harness_host
from blocking.support import Held, blocking_host, in_thread
from durable.support import refund_tool, refunding
from harness_host import DEFER, blocking, events
from harness_host.blocking._portal import Portal
from harness_host.errors import ConfigError, InputError, ModelError
from puppet import emitting

SPELLINGS = {
    "__aenter__": "__enter__",
    "__aexit__": "__exit__",
    "__aiter__": "__iter__",
    "__anext__": "__next__",
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_") or name in SPELLINGS}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["Host", "Session", "Turn"])
def test_every_async_method_has_a_blocking_one_with_the_same_parameters(name):
    original, mirror = getattr(harness_host, name), getattr(blocking, name)
    for member in public(original):
        ours = getattr(mirror, SPELLINGS.get(member, member))
        assert not inspect.iscoroutinefunction(ours), member
        if member not in SPELLINGS and callable(ours):
            assert parameters(ours) == parameters(getattr(original, member)), member
    assert parameters(blocking.Host) == parameters(harness_host.Host)


def test_the_attributes_are_the_same_too():
    with blocking_host() as host:
        for handle in (host, session := host.session("s"), session.start("hi")):
            assert public(handle._target()[1]) - set(SPELLINGS) <= public(handle)


def test_sessions_and_turns_work_with_no_await():
    with blocking_host() as host:
        assert host.select().runtime == "puppet"
        assert host.run("one").text == "re: one"
        session = host.session("s")
        with session.stream("two") as turn:
            seen = [event.type for event in turn]
        assert seen == ["turn_started", "text_delta", "message", "turn_ended"]
        assert turn.result.text == "re: two"
        again = host.turn(turn.id)
        assert [event.type for _, event in again.events()] == seen
        assert (again.state(), again.steer("late")) == ("ended", False)
        assert [entry.text for entry in session.transcript()] == ["two", "re: two"]
        assert [hit.session for hit in host.search("two", limit=1)] == ["s"]
        session.set_model("puppet/m2")
        assert session.status().model == "puppet/m2"
        assert [row.key for row in host.sessions(prefix="s")] == ["s"]
        assert host.prune(older_than=0, prefix="%") == 0
        assert host.prune(older_than=0) == 1


def test_a_fork_is_a_blocking_session_with_its_sources_options():
    ran, answers = [], [harness_host.ALWAYS, True]
    with blocking_host(refunding, tools=[refund_tool(ran)]) as host:
        session = host.session("s", approve=lambda request: answers.pop(0))
        first, second = session.start("7"), session.start("7")
        second.wait()
        fork = session.fork("f", at=first.id)
        assert isinstance(fork, blocking.Session)
        assert "is refunded" in fork.run("7").text
        assert (session.rewind(first.id), session.transcript()) == (2, [])
        assert (fork.status().turns, ran, answers) == (2, [7, 7, 7], [])


def test_a_submitted_turn_is_deferred_answered_and_finished():
    ran = []
    with blocking_host(refunding) as host:
        working = in_thread(host.work, tools=[refund_tool(ran)], approve=lambda request: DEFER)
        turn = host.session("s").submit("Refund 7", idempotency_key="k")
        with pytest.raises(RuntimeError, match=r"call turn\.wait"):
            _ = turn.result
        seq, asked = next(p for p in turn.events() if isinstance(p[1], events.ApprovalRequested))
        assert [request.id for request in host.requests()] == [asked.id]
        assert host.answer(asked.id, True)
        assert "order 7 is refunded" in turn.wait().text
        assert next(turn.events(after=seq))[1].type == "approval_decided"
    assert (ran, working.result()) == ([7], None)


def test_errors_are_the_async_hosts_own():
    with pytest.raises(ConfigError):
        blocking.Host("missing.json5")
    with pytest.raises(TypeError, match="modle"):
        blocking.Host(modle="x")
    with blocking_host(emitting(events.Message("m", "hm"), result=ModelError("down"))) as host:
        with pytest.raises(InputError, match="no turn"):
            host.turn("nope")
        with pytest.raises(InputError, match="drain"):
            host.close(drain=-1)
        with pytest.raises(ModelError) as caught:
            host.run("hi")
        assert caught.value.result.status == "failed"
        seen = []
        with pytest.raises(ModelError), host.stream("hi") as turn:
            seen.extend(event.type for event in turn)
        assert seen[-1] == "turn_ended"
    with pytest.raises(RuntimeError, match="closed"):
        host.run("hi")
    with pytest.raises(RuntimeError, match="only once"), host:
        pass
    host.aclose()


def test_many_threads_share_a_host_that_was_never_entered():
    def talk(n):
        return host.session(f"s{n % 4}").run(str(n)).text

    before, host = set(threading.enumerate()), blocking_host()
    assert set(threading.enumerate()) <= before
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(talk, range(16))) == [f"re: {n}" for n in range(16)]
    host.close()
    assert "harness-host" not in [thread.name for thread in set(threading.enumerate()) - before]


@pytest.mark.anyio
async def test_it_works_where_a_loop_is_already_running():
    with blocking_host() as host, host.session("s").stream("hi") as turn:
        assert list(turn)[-1].result.text == "re: hi"
    await anyio.lowlevel.checkpoint()


def test_leaving_a_stream_early_interrupts_the_turn():
    with blocking_host(held := Held()) as host:
        with host.stream("hold") as turn:
            held.reached.wait()
        assert turn.result.status == "interrupted"


def test_a_stream_is_read_to_its_end_after_another_thread_has_closed_the_host():
    with blocking_host(held := Held()) as host, host.session("s").stream("hold") as turn:
        held.reached.wait()
        in_thread(host.close).result()
        assert list(turn)[-1].result.status == turn.wait().status == "interrupted"


def test_a_drain_lets_a_running_turn_finish():
    host = blocking_host(held := Held())
    running = in_thread(host.run, "hold")
    held.reached.wait()
    closing = in_thread(host.close, drain=60)
    with pytest.raises(RuntimeError, match="closed"):  # noqa: PT012
        while True:
            host.run("Has the drain begun?")
    held.release.set()
    assert (running.result().status, closing.result()) == ("completed", None)


def test_calls_that_race_with_closing_all_end():
    def ask():
        while True:
            host.models()
            asked.release()

    for _ in range(5):
        host, asked = blocking_host(), threading.Semaphore(0)
        askers = [in_thread(ask) for _ in range(4)]
        asked.acquire()
        host.close()
        assert {str(asker.exception(30)) for asker in askers} == {"the Host is closed"}


def test_events_cross_the_portal_in_batches(monkeypatch):
    notices = [events.Notice(str(n)) for n in range(500)]
    crossings, call = [], Portal.call
    monkeypatch.setattr(Portal, "call", lambda *args: crossings.append(1) or call(*args))
    with blocking_host(emitting(*notices)) as host, host.session("s").stream("hi") as turn:
        assert [event for event in turn if event.type == "notice"] == notices
        assert [event for _, event in turn.events() if event.type == "notice"] == notices
    assert len(crossings) < 20


def test_async_code_on_the_hosts_own_loop_is_refused_and_does_not_hang():
    async def play(attempt, link):
        with pytest.raises(RuntimeError, match="cannot call the blocking Host"):
            host.sessions()
        link.emit(events.Message("m", "refused"))

    with blocking_host(play) as host:
        assert host.run("hi").text == "refused"


TYPED = """
from typing import assert_type
from harness_host import SessionInfo, TurnResult, blocking, events

with blocking.Host(approve=lambda request: request.tool == "refund") as host:
    assert_type(host.run("hi", timeout=1), TurnResult)
    assert_type(host.sessions(limit=1), list[SessionInfo])
    assert_type(turn := host.session("s").submit("hi", idempotency_key="k"), blocking.Turn)
    assert_type(next(turn.events()), tuple[int, events.AnyEvent])
    with host.stream("hi") as turn:
        assert_type(next(turn), events.AnyEvent)
    host.run("hi", modle="x")  # type: ignore[call-arg]
    host.session("s").start("hi", access="all")  # type: ignore[arg-type]
    turn.steer(1)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_a_type_checker_knows_the_arguments_and_results(home):
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "-c", TYPED]
    checked = subprocess.run(command, cwd=home, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
