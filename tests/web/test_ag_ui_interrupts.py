"""Approvals and questions as AG-UI's interrupts."""

from contextlib import asynccontextmanager

import anyio
import pytest

from durable.support import PUSH, parked, refund_tool, refunding
from durable.support import client as idle_host
from harness_host import DEFER, events
from harness_protocol import Approval, Option, Question
from harness_protocol.errors import AuthError
from puppet import echo
from web.ag_ui import PATH, FrontEnd, cancelled, notices, outcome, resolved, streamed, turn_id, user
from web.support import ON_ASYNCIO, bearer, error_of, serving, web

pytestmark = ON_ASYNCIO
SIZE = Question(id="size", question="Which size?", options=(Option("S"), Option("L")))


@asynccontextmanager
async def shop(play=refunding, **options):
    """A front end, and the orders that have been refunded."""
    ran = []
    options = {"tools": [refund_tool(ran)], "approve": DEFER, "ask": DEFER, **options}
    async with web(play, host=options) as client:
        yield FrontEnd(client), ran


def approving(front):
    return [resolved(interrupt, approved=True) for interrupt in front.pending]


@pytest.mark.parametrize("park", [60, 0], ids=["running", "parked"])
@pytest.mark.usefixtures("store_url")
async def test_an_approval_is_resumed_on_another_host(park):
    async with shop(park=park) as (front, ran), idle_host() as other, serving(other) as elsewhere:
        first = await front.say("refund 7")
        (interrupt,) = front.pending
        assert (outcome(first), interrupt["reason"], ran) == ("interrupt", "tool_call", [])
        assert interrupt["toolCallId"] == front.messages[-1]["toolCalls"][0]["id"]
        assert interrupt["metadata"]["arguments"] == {"order": 7}
        if not park:
            await parked(other, await other.turn(turn_id(first)))
        front.client = elsewhere
        second = await front.run(resume=approving(front))
    assert (outcome(second), turn_id(second), ran) == ("success", turn_id(first), [7])
    assert front.chat()[1:3] == [("assistant", "refund"), ("tool", "order 7 is refunded")]
    assert len(front.messages) == 4
    assert "TOOL_CALL_START" not in [event["type"] for event in second]


async def test_requests_that_are_open_together_are_one_interrupt_each():
    async with shop() as (front, ran):
        first = await front.say("refund 1 2 3", until="RUN_STARTED")
        turn = await front.client.host.turn(turn_id(first))
        await front.client.host._tracker.wait(turn.id, lambda stored: stored.open_requests == 3)
        await front.run()
        by_order = {each["metadata"]["arguments"]["order"]: each for each in front.pending}
        await front.run(resume=[resolved(by_order[2], approved=True)])
        assert front.pending == [by_order[1], by_order[3]]
        resume = [resolved(by_order[1], approved=False), cancelled(by_order[3])]
        assert outcome(await front.run(resume=resume)) == "success"
    assert ran == [2]
    assert len(front.chat("tool")) == len(front.chat("assistant")) - 1 == 3


async def test_the_result_replaces_the_tool_message_that_copilotkit_makes_of_an_answer():
    async with shop() as (front, _):
        await front.say("refund 7")
        answer = {"role": "tool", "toolCallId": front.pending[0]["toolCallId"]}
        front.messages.append({**user('{"approved":true}'), **answer})
        run = await front.run(
            resume=approving(front), forwardedProps={"__copilotkitRequestId": "1"}
        )
    assert (front.chat("tool"), notices(run)) == ([("tool", "order 7 is refunded")], "")


async def test_a_message_that_an_interrupt_cuts_in_two_is_sent_once():
    async def play(attempt, host):
        host.emit(events.TextDelta("m", "Pushing, "))
        await host.approve(PUSH)
        host.emit(events.Message("m", "Pushing, and done."))

    async with shop(play) as (front, _):
        assert streamed(await front.say("push")) == "Pushing, "
        assert front.pending[0]["reason"] == "confirmation"
        assert front.pending[0]["message"] == "Allow exec?\ngit push"
        assert streamed(await front.run(resume=approving(front))) == "and done."


async def test_a_request_that_is_too_big_for_a_client_is_shortened():
    async def play(attempt, host):
        await host.approve(Approval(tool="apply_patch", diff="+" * (10 << 20)))

    async with shop(play) as (front, _):
        assert len(str((await front.say("write"))[-1])) < 1000
        assert "/v1/requests" in front.pending[0]["message"]


async def test_an_answer_from_elsewhere_wins_and_the_run_shows_what_followed():
    async with shop() as (front, ran):
        await front.say("refund 7")
        await front.client.post(f"/v1/requests/{front.pending[0]['id']}", json={"approved": False})
        run = await front.run(resume=approving(front))
    assert (outcome(run), ran, len(front.chat("tool"))) == ("success", [], 1)
    assert "this answer is not used" in notices(run)


async def test_a_retried_resume_runs_the_tool_once_and_repeats_nothing():
    async with shop() as (front, ran):
        await front.say("refund 7")
        await front.run(resume=(resume := approving(front)), until="TOOL_CALL_RESULT")
        assert outcome(await front.run(resume=resume)) == "success"
    assert (ran, [role for role, _ in front.chat()]) == (
        [7],
        ["user", "assistant", "tool", "assistant"],
    )


@pytest.mark.parametrize("cancels", [True, False])
@pytest.mark.usefixtures("store_url")
async def test_a_new_message_stops_the_turn_that_waits(cancels):
    async with shop() as (front, ran):
        first = await front.say("refund 7")
        run = await front.say("never mind", resume=[cancelled(front.pending[0])] * cancels)
        stopped = await front.client.host.turn(turn_id(first))
    assert (outcome(run), streamed(run), ran) == ("success", "never mind", [])
    assert (stopped.result.status, len(front.chat("tool"))) == ("interrupted", int(cancels))
    assert "stopped it" in notices(run)


async def test_another_tab_is_shown_the_interrupt_and_does_not_stop_its_turn():
    async with shop() as (front, ran):
        await front.say("refund 7")
        reloaded, other = FrontEnd(front.client), FrontEnd(front.client)
        assert outcome(await reloaded.run()) == outcome(await other.say("hi")) == "interrupt"
        assert reloaded.pending == other.pending == front.pending
        assert outcome(await other.run(resume=approving(other))) == "success"
    assert (ran, other.chat()[-1]) == ([7], ("assistant", "hi"))


async def test_a_new_message_with_an_answer_waits_for_the_turn_and_its_next_interrupt():
    async def play(attempt, host):
        for _ in range(2 if attempt.prompt == "push" else 0):
            assert await host.approve(PUSH)
        await echo(attempt, host)

    async with shop(play) as (front, _):
        await front.say("push")
        assert outcome(await front.say("thanks", resume=approving(front))) == "interrupt"
        assert outcome(await front.run(resume=approving(front))) == "success"
        assert streamed(await front.say("bye")) == "re: bye"
    assert [text for _, text in front.chat("assistant")] == ["re: push", "re: thanks", "re: bye"]


async def test_a_thread_goes_on_after_its_resumed_turn_failed_or_its_session_went():
    async def play(attempt, host):
        if attempt.prompt == "push" and await host.approve(PUSH):
            raise AuthError("no key")
        await echo(attempt, host)

    async with shop(play) as (front, _):
        await front.say("push")
        assert outcome(await front.run(resume=(resume := approving(front)))) == "auth"
        # The client still has the interrupt, and runs nothing without an entry for it.
        assert outcome(await front.say("hi", resume=resume)) == "success"
        await front.say("push")
        await front.client.host.session("acme:t").delete()
        assert outcome(await front.say("hi", resume=[cancelled(front.pending[0])])) == "success"


@pytest.mark.parametrize(
    ("payload", "heard"), [({"answers": {"size": "L"}}, ["L"]), ("1", ["S"]), (None, [])]
)
async def test_a_question_is_answered_or_cancelled(payload, heard):
    async def play(attempt, host):
        host.emit(events.Message("m", str((await host.ask([SIZE]))["size"])))

    async with shop(play) as (front, _):
        await front.say("order")
        (interrupt,) = front.pending
        wrong = await front.post(resume=[resolved(interrupt, answers={"size": "XL"})])
        assert "`resume[0]`: the answer to size must be one of S, L" in error_of(wrong, 400)
        entry = {**resolved(interrupt), "payload": payload} if payload else cancelled(interrupt)
        assert streamed(await front.run(resume=[entry])) == str(heard)
    size = interrupt["responseSchema"]["properties"]["answers"]["properties"]["size"]
    assert (interrupt["reason"], size["enum"]) == ("input_required", ["S", "L"])


async def test_nothing_but_a_clear_yes_approves():
    payloads = [None, {}, "yes", 1, {"approved": "yes"}, {"approved": True, "editedArgs": {}}]
    async with shop() as (front, ran):
        await front.say("refund 7")
        for payload in payloads:
            entry = {**resolved(front.pending[0]), "payload": payload}
            assert "resume[0]" in error_of(await front.post(resume=[entry]), 400)
        assert (len(await front.client.host.requests()), ran) == (1, [])


async def test_an_interrupt_of_another_tenant_or_thread_is_like_an_unknown_one():
    async def resume(token, thread, id):
        entry = resolved({"id": id}, approved=True)
        body = FrontEnd(thread=thread).body(messages=[user("hi")], resume=[entry])
        return error_of(await front.client.post(PATH, json=body, headers=bearer(token)), 404)

    async with shop() as (front, ran):
        await front.say("refund 7")
        id = front.pending[0]["id"]
        unknown = await resume("zeta", "t", "0123456789abcdef-1")
        assert await resume("zeta", "t", id) == await resume("zeta", "acme:t", id) == unknown
        assert await resume("acme", "other", id) == unknown
        assert (len(await front.client.host.requests()), ran) == (1, [])


@pytest.mark.parametrize("decision", [True, DEFER])
async def test_a_request_is_no_interrupt_while_the_workers_handler_decides(decision):
    async def approve(request):
        await looked.wait()
        return decision

    async with shop(approve=approve) as (front, ran):
        inbox, looked, looks = front.client.host._open_store().inbox, anyio.Event(), []
        requests = inbox.requests

        async def counting(*arguments, **options):
            looks.append(found := await requests(*arguments, **options))
            if sum(map(bool, looks)) > 1:
                looked.set()
            return found

        inbox.requests = counting
        run = await front.say("refund 7")
    assert (outcome(run), ran) == (("success", [7]) if decision is True else ("interrupt", []))


async def test_only_the_deferred_one_of_two_open_requests_is_an_interrupt():
    async def approve(request):
        if request.arguments["order"] == 1:
            deciding.set()
            await anyio.sleep_forever()
        await deciding.wait()
        return DEFER

    deciding = anyio.Event()
    async with shop(approve=approve) as (front, _):
        await front.say("refund 1 2")
    assert [each["metadata"]["arguments"] for each in front.pending] == [{"order": 2}]
