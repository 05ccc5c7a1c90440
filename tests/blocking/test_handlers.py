"""Handlers that are not async run off the loop, and hold up nothing while they block."""

import asyncio
import threading

import pytest

from blocking.support import blocking_host, in_thread
from durable.support import PIN, PUSH
from harness_host import DEFER, events, tool
from harness_protocol import ToolCall
from puppet import echo


async def asking(attempt, link):
    match attempt.prompt:
        case "approve":
            link.emit(events.Message("m", str(await link.approve(PUSH))))
        case "ask":
            link.emit(events.Message("m", str(await link.ask([PIN]) == {"pin": ["12345678"]})))
        case "call":
            link.emit(events.Message("m", (await link.call_tool(ToolCall("c", "use", {}))).text))
        case _:
            await echo(attempt, link)


@pytest.fixture
def stuck():
    """A handler that blocks until the test is over. `entered` counts its calls."""

    def handler(_):
        handler.entered.release()
        over.wait()
        return True

    handler.entered, over = threading.Semaphore(0), threading.Event()
    yield handler
    over.set()


def test_the_handlers_of_a_host_a_session_and_a_turn_run_where_no_loop_does():
    def replying(reply):
        def handler(_):
            with pytest.raises(RuntimeError):
                asyncio.get_running_loop()
            called.append(reply)
            return reply

        return handler

    called = []
    with blocking_host(asking, approve=replying(True)) as host:
        assert host.run("approve").text == "True"
        session = host.session("s", ask=replying("12345678"))
        assert session.run("ask").text == "True"
        with session.stream("approve", approve=replying(False)) as turn:
            assert turn.wait().text == "False"
        assert session.start("approve", approve=replying(False)).wait().text == "False"
        assert session.compact(on_event=replying("event")).status == "completed"
    assert called[:5] == [True, "12345678", False, False, "event"]


def test_an_async_handler_works_too_and_one_that_fails_denies():
    async def agree(request):
        return True

    with blocking_host(asking) as host:
        assert host.run("approve", approve=agree).text == "True"
        assert host.run("approve", approve=lambda request: agree(request)).text == "True"
        assert host.run("approve", approve=lambda request: 1 / 0).text == "False"


def test_a_handler_and_a_tool_can_call_the_host():
    def approve(request):
        assert [each.id for each in host.requests()] == [request.id]
        host.answer(request.id, True)
        return DEFER

    @tool
    def use() -> str:
        """Ask another session."""
        return host.session("inner").run("hi").text

    with blocking_host(asking, approve=approve, tools=[use]) as host:
        assert host.session("s").run("approve").text == "True"
        assert host.session("s").run("call").text == "re: hi"


def test_a_handler_can_begin_a_drain_that_waits_for_its_own_turn():
    def approve(request):
        host.close(drain=60)
        return True

    with blocking_host(asking, approve=approve) as host:
        assert host.run("approve").text == "True"
        with pytest.raises(RuntimeError, match="closed"):
            host.run("hi")


def test_more_blocked_handlers_than_anyio_has_threads_hold_up_nothing(stuck):
    with blocking_host(asking, approve=stuck) as host:
        turns = [in_thread(host.run, "approve") for _ in range(45)]
        stored = host.session("stuck").start("approve")
        assert all(stuck.entered.acquire(timeout=30) for _ in range(46))
        assert host.session("free").run("approve", approve=lambda request: True).text == "True"
        stored.interrupt()
        assert stored.result.status == "interrupted"
    assert {turn.result().status for turn in turns} == {"interrupted"}


@pytest.mark.slow
def test_a_blocked_on_event_does_not_keep_the_host_from_closing(stuck):
    with blocking_host() as host:
        host.session("s").run("hi")
        compacting = in_thread(host.session("s").compact, stuck)
        stuck.entered.acquire()
        assert host.session("s").run("again").text == "re: again"
    with pytest.raises(RuntimeError, match="closed"):
        compacting.result()
