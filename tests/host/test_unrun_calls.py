"""A call that never ran is recorded as denied, and one that may have run never is."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from each_store import ON_EACH_STORE, expire_children
from harness_host import errors, events, tool
from harness_protocol import Approval, ToolCall
from puppet import Puppet, host_of, of_type, plugin

pytestmark = ON_EACH_STORE


class Waiter:
    """A hook or a handler that never answers."""

    def __init__(self):
        self.reached = anyio.Event()

    async def __call__(self, _):
        self.reached.set()
        await anyio.sleep_forever()


def refund_tool(ran):
    @tool(needs_approval=True)
    async def refund() -> str:
        """Refund an order."""
        ran.append(True)
        return "refunded"

    return refund


def calling(name, **arguments):
    async def play(attempt, host):
        await host.call_tool(ToolCall("c", name, arguments))

    return play


async def checking(attempt, host):
    host.emit(events.ToolStarted("c", "exec"))
    await host.check_tool(ToolCall("c", "exec"))


def approving(item_id):
    async def play(attempt, host):
        host.emit(events.ToolStarted("c", "exec"))
        await host.approve(Approval(tool="exec", item_id=item_id))

    return play


async def interrupted(host, reached):
    """The one tool entry of a turn that is interrupted at `reached`, checked against its event."""
    session = host.session("s")
    async with session.stream("hi") as turn:
        await reached.wait()
        await turn.interrupt()
        (end,) = of_type([event async for event in turn], events.ToolFinished)
    (entry,) = [entry for entry in await session.transcript() if entry.call]
    assert (end.status, end.output) == (entry.status, entry.text)
    return entry


@pytest.mark.parametrize("waits_for", ["hook", "person"])
@pytest.mark.parametrize(
    ("play", "tools"),
    [
        (calling("refund"), {}),
        (calling("tool_call", id="refund"), {"toolSearch": True}),
        pytest.param(
            calling("run_code", code="refund()"), {"codeMode": True}, marks=pytest.mark.slow
        ),
    ],
)
async def test_a_host_call_stopped_while_it_waits_is_denied(play, tools, waits_for):
    waiter, ran = Waiter(), []
    hooks = (
        [plugin(lambda api: api.register_hook("before_tool_call", waiter))]
        if waits_for == "hook"
        else []
    )
    options = {"tools": [refund_tool(ran)], "approve": waiter, "config": {"tools": tools}}
    async with host_of(Puppet(play), plugins=hooks, **options) as host:
        entry = await interrupted(host, waiter.reached)
    assert (entry.call.name, entry.status, ran) == ("refund", "denied", [])
    assert entry.text.startswith("Not run")


@pytest.mark.parametrize(
    ("play", "status"),
    [(checking, "denied"), (approving("c"), "denied"), (approving(None), "unknown")],
)
async def test_a_native_call_is_denied_if_the_host_knows_that_it_waited(play, status):
    waiter = Waiter()
    hooks = [plugin(lambda api: api.register_hook("before_tool_call", waiter))]
    async with host_of(Puppet(play), plugins=hooks, approve=waiter) as host:
        assert (await interrupted(host, waiter.reached)).status == status


async def test_a_native_call_that_was_allowed_stays_unknown():
    async def play(attempt, host):
        await checking(attempt, host)
        raise errors.CrashedError("gone")

    async with host_of(Puppet(play)) as host:
        with pytest.raises(errors.CrashedError):
            await host.session("s").run("hi")
        assert (await host.session("s").transcript())[1].status == "unknown"


async def test_a_yes_that_comes_after_the_interrupt_runs_nothing():
    waiter, ran = Waiter(), []

    async def approve(request):
        with suppress(anyio.get_cancelled_exc_class()):
            await waiter(request)
        return True

    async with host_of(
        Puppet(calling("refund")), tools=[refund_tool(ran)], approve=approve
    ) as host:
        assert ((await interrupted(host, waiter.reached)).status, ran) == ("denied", [])


async def test_a_call_stopped_in_a_hook_after_it_ran_keeps_its_result():
    async def approve(request):
        return True

    waiter = Waiter()
    hooks = [plugin(lambda api: api.register_hook("after_tool_call", waiter))]
    options = {"tools": [refund_tool([])], "approve": approve, "plugins": hooks}
    async with host_of(Puppet(calling("refund")), **options) as host:
        entry = await interrupted(host, waiter.reached)
    assert (entry.status, entry.text) == ("completed", "refunded")


async def test_a_call_that_was_approved_once_may_have_run_whatever_it_asks_next():
    async def play(attempt, link):
        link.emit(events.ToolStarted("c", "exec"))
        for command in ("build", "deploy"):
            await link.approve(Approval(tool="exec", command=command, item_id="c"))

    async def approve(request):
        return request.command == "build" or await waiter(request)

    waiter = Waiter()
    async with host_of(Puppet(play), approve=approve) as host:
        assert (await interrupted(host, waiter.reached)).status == "unknown"


KILLED = """
import os, sys, anyio
from harness_host import tool
from harness_protocol import ToolCall
from harness_host.turns import _writer
from puppet import Puppet, host_of

_writer._COMMIT_GAP_SECONDS = 0.3  # So that both calls come in one burst.

async def main():
    @tool
    async def look() -> str:
        "Look an order up."

    @tool(needs_approval=True)
    async def refund() -> str:
        "Refund an order."
        os.kill(os.getpid(), 9)

    async def approve(request):
        while len(await host.session("s").transcript()) < 3:
            pass
        return sys.argv[1] == "running" or os.kill(os.getpid(), 9)

    async def play(attempt, link):
        await link.call_tool(ToolCall("b", "look"))
        await link.call_tool(ToolCall("c", "refund"))

    async with host_of(Puppet(play), tools=[look, refund], approve=approve) as host:
        await host.session("s").run("hi")

anyio.run(main)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "status"), [("waiting", "denied"), ("running", "unknown")])
async def test_the_record_is_true_after_the_host_is_killed(moment, status):
    killed = subprocess.run([sys.executable, "-c", KILLED, moment], cwd=Path(__file__).parents[1])
    assert killed.returncode == -signal.SIGKILL
    expire_children()
    async with host_of(Puppet()) as host:
        assert (await host.session("s").transcript())[2].status == status


async def test_a_burst_of_calls_never_runs_far_ahead_of_its_record(monkeypatch):
    # The burst then never ends, and nothing is written behind it.
    monkeypatch.setattr("harness_host.turns._writer._COMMIT_GAP_SECONDS", 600)
    unrecorded = []

    @tool
    async def send(number: int) -> str:
        """Send a message."""
        if number % 50 == 0:
            stored = [entry for entry in await host.session("s").transcript() if entry.call]
            unrecorded.append(number - len(stored))
        return "sent"

    async def play(attempt, link):
        for number in range(1, 451):
            await link.call_tool(ToolCall(str(number), "send", {"number": number}))

    async with host_of(Puppet(play), tools=[send]) as host:
        await host.session("s").run("hi")
    assert len(unrecorded) == 9
    assert max(unrecorded) <= 200


async def test_a_harness_hears_of_the_stop_before_its_open_calls_are_refused():
    """A refusal that reached a program before the interrupt would let its model go on."""

    async def serve(host):
        await host.approve(Approval(tool="exec"))
        order.append("refused")

    async def play(attempt, host):
        connection.start_soon(serve, host)
        try:
            await anyio.sleep_forever()
        finally:
            order.append("stopped")

    order, rounds = [], 20  # Trio picks the order of its tasks at random.
    async with anyio.create_task_group() as connection, host_of(Puppet(play)) as host:
        for _ in range(rounds):
            async with host.session("s").stream("hi", approve=(waiter := Waiter())) as turn:
                await waiter.reached.wait()
                await turn.interrupt()
    assert order == ["stopped", "refused"] * rounds
