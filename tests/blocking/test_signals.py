"""Ctrl-C does to a blocking call what cancelling does to an async one."""

import _thread
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from blocking.support import Held, blocking_host, in_thread
from harness_host.blocking._call import Call


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def when_blocked(held, act):
    """Act once the turn is held, and the main thread waits for the host."""

    def is_blocked():
        caller = sys._current_frames()[threading.main_thread().ident].f_back
        return caller.f_code is Call.result.__code__

    def wait_and_act():
        held.reached.wait()
        while not is_blocked():
            time.sleep(0.001)
        act()

    in_thread(wait_and_act)


@contextmanager
def interrupted(held, press=press_ctrl_c):
    when_blocked(held, press)
    with pytest.raises(KeyboardInterrupt):
        yield


@pytest.fixture
def held():
    return Held()


@pytest.fixture
def host(held):
    with blocking_host(held) as host:
        yield host


@pytest.mark.parametrize("press", [press_ctrl_c, _thread.interrupt_main])
def test_in_run_it_interrupts_the_turn_before_it_is_raised(host, held, press):
    session = host.session("s")
    with interrupted(held, press):
        session.run("hold")
    assert not session.status().busy
    assert session.transcript()[0].turn_status == "interrupted"
    assert session.run("next").text == "re: next"


def test_in_a_stream_it_interrupts_the_turn(host, held):
    with pytest.raises(KeyboardInterrupt), host.stream("hold") as turn:  # noqa: PT012
        when_blocked(held, press_ctrl_c)
        list(turn)
    assert turn.result.status == "interrupted"


def test_in_wait_and_events_it_leaves_the_turn_and_the_readers_place_alone(host, held):
    turn = host.session("s").start("hold")
    log = turn.events()
    assert next(log)[1].type == "turn_started"
    with interrupted(held):
        turn.wait()
    with interrupted(held):
        next(log)
    assert turn.state() == "running"
    held.release.set()
    assert [event.type for _, event in log] == ["text_delta", "message", "turn_ended"]
    assert turn.wait().text == "re: hold"


def test_in_work_it_takes_no_more_turns_and_lets_the_running_one_go_on(host, held):
    running, queued = (host.session("s").submit(prompt) for prompt in ("hold", "next"))
    with interrupted(held):
        host.work()
    held.release.set()
    assert running.wait().status == "completed"
    assert "none is running" in queued.status().waits_for


def test_in_close_it_cuts_the_drain_short(host, held):
    turn = host.session("s").start("hold")
    with interrupted(held):
        host.close(drain=600)
    host.close()
    assert turn.result.status == "interrupted"


def test_a_signal_handler_can_drain_the_host_that_its_thread_is_working_for(host, held):
    def drain(*_):
        held.release.set()
        host.close(drain=60)

    turn = host.session("s").submit("hold")
    before = signal.signal(signal.SIGTERM, drain)
    try:
        when_blocked(held, lambda: os.kill(os.getpid(), signal.SIGTERM))
        host.work()
    finally:
        signal.signal(signal.SIGTERM, before)
    with blocking_host() as other:
        assert other.turn(turn.id).result.status == "completed"
