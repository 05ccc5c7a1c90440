"""The edges of going on with a parked turn: no answer is wasted, and none is used twice."""

import anyio
import pytest
from msgspec.structs import replace

from durable.support import (
    PIN,
    PUSH,
    client,
    log_of,
    on_disk,
    parked,
    refund_tool,
    refunding,
    until,
    worker,
)
from each_store import ON_EACH_STORE
from harness_host import DEFER, errors, events, tool
from harness_protocol import ToolCall
from puppet import Puppet, of_type, plugin

pytestmark = ON_EACH_STORE


async def park(host, prompt="7", play=refunding, count=1, **options):
    """Submit a turn, and have a worker leave it with so many requests open."""
    turn = await host.session("s").submit(prompt)
    async with worker(play, **{"approve": DEFER, **options}):
        await until(turn, events.ApprovalRequested, count)
    return turn


async def approve_all(host):
    for request in await host.requests():
        assert await host.answer(request.id, True)


async def answer_each_after_parking(host, turn):
    async for _, event in turn.events():
        if isinstance(event, events.ApprovalRequested):
            await parked(host, turn)
            await host.answer(event.id, True)


class LoggedOut(Puppet):
    async def negotiate(self):
        raise errors.AuthError("not logged in")


@pytest.mark.parametrize(
    ("unfit", "why"),
    [
        (lambda: {"play": LoggedOut()}, "not logged in"),
        (lambda: {"play": Puppet(id="other")}, "puppet"),
        (lambda: {"config": {"tools": {"deny": ["refund"]}}}, "lacks the tool refund"),
    ],
    ids=["login", "runtime", "policy"],
)
async def test_a_worker_that_cannot_go_on_wastes_no_answer(unfit, why):
    tools = [refund_tool(ran := [])]
    async with client() as web:
        turn = await park(web, tools=tools)
        await approve_all(web)
        async with worker(tools=tools, **unfit()):
            await web._tracker.wait(turn.id, lambda stored: stored.reason)
            assert (why in (await turn.status()).waits_for, ran) == (True, [])
        async with worker(tools=tools):
            assert ((await turn.wait()).runtime, ran) == ("puppet", [7])


async def test_a_worker_that_closes_during_one_approved_call_leaves_the_other():
    @tool(needs_approval=True)
    async def refund(order: int) -> str:
        """Refund an order."""
        ran.append(order)
        if len(ran) == 1:
            started.set()
            await anyio.sleep_forever()
        return "refunded"

    ran, started = [], anyio.Event()
    async with client() as web:
        turn = await park(web, "7 8", count=2, tools=[refund])
        await approve_all(web)
        async with worker(tools=[refund]):
            await started.wait()
        async with worker(puppet := Puppet(refunding), tools=[refund]):
            log = await log_of(turn)
    told = [entry.status for entry in puppet.attempts[0].continuation.results]
    assert (sorted(ran), sorted(told)) == ([7, 8], ["completed", "unknown"])
    assert [end.status for end in of_type(log, events.ToolFinished)] == ["unknown", "completed"]
    assert len(of_type(log, events.ApprovalDecided)) == 2


async def test_a_request_that_opens_as_the_turn_is_parked_is_served_too():
    async def slow_hook(event):
        if event.call.arguments["order"] == 8:
            with anyio.CancelScope(shield=True):  # As a call in a thread would be.
                await stopped.wait()

    async def play(attempt, host):
        if attempt.continuation is None:
            async with anyio.create_task_group() as group:
                group.start_soon(refunding, attempt, host)
                try:
                    await anyio.sleep_forever()
                finally:
                    stopped.set()

    ran, stopped = [], anyio.Event()
    plugins = [plugin(lambda api: api.register_hook("before_tool_call", slow_hook))]
    async with worker(
        play, park=0, tools=[refund_tool(ran)], approve=DEFER, plugins=plugins
    ) as host:
        await parked(host, turn := await host.session("s").submit("7 8"))
        await approve_all(host)
        await turn.wait()
    assert sorted(ran) == [7, 8]


async def test_a_grant_for_one_key_does_not_cover_another():
    @tool(needs_approval=True)
    async def send(text: str) -> str:
        """Send."""
        sent.append(text)
        return "sent"

    async def play(attempt, host):
        for text in ["sk-live-key", "[redacted]", "sk-test-key"][
            0 if attempt.continuation else 2 :
        ]:
            await host.call_tool(ToolCall(text, "send", {"text": text}))
            await anyio.lowlevel.checkpoint()

    providers = {"puppet": {"apiKey": "sk-test-key"}, "openai": {"apiKey": "sk-live-key"}}
    sent, options = [], {"config": {"models": {"providers": providers}}, "tools": [send]}
    async with client() as web:
        turn = await park(web, "hi", play, **options)
        await approve_all(web)
        async with worker(play, **options):
            await turn.wait()
    assert sent == ["sk-test-key"]


async def test_a_native_call_that_has_run_in_part_keeps_its_record_and_needs_new_consent():
    async def play(attempt, host):
        host.emit(events.ToolStarted(attempt.id, "exec", PUSH.arguments))
        if await host.approve(replace(PUSH, item_id=attempt.id)):
            host.emit(events.ToolOutput(attempt.id, "pushed"))
            await host.approve(replace(PUSH, tool="network", item_id=attempt.id))
        await anyio.lowlevel.checkpoint()

    async with client() as web:
        turn = await park(web, "hi", play, 2, approve=lambda asked: asked.tool == "exec" or DEFER)
        await approve_all(web)
        async with worker(puppet := Puppet(play)):
            await turn.wait()
        calls = [entry for entry in await web.session("s").transcript() if entry.call]
    assert [entry.status for entry in calls] == ["unknown", "denied"]
    assert "may have run in part" in puppet.attempts[0].prompt


async def test_a_turn_that_holds_a_secret_goes_on_from_the_masked_transcript(home):
    @tool(needs_approval=True)
    async def pay(pin: str) -> str:
        """Pay."""
        return "paid"

    async def play(attempt, host):
        if attempt.continuation is None:
            (pin,) = (await host.ask([PIN]))["pin"]
            await host.call_tool(ToolCall("c", "pay", {"pin": pin}))
            await anyio.lowlevel.checkpoint()

    async with client() as web:
        turn = await park(web, "hi", play, tools=[pay], ask=lambda _: "zebra-4711")
        await approve_all(web)
        async with worker(puppet := Puppet(play), tools=[pay]):
            assert (await turn.wait()).thread == "rebuilt"
        assert b"zebra" not in on_disk(home)
    assert puppet.attempts[0].missed[-1].call.arguments == {"pin": "[redacted]"}


async def test_calls_behind_a_search_keep_ids_of_their_own():
    async def play(attempt, host):
        if len(ran) < 2:
            arguments = {"id": "refund", "args": {"order": len(ran)}}
            await host.call_tool(ToolCall("c", "tool_call", arguments))
            await anyio.lowlevel.checkpoint()

    options = {"tools": [refund_tool(ran := [])], "config": {"tools": {"toolSearch": True}}}
    async with worker(play, park=0, approve=DEFER, **options) as host:
        await answer_each_after_parking(host, turn := await host.session("s").submit("hi"))
        ends = of_type(await log_of(turn), events.ToolFinished)
    assert (ran, len({end.item_id for end in ends})) == ([0, 1], 2)


@pytest.mark.slow
async def test_the_model_hears_of_every_call_of_a_script_that_was_parked():
    @tool
    async def charge() -> str:
        """Charge."""
        return "charged"

    async def play(attempt, host):
        if attempt.continuation is None:
            await host.call_tool(ToolCall("c", "run_code", {"code": "charge()\nrefund(order=7)"}))
            await anyio.lowlevel.checkpoint()

    options = {"tools": [refund_tool([]), charge], "config": {"tools": {"codeMode": True}}}
    async with worker(puppet := Puppet(play), park=0, approve=DEFER, **options) as host:
        await answer_each_after_parking(host, await host.session("s").submit("hi"))
    told = [entry.text for entry in puppet.attempts[-1].continuation.results]
    assert told == ["charged", "order 7 is refunded"]


async def test_a_native_call_that_asks_a_question_does_not_keep_the_turn_from_parking():
    async def play(attempt, host):
        host.emit(events.ToolStarted("q", "ask_user"))
        await host.check_tool(ToolCall("q", "ask_user"))
        await host.ask([PIN])

    async with worker(play, park=0, ask=DEFER) as host:
        await parked(host, turn := await host.session("s").submit("hi"))
        assert await turn.state() == "waiting"


async def test_a_steer_is_taken_while_the_next_workers_handler_decides():
    async def hang(request):
        reached.release()
        await anyio.sleep_forever()

    reached, tools = anyio.Semaphore(0), [refund_tool([])]
    async with client() as web:
        turn = await web.session("s").submit("7")
        async with worker(tools=tools, approve=hang):
            await reached.acquire()
        async with worker(puppet := Puppet(refunding), tools=tools, approve=hang):
            await reached.acquire()
            assert await turn.steer("and hurry")
            await approve_all(web)
            await turn.wait()
    assert puppet.attempts[0].missed[-1].text == "and hurry"


async def test_a_steer_that_was_kept_for_a_turn_is_in_the_transcript_however_that_ends():
    async with client() as web:
        turn, session = await park(web, tools=[refund_tool([])]), web.session("s")
        assert (await session.submit("my new address", if_busy="steer")).result.steered
        await turn.interrupt()
        assert (await session.transcript())[-1].text == "my new address"
