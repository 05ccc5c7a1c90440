"""Requests that are answered from elsewhere, and turns that are parked while they wait."""

import anyio
import pytest
from msgspec.structs import replace

from durable.support import (
    PIN,
    PUSH,
    client,
    connect,
    kinds,
    log_of,
    on_disk,
    parked,
    refund_tool,
    refunding,
    until,
    worker,
)
from each_store import ON_EACH_STORE, sqlite_only
from harness_host import DEFER, ApprovalRequest, errors, events, tool
from harness_host.hooks import ToolDecision
from harness_protocol import Option, Question, ToolCall
from puppet import Puppet, echo, host_of, of_type, plugin

pytestmark = ON_EACH_STORE

COLOUR = Question(id="colour", question="Which?", options=(Option("Red"), Option("Blue")))
WHOLE_STORY = [
    *("turn_started", "tool_started", "approval_requested", "approval_decided"),
    *("tool_finished", "message", "turn_ended"),
]


@pytest.fixture
def ran():
    return []


@pytest.fixture
def deferring(ran):
    return {"tools": [refund_tool(ran)], "approve": DEFER, "ask": DEFER}


def asking(*questions):
    async def play(attempt, host):
        text = attempt.prompt if attempt.continuation else str(await host.ask(questions))
        await anyio.lowlevel.checkpoint()
        host.emit(events.TextDelta("m", text))
        host.emit(events.Message("m", text))

    return play


async def test_another_host_answers_a_turn_that_runs_in_its_caller(ran, deferring):
    async with host_of(Puppet(refunding), **deferring) as host, client() as other:
        async with host.session("s").stream("refund 7") as turn:
            async for event in turn:
                if isinstance(event, events.ApprovalRequested):
                    (request,) = await other.requests()
                    assert await other.requests("elsewhere") == []
                    assert await turn.state() == await (await other.turn(turn.id)).state()
                    assert await turn.state() == "waiting"
                    answers = [await other.answer(event.id, value) for value in (True, False)]
        assert (await other.requests(), await other.answer(request.id, True)) == ([], False)
    assert (answers, ran) == ([True, False], [7])
    assert isinstance(request, ApprovalRequest)
    assert (request.session, request.turn_id, request.arguments) == ("s", turn.id, {"order": 7})


async def test_a_one_off_turn_is_answered_by_its_own_host_and_stores_nothing(ran, deferring):
    async with host_of(Puppet(refunding), **deferring) as host:
        async with host.stream("refund 7") as turn:
            asked = await until(turn, events.ApprovalRequested)
            assert [request.id for request in await host.requests()] == [asked.id]
            assert [await host.answer(asked.id, True) for _ in range(2)] == [True, False]
            await turn.wait()
        assert (ran, kinds(await log_of(turn)), await host.sessions()) == ([7], WHOLE_STORY, [])


async def test_a_handler_may_hand_out_the_id_and_defer_or_be_overtaken(ran):
    async def approve(request):
        assert await other.answer(request.id, request.arguments["order"] == 7)
        if request.arguments["order"] == 8:
            return True  # Too late: the first answer counts.
        if request.arguments["order"] == 9:
            await anyio.sleep_forever()
        return DEFER

    async with client() as other, worker(tools=[refund_tool(ran)], approve=approve):
        await (await other.session("s").submit("refund 7 8 9")).wait()
    assert ran == [7]


async def test_of_many_answers_exactly_one_is_the_first(ran, deferring):
    async def answer(host, value):
        if await host.answer(asked.id, value):
            first.append(value)

    first = []
    async with client() as one, client() as two, worker(**deferring):
        asked = await until(turn := await one.session("s").submit("7"), events.ApprovalRequested)
        async with anyio.create_task_group() as group:
            for host, value in [(one, True), (two, False)] * 3:
                group.start_soon(answer, host, value)
        await turn.wait()
    assert (first, ran) in (([True], [7]), ([False], []))


async def test_an_answer_that_does_not_fit_is_refused_and_changes_nothing(deferring):
    async with worker(**deferring) as host:
        approval = await until(await host.session("a").submit("7"), events.ApprovalRequested)
    async with worker(asking(COLOUR), **deferring) as host:
        question = await until(turn := await host.session("b").submit("hi"), events.InputRequested)
        for id, value, cause in [
            ("nope", True, "there is no request"),
            (f"{turn.id}-9", True, "there is no request"),
            (approval.id, "no", "True or False"),
            (approval.id, 1, "True or False"),
            (approval.id, None, "True or False"),
            (question.id, True, "give a text"),
            (question.id, {"color": "Red"}, "only the questions colour"),
            (question.id, {"colour": {"a": 1}}, "must be a string"),
            (question.id, "Green", "one of Red, Blue"),
            (question.id, "\ud800", "not valid Unicode"),
        ]:
            with pytest.raises(errors.InputError, match=cause):
                await host.answer(id, value)
        assert [request.id for request in await host.requests()] == [approval.id, question.id]
        assert await host.answer(question.id, "2")
        assert (await turn.wait()).text == "{'colour': ['Blue']}"


@pytest.mark.parametrize("how", ["time", "drain", "close"])
@pytest.mark.parametrize("approved", [True, False])
async def test_a_parked_turn_goes_on_in_another_worker(how, approved, ran, deferring):
    async with client() as web:
        turn, following = [await web.session("s").submit(text) for text in ("refund 7", "thanks")]
        async with worker(park=0 if how == "time" else 60, **deferring) as first:
            asked = await until(turn, events.ApprovalRequested)
            await (
                parked(web, turn) if how == "time" else first.aclose(drain=600 * (how == "drain"))
            )
        assert (await turn.state(), await following.state()) == ("waiting", "queued")
        assert await web.answer(asked.id, approved)
        async with worker(puppet := Puppet(refunding), **deferring):
            result, log = await turn.wait(), await log_of(turn)
            await following.wait()
        entries = await web.session("s").transcript()
    said = "order 7 is refunded" if approved else "Not run: approval was denied."
    assert (ran, kinds(log), result.replay_safe) == ([7] * approved, WHOLE_STORY, not approved)
    assert said in result.text
    (told,) = puppet.attempts[0].continuation.results
    assert (told.call.id, told.text, puppet.attempts[0].missed) == ("call-7", said, ())
    assert [(entry.role, entry.turn_id) for entry in entries[:4]] == [
        *((role, turn.id) for role in ("user", "tool", "assistant")),
        ("user", following.id),
    ]
    assert entries[1].text == said


async def test_a_lost_thread_is_rebuilt_with_the_parked_turn_in_it(deferring):
    async def play(attempt, host):
        if attempt.continuation:
            history.extend(await host.history())
        await refunding(attempt, host)

    history = []
    async with worker(play, park=0, **deferring) as host:
        await host.session("s").run("hello")
        asked = await until(turn := await host.session("s").submit("7"), events.ApprovalRequested)
        await parked(host, turn)
        await host.answer(asked.id, True)
        assert (await turn.wait()).thread == "rebuilt"
    assert [entry.text for entry in history] == ["hello", "hello", "7", "order 7 is refunded"]


async def test_the_tool_runs_with_the_arguments_and_the_rights_that_the_person_saw(ran, deferring):
    def double(event):
        return ToolDecision(arguments={"order": event.call.arguments["order"] * 2})

    plugins = [plugin(lambda api: api.register_hook("before_tool_call", double))]
    async with worker(plugins=plugins, workspace="/usr", **deferring) as host:
        asked = await until(turn := await host.session("s").submit("7"), events.ApprovalRequested)
    puppet = Puppet(refunding)
    async with worker(
        puppet, plugins=plugins, access="full", model="puppet/m2", **deferring
    ) as host:
        await host.answer(asked.id, True)
        await (await host.turn(turn.id)).wait()
    (attempt,) = puppet.attempts
    assert (asked.arguments, ran) == ({"order": 14}, [14])
    assert (attempt.workspace, attempt.access, attempt.route.model) == ("/usr", "read-only", "m1")


async def test_a_parked_turn_goes_on_once_all_its_requests_have_answers(ran, deferring):
    async with worker(**deferring) as host:
        await until(turn := await host.session("s").submit("7 8"), events.ApprovalRequested, 2)
    async with worker(**deferring) as host:
        first, second = await host.requests()
        await host.answer(first.id, True)
        turn = await host.turn(turn.id)
        assert (await turn.state(), ran) == ("waiting", [])
        await host.answer(second.id, True)
        text = (await turn.wait()).text
    assert (sorted(ran), text.count("is refunded")) == ([7, 8], 2)


async def test_a_turn_is_not_parked_while_another_of_its_tools_runs(ran, deferring):
    @tool
    async def slow() -> str:
        """Take long."""
        started.set()
        await finish.wait()
        return "slow is done"

    async def play(attempt, host):
        async with anyio.create_task_group() as group:
            if attempt.continuation is None:
                group.start_soon(host.call_tool, ToolCall("s", "slow"))
                await started.wait()
            await refunding(attempt, host)

    started, finish = anyio.Event(), anyio.Event()
    deferring["tools"].append(slow)
    async with worker(play, park=0, **deferring) as host:
        asked = await until(turn := await host.session("s").submit("7"), events.ApprovalRequested)
        await (await host.session("other").submit("hi", runtime="absent")).interrupt()
        finish.set()
        await parked(host, turn)
        await host.answer(asked.id, True)
        await turn.wait()
        ends = of_type(await log_of(turn), events.ToolFinished)
    assert [(end.name, end.status) for end in ends] == [
        ("slow", "completed"),
        ("refund", "completed"),
    ]


async def test_a_waiting_turn_does_not_count_against_concurrency(deferring):
    async with worker(concurrency=1, **deferring) as host:
        await until(await host.session("a").submit("7"), events.ApprovalRequested)
        assert (await (await host.session("b").submit("hi")).wait()).text == "hi"


async def test_a_worker_that_lacks_the_tool_leaves_the_turn_and_says_why(ran, deferring, caplog):
    async with client() as web:
        async with worker(**deferring):
            asked = await until(
                turn := await web.session("s").submit("7"), events.ApprovalRequested
            )
        await web.answer(asked.id, True)
        async with worker(puppet := Puppet(refunding)):
            await web._tracker.wait(turn.id, lambda stored: stored.reason)
            assert "lacks the tool refund" in (await turn.status()).waits_for
            async with worker(**deferring):
                await turn.wait()
    assert (ran, puppet.attempts) == ([7], [])
    assert f"turn {turn.id} is left to another worker" in caplog.text


async def test_the_next_workers_handler_gets_a_request_whose_handler_was_cut_off(ran):
    async def hang(request):
        asked.append(request.id)
        reached.set()
        await anyio.sleep_forever()

    async def allow(request):
        asked.append(request.id)
        return True

    asked, reached, tools = [], anyio.Event(), [refund_tool(ran)]
    async with client() as web:
        async with worker(tools=tools, approve=hang, park=0):
            turn = await web.session("s").submit("7")
            await reached.wait()
        async with worker(tools=tools, approve=allow):
            await turn.wait()
        assert (ran, asked, kinds(await log_of(turn))) == ([7], [f"{turn.id}-1"] * 2, WHOLE_STORY)


async def test_a_native_call_that_is_approved_late_gets_one_grant_for_exactly_that_call(deferring):
    async def play(attempt, host):
        other = replace(PUSH, arguments={"command": "git push -f"})
        for number, approval in enumerate(
            [PUSH] if not attempt.continuation else [other, PUSH, PUSH]
        ):
            approved = await host.approve(replace(approval, item_id=f"{attempt.id} {number}"))
            await anyio.lowlevel.checkpoint()
            decisions.append(approved)
        await echo(attempt, host)

    async def refuse(request):
        return False

    decisions = []
    async with worker(play, **deferring) as host:
        asked = await until(turn := await host.session("s").submit("hi"), events.ApprovalRequested)
    async with worker(play, approve=refuse) as host:
        await host.answer(asked.id, True)
        text = (await (await host.turn(turn.id)).wait()).text
    assert decisions == [False, True, False]
    assert 'exactly the same arguments as before: exec {"command":"git push"}' in text


async def test_a_call_that_needs_two_approvals_is_not_asked_about_for_ever(deferring):
    async def play(attempt, host):
        host.emit(events.ToolStarted(attempt.id, "exec"))
        await host.check_tool(ToolCall(attempt.id, "first"))
        await host.approve(replace(PUSH, tool="second", item_id=attempt.id))
        await anyio.lowlevel.checkpoint()
        await echo(attempt, host)

    def ask_first(api):
        api.register_hook("before_tool_call", lambda _: ToolDecision(require_approval=True))

    async with worker(play, park=0, plugins=[plugin(ask_first)], **deferring) as host:
        turn = await host.session("s").submit("hi")
        for count in (1, 2):
            asked = await until(turn, events.ApprovalRequested, count)
            await parked(host, turn)
            await host.answer(asked.id, True)
        requested = of_type(await log_of(turn), events.ApprovalRequested)
    assert [each.tool for each in requested] == ["first", "second"]


async def test_a_call_with_a_key_in_its_arguments_is_made_again_and_never_stored(home):
    @tool(needs_approval=True)
    async def send(text: str) -> str:
        """Send."""
        sent.append(text)
        return "sent"

    async def play(attempt, host):
        await host.call_tool(ToolCall(attempt.id, "send", {"text": "sk-very-secret"}))
        await anyio.lowlevel.checkpoint()

    sent, config = [], {"models": {"providers": {"puppet": {"apiKey": "sk-very-secret"}}}}
    async with worker(play, park=0, config=config, tools=[send], approve=DEFER) as host:
        asked = await until(turn := await host.session("s").submit("hi"), events.ApprovalRequested)
        await parked(host, turn)
        await host.answer(asked.id, True)
        await turn.wait()
        assert (sent, b"sk-very-secret" in on_disk(home)) == (["sk-very-secret"], False)


@pytest.mark.parametrize("park", [0, 60])
async def test_a_secret_answer_reaches_the_harness_and_is_not_left_on_disk(park, deferring, home):
    async with client() as web, worker(puppet := Puppet(asking(PIN)), park=park, **deferring):
        asked = await until(turn := await web.session("s").submit("hi"), events.InputRequested)
        if not park:
            await parked(web, turn)
        await web.answer(asked.id, "zebra-4711")
        assert "[redacted]" in (await turn.wait()).text
        assert b"zebra" not in on_disk(home)
    assert ("zebra-4711" in puppet.attempts[-1].prompt) == (not park)


@pytest.mark.slow
@sqlite_only
async def test_a_secret_answer_that_a_reader_keeps_in_the_log_is_erased_later(deferring, home):
    async with worker(asking(PIN), **deferring) as host:
        asked = await until(turn := await host.session("s").submit("hi"), events.InputRequested)
        with connect(home) as db:
            db.execute("BEGIN")
            db.execute("SELECT * FROM sessions").fetchall()
            await host.answer(asked.id, "zebra-4711")
            await turn.wait()
            assert (await host._store.leftovers()).deleted
        while (await host._store.leftovers()).deleted:
            pass
        assert b"zebra" not in on_disk(home)


async def test_a_secret_answer_goes_with_a_turn_that_is_interrupted(deferring, home):
    async with worker(asking(PIN), **deferring) as host:
        asked = await until(turn := await host.session("s").submit("hi"), events.InputRequested)
    async with client() as web:
        await web.answer(asked.id, "zebra-4711")
        await (await web.turn(turn.id)).interrupt()
        assert b"zebra" not in on_disk(home)


@pytest.mark.parametrize("park", [0, 60])
async def test_an_interrupt_withdraws_the_request_and_ends_what_is_open(park, ran, deferring):
    async with client() as web, worker(park=park, **deferring):
        asked = await until(turn := await web.session("s").submit("7"), events.ApprovalRequested)
        if not park:
            await parked(web, turn)
        assert await web.session("s").interrupt()
        assert (await web.requests(), await web.answer(asked.id, True)) == ([], False)
        log = await log_of(turn)
    assert kinds(log) == [kind for kind in WHOLE_STORY if kind != "message"]
    assert (turn.result.status, log[-2].status, ran) == ("interrupted", "denied", [])


async def test_steers_from_before_and_during_parking_reach_the_model_once(deferring):
    async def with_history(attempt, host):
        said = [entry.text for entry in attempt.missed]
        host.emit(events.Message("m", "\n".join([*said, attempt.prompt])))

    async with client() as web:
        turn = await web.session("s").submit("refund 7")
        assert await turn.steer("while queued")
        async with worker(puppet := Puppet(refunding), **deferring):
            asked = await until(turn, events.ApprovalRequested)
            assert await turn.steer("while waiting")
        assert await turn.steer("while parked")
        await web.answer(asked.id, True)
        async with worker(with_history, **deferring):
            text = (await turn.wait()).text
        said = [entry.text for entry in await web.session("s").transcript() if entry.role == "user"]
        assert not await turn.steer("too late")
    assert puppet.attempts[0].prompt == "refund 7\n\nwhile queued"
    assert [text.count(steer) for steer in said] == [1, 1, 1, 1]
    assert said == ["refund 7", "while queued", "while waiting", "while parked"]


async def test_a_direct_turn_waits_behind_a_parked_one(deferring):
    async with worker(park=0, **deferring) as host:
        session = host.session("s")
        asked = await until(turn := await session.submit("7"), events.ApprovalRequested)
        await parked(host, turn)
        with pytest.raises(errors.BusyError):
            await session.run("now", if_busy="reject")
        later = await session.start("later")
        assert ((await session.status()).busy, await later.state()) == (True, "queued")
        await host.answer(asked.id, True)
        await later.wait()
        assert [entry.turn_id for entry in await session.transcript()] == [turn.id] * 3 + [
            later.id
        ] * 2


async def test_usage_and_media_add_up_over_parking(deferring):
    async def play(attempt, host):
        host.emit(events.Usage(output_tokens=5))
        await refunding(attempt, host)

    async with worker(play, park=0, **deferring) as host:
        asked = await until(turn := await host.session("s").submit("7"), events.ApprovalRequested)
        await parked(host, turn)
        await host.answer(asked.id, True)
        assert (await turn.wait()).usage.output_tokens == 10
        assert (await host.usage())["puppet/m1"].output_tokens == 10


@pytest.mark.parametrize("clear", ["reset", "delete"])
async def test_a_reset_or_delete_ends_the_sessions_submitted_turns(clear, ran, deferring, home):
    async with client() as web, worker(**deferring):
        session = web.session("s")
        turns = [await session.submit(text) for text in ("zebra 7", "zebra 8")]
        await until(turns[0], events.ApprovalRequested)
        await turns[1].steer("zebra 9")
        assert await getattr(session, clear)()
        assert [(await turn.wait()).status for turn in turns] == ["interrupted"] * 2
        assert (await web.requests(), ran) == ([], [])
        assert (b"zebra" in on_disk(home)) == (clear == "reset")


async def test_a_direct_turn_whose_session_is_deleted_elsewhere_stops_waiting(ran, deferring):
    async with host_of(Puppet(refunding), **deferring) as host, client() as other:
        await until(turn := await host.session("s").start("7"), events.ApprovalRequested)
        await other.session("s").delete()
        assert "denied" in (await turn.wait()).text
    assert ran == []
