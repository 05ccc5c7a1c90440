"""A turn's event log, and stopping and steering the turn from another host."""

from datetime import timedelta

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import inspect

from durable.support import client, connect, kinds, log_of, on_disk, until, worker
from each_store import ON_EACH_STORE, sqlite_only
from harness_host import errors, events
from harness_host.store._sqlite import _database, _hosts
from harness_host.store._turn_records import Request
from harness_host.turns import _eraser, _event_log, _masking
from harness_protocol import Binding, Entry, PlanStep, Secrets, TurnResult
from puppet import ABLE, Hold, Puppet, echo, emitting, host_of, of_type

pytestmark = ON_EACH_STORE

KEY = "sk-zebra-0123456789"
WITH_KEY = {"models": {"providers": {"puppet": {"apiKey": KEY}}}}


def text_of(log, kind=events.TextDelta):
    return "".join(delta.text for delta in of_type(log, kind))


async def test_readers_of_any_host_get_the_same_log_from_any_cursor():
    async def play(attempt, host):
        for number in range(3):
            host.emit(events.TextDelta("m", f"part {number}. "))
            await steps[number].wait()
        host.emit(events.Message("m", "part 0. part 1. part 2. "))

    async def read(turn):
        logs.append([pair async for pair in turn.events()])

    steps, logs = [anyio.Event() for _ in range(3)], []
    async with host_of(Puppet(play)) as host, client() as other:
        own = await host.session("s").start("hi")
        turn = await other.turn(own.id)
        async with anyio.create_task_group() as group:
            for handle in (own, own, turn, turn):
                group.start_soon(read, handle)
            for number, step in enumerate(steps):
                await until(turn, events.TextDelta, number + 1)
                assert await turn.state() == "running"
                step.set()
        log = logs[0]
        for at, (seq, _) in enumerate(log):
            for handle in (own, turn):
                assert [pair async for pair in handle.events(after=seq)] == log[at + 1 :]
        assert await log_of(turn, after=10**30) == []
    assert logs == [log] * 4
    assert [seq for seq, _ in log] == list(range(1, 7))
    assert log[-1][1].result == own.result == turn.result


@pytest.mark.parametrize("woken", [True, False], ids=["woken", "polling"])
async def test_another_host_steers_and_stops_a_turn(woken, monkeypatch):
    monkeypatch.setattr(_hosts, "_HAS_SOCKETS", woken)
    async with host_of(puppet := Puppet(hold := Hold())) as host, client() as other:
        own = await host.session("s").start("hold")
        queued = await other.turn((await host.session("s").start("never")).id)
        await hold.reached.wait()
        turn = await other.turn(own.id)
        assert (await turn.steer("also"), await queued.state()) == (True, "queued")
        for each in (queued, turn):
            await each.interrupt()
        assert (await own.wait()).status == turn.result.status == "interrupted"
        assert (await turn.steer("late"), await other.session("s").interrupt()) == (False, False)
        assert kinds(await log_of(queued)) == ["turn_started", "turn_ended"]
        assert [e.text for e in await other.session("s").transcript()] == ["hold", "also", "never"]
    assert (puppet.steers, len(puppet.attempts)) == (["also"], 1)


async def test_a_runtime_that_cannot_be_steered_says_so_to_another_host():
    contract = type(ABLE)(history="harness", access=ABLE.access)
    async with client() as web, worker(Puppet(hold := Hold(), contract=contract)):
        turn = await web.session("s").submit("hold")
        await hold.reached.wait()
        assert not await turn.steer("also")


async def test_a_queued_turn_is_interrupted_with_no_worker_and_no_model_ever_sees_it():
    async with host_of(puppet := Puppet()) as host:
        turn = await host.session("s").submit("never mind")
        await turn.interrupt()
        await host.session("s").run("hi")
    assert (turn.result.status, turn.result.replay_safe) == ("interrupted", True)
    assert [(attempt.prompt, attempt.missed) for attempt in puppet.attempts] == [("hi", ())]


async def test_a_failed_turn_raises_from_wait_but_not_from_its_events():
    async with worker(emitting(result=errors.RateLimitError("slow down"))) as host:
        turn = await host.session("s").submit("hi")
        assert (await log_of(turn))[-1].result.error.kind == "rate_limit"
        with pytest.raises(errors.RateLimitError) as caught:
            await (await host.turn(turn.id)).wait()
    assert caught.value.result == turn.result


async def test_a_reader_that_never_reads_on_holds_up_nothing():
    flood = [events.TextDelta("m", "word ")] * 50_000
    async with worker(emitting(*flood)) as host:
        turn = await host.session("s").submit("hi")
        await anext(stalled := turn.events())
        await turn.wait()
        log = [event async for _, event in stalled]
    assert (text_of(log) == turn.result.text == "word " * 50_000, len(log) < 50) == (True, True)


async def test_no_event_stores_a_key(home):
    play = emitting(
        events.ReasoningDelta("r", KEY),
        events.PlanUpdated((PlanStep(KEY),), KEY),
        events.ToolStarted("t", "exec", {"command": KEY, KEY: [KEY]}, KEY),
        events.ToolOutput("t", KEY),
        events.ToolFinished("t", output=KEY),
        events.Native("odd", {"a": KEY}),
        events.Notice(KEY),
        events.Compaction("finished", KEY),
        events.Message("m", f'"{KEY}"'),
    )
    async with host_of(Puppet(play), config=WITH_KEY) as host:
        own = await host.session("s").start("hi", output={"type": "string"})
        assert (await own.wait()).output == KEY
        assert (await host.turn(own.id)).result.output == "[redacted]"
        assert b"zebra" not in on_disk(home)


def test_every_field_that_can_hold_text_is_masked_or_is_known_to_hold_only_a_name():
    def fields(kind):
        if isinstance(kind, inspect.StructType):
            for field in kind.fields:
                if list(fields(field.type)):
                    yield field.name
                    yield from fields(field.type) if field.name in _masking._RECORDS else ()
        elif isinstance(kind, inspect.UnionType | inspect.CollectionType):
            for inner in getattr(kind, "types", None) or [kind.item_type]:
                yield from fields(inner)
        elif isinstance(kind, inspect.StrType | inspect.DictType | inspect.AnyType):
            yield ""

    found = set(fields(inspect.type_info(events.AnyEvent)))
    found |= {*fields(inspect.type_info(Entry)), *fields(inspect.type_info(Request))}
    assert found - _masking._TEXTS - _masking._RECORDS == {
        "action",
        *("id", "item_id", "turn_id", "session", "name", "namespaced_name", "tool", "method"),
        *("model", "runtime", "runtime_version", "media", "grants", "answer", "subagent"),
    }


async def test_a_key_that_is_split_between_two_commits_is_masked(home):
    async def play(attempt, host):
        for kind in (events.ReasoningDelta, events.TextDelta):
            host.emit(kind("m", f"it is {KEY[:9]}"))
        await stored.wait()
        for kind in (events.ReasoningDelta, events.TextDelta):
            host.emit(kind("m", f"{KEY[9:]}, yes"))

    stored = anyio.Event()
    async with worker(play, config=WITH_KEY) as host:
        await until(turn := await host.session("s").submit("hi"), events.TextDelta)
        stored.set()
        log = await log_of(turn)
        assert b"zebra" not in on_disk(home)
    assert text_of(log) == text_of(log, events.ReasoningDelta) == "it is [redacted], yes"


@given(st.lists(st.sampled_from([KEY, KEY[:5], KEY[:-1], "s", " é "])), st.data())
def test_however_a_text_is_cut_into_deltas_the_log_has_it_whole_and_masked(parts, data):
    (secrets := Secrets()).add(KEY)
    log, text = _event_log.EventLog(secrets, None, is_stored=True), "".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        log.put_delta(events.ToolOutput("a", text[start:end]))
        log.put_delta(events.ToolOutput("b", "s"))
        log.put(events.Usage(end))
        log.unwritten()
    log.end(TurnResult(status="completed"), None)
    kept = [event for event in of_type(log.unwritten(), events.ToolOutput) if event.item_id == "a"]
    assert text_of(kept, events.ToolOutput) == secrets.redact(text)


async def test_old_deltas_are_dropped_and_the_other_events_keep_their_numbers(monkeypatch):
    play = emitting(events.ReasoningDelta("r", "ah"), events.Message("m", "whole"))
    async with host_of(Puppet(play)) as host:
        await (turn := await host.session("s").start("hi")).wait()
        before = [pair async for pair in turn.events()]
    monkeypatch.setattr(_eraser, "DELTA_LIFE", timedelta(0))
    async with client() as host:
        turn = await host.turn(turn.id)
        await host.sessions()
        while len(after := [pair async for pair in turn.events()]) == len(before):
            pass
    assert ([seq for seq, _ in before], after) == ([1, 2, 3, 4, 5], [before[0], *before[3:]])


async def test_a_one_off_turn_keeps_a_bounded_log_in_memory(monkeypatch):
    monkeypatch.setattr(_event_log, "MOST_OF_A_ONE_OFF", 10_000)
    flood = [events.TextDelta("m", "word ")] * 20_000
    async with host_of(Puppet(emitting(*flood))) as host, host.stream("hi") as turn:
        log = await log_of(turn)
        with pytest.raises(errors.InputError, match="there is no turn"):
            await host.turn(turn.id)
    assert (kinds(log), log[-2].text) == (
        ["turn_started", "message", "turn_ended"],
        "word " * 20_000,
    )
    assert 0 < len(text_of(log)) < 30_000


@sqlite_only
async def test_a_turn_that_could_not_store_its_end_gets_one_once_the_store_allows(
    home, monkeypatch
):
    async def play(attempt, host):
        db.execute("DROP TRIGGER IF EXISTS no_end")
        db.execute(
            """CREATE TRIGGER no_end BEFORE UPDATE OF ended_at ON states
               BEGIN SELECT raise(ABORT, 'no end'); END"""
        )
        await echo(attempt, host)

    async with host_of(Puppet(play)) as host, client() as other:
        await host.sessions()
        with connect(home) as db:
            own = await host.session("s").start("hi")
            assert (await log_of(own))[-1].result.error.kind == "storage"
            db.execute("DROP TRIGGER no_end")
        with pytest.raises(errors.CrashedError, match="could not store its end"):
            await (await other.turn(own.id)).wait()


@pytest.fixture
async def gave_up(monkeypatch):
    """Awaits the next time that a write gives up on a lock, which it does at once."""
    errors_made, locked_error = anyio.Semaphore(0), _database.Database._locked_error
    monkeypatch.setattr(_database, "LOCK_SECONDS", 0)
    monkeypatch.setattr(
        _database.Database, "_locked_error", lambda db: errors_made.release() or locked_error(db)
    )

    async def wait():
        for _ in range(errors_made.value + 2):
            await errors_made.acquire()

    return wait


@pytest.mark.parametrize("when", ["before the worker starts", "at the end", "as the worker closes"])
@sqlite_only
async def test_a_submitted_turn_outwaits_a_locked_store(when, home, gave_up):
    async def play(attempt, host):
        if when != "before the worker starts":
            db.execute("BEGIN IMMEDIATE")
        await echo(attempt, host)

    async with client() as web:
        turn = await web.session("s").submit("hi")
        with connect(home) as db:
            if when == "before the worker starts":
                db.execute("BEGIN IMMEDIATE")
            async with worker(play) as host, anyio.create_task_group() as group:
                await gave_up()
                if when == "as the worker closes":
                    group.start_soon(host.aclose)
                    await gave_up()
                db.execute("ROLLBACK")
                assert (await turn.wait()).text == "re: hi"


@sqlite_only
async def test_a_turn_that_is_stopped_while_it_waits_for_the_lock_does_not_fail(home, gave_up):
    async def play(attempt, host):
        db.execute("BEGIN IMMEDIATE")
        await host.bind(Binding("another thread"))

    async with client() as web:
        turn = await web.session("s").submit("hi")
        with connect(home) as db:
            async with worker(play) as host, anyio.create_task_group() as group:
                await gave_up()
                group.start_soon(host.aclose)
                await gave_up()
                db.execute("ROLLBACK")
        assert (await turn.wait()).status == "interrupted"
