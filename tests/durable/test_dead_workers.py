"""What becomes of a turn whose process is killed, or is taken for dead."""

import signal

import anyio
import pytest

from durable.support import client, kinds, log_of, process, refund_tool, until, worker
from each_store import ON_EACH_STORE, take_for_dead
from harness_host import DEFER, errors, events
from harness_host.turns import _saved
from harness_protocol import ToolCall
from puppet import Puppet, echo, of_type

pytestmark = ON_EACH_STORE

# Its harness does what the prompt's words say, and then hangs.
DOOMED = '''
from msgspec.structs import replace
from harness_host import DEFER

@tool(replay_safe=True)
async def look() -> str:
    """Look."""
    return "seen"

@tool
async def act() -> str:
    """Act."""
    await anyio.sleep_forever()

async def play(attempt, host):
    host.emit(events.Usage(output_tokens=5))
    host.emit(events.TextDelta("draft", "Let me see"))
    async with anyio.create_task_group() as group:
        for word in attempt.prompt.split():
            if word == "check":
                await host.check_tool(ToolCall("native", "exec"))
            elif word == "look":
                await host.call_tool(ToolCall(word, word))
            elif word in ("act", "refund"):
                arguments = {"order": 7} if word == "refund" else {}
                group.start_soon(host.call_tool, ToolCall(word, word, arguments))
        host.emit(events.Notice("hanging"))
        await anyio.sleep_forever()

async def main():
    puppet = Puppet(play, contract=replace(ABLE, native_tools=sys.argv[1] != "no tools"))
    puppet.placement = "in-process" if sys.argv[1] == "gated" else "child process"
    async with host_of(puppet, tools=[look, act, refund_tool([])], approve=DEFER) as host:
        if sys.argv[2:]:
            turns = [await host.session("s").start(text) for text in sys.argv[2:]]
            print(*(turn.id for turn in turns), flush=True)
        await host.work()
'''


async def kill_at(turn, kind=events.Notice, runtime="gated", count=1):
    with process(DOOMED, runtime) as doomed:
        await until(turn, kind, count)
    assert doomed.returncode == -signal.SIGKILL


@pytest.mark.parametrize("runtime", ["gated", pytest.param("no tools", marks=pytest.mark.slow)])
async def test_a_turn_that_had_not_acted_starts_again_and_keeps_its_place(runtime):
    async with client() as web:
        turn, following = [await web.session("s").submit(text) for text in ("look", "next")]
        await kill_at(turn, runtime=runtime)
        assert await turn.state() == "queued"
        async with worker(puppet := Puppet()):
            await following.wait()
        log = await log_of(turn)
        assert (await web.session("s").status()).turns == 2
    assert [attempt.prompt for attempt in puppet.attempts] == ["look", "next"]
    assert puppet.attempts[0].binding is None  # The old thread already has the message.
    assert kinds(log)[-4:] == ["message_discarded", "notice", "message", "turn_ended"]
    assert (turn.result.text, turn.result.usage.output_tokens) == ("re: look", 5)
    assert kinds(log).count("turn_started") == 1


@pytest.mark.parametrize(
    ("prompt", "runtime", "moment"),
    [
        ("act", "gated", events.ToolStarted),
        pytest.param("check", "gated", events.Notice, marks=pytest.mark.slow),
        pytest.param("nothing", "ungated", events.Notice, marks=pytest.mark.slow),
    ],
)
async def test_a_turn_that_may_have_acted_crashes_and_is_never_run_again(prompt, runtime, moment):
    async def read():
        log.extend(await log_of(await web.turn(turn.id)))

    log = []
    async with client() as web:
        turn, following = [await web.session("s").submit(text) for text in (prompt, "next")]
        async with anyio.create_task_group() as group:
            group.start_soon(read)  # It gets the end though no worker is left.
            with process(DOOMED, runtime):
                await until(turn, moment)
                await web._tracker.wait(turn.id, lambda stored: stored.has_acted)
        with pytest.raises(errors.CrashedError, match="not run again"):
            await turn.wait()
        async with worker(puppet := Puppet()):
            await following.wait()
        first, *_ = await web.session("s").transcript()
    assert [attempt.prompt for attempt in puppet.attempts] == ["next"]
    assert (turn.result.replay_safe, log[-1].result, first.turn_status) == (
        False,
        turn.result,
        "failed",
    )
    ends = [(end.item_id, end.status) for end in of_type(log, events.ToolFinished)]
    assert ends == [("act", "unknown")] * (prompt == "act")


async def test_a_turn_whose_worker_dies_while_it_waits_goes_on_and_repeats_nothing():
    ran = []
    async with client() as web:
        turn = await web.session("s").submit("act refund")
        with process(DOOMED, "ungated"):
            asked = await until(turn, events.ApprovalRequested)
            await until(turn, events.ToolStarted, 2)
        async with worker(puppet := Puppet(), tools=[refund_tool(ran)], approve=DEFER):
            assert await turn.state() == "waiting"
            assert await web.answer(asked.id, True)
            log = await log_of(turn)
    ends = {end.item_id: end.status for end in of_type(log, events.ToolFinished)}
    assert (ran, ends) == ([7], {"act": "unknown", "refund": "completed"})
    (attempt,) = puppet.attempts
    assert {entry.call.id: entry.status for entry in attempt.continuation.results} == ends
    cut_short = next(entry for entry in attempt.continuation.results if entry.call.id == "act")
    assert cut_short.text == "The call was aborted, and its result is unknown."
    assert cut_short.text in attempt.prompt
    assert (turn.result.status, attempt.binding.revision != attempt.id) == ("completed", True)


@pytest.mark.slow
async def test_turns_that_were_not_submitted_die_with_their_process():
    async with client() as web:
        with process(DOOMED, "gated", "refund", "queued") as doomed:
            ids = doomed.stdout.readline().decode().split()
            running, queued = [await web.turn(id) for id in ids]
            asked = await until(running, events.ApprovalRequested)
        assert (await web.requests(), await web.answer(asked.id, True)) == ([], False)
        before = await web.session("s").transcript()
        async with worker(echo):  # They hold up no submitted turn.
            await (await web.session("s").submit("next")).wait()
        logs = [await log_of(turn) for turn in (running, queued)]
        assert (await web.session("s").transcript())[:3] == before
    assert [(t.result.error.kind, t.result.replay_safe) for t in (running, queued)] == [
        ("crashed", False),
        ("crashed", True),
    ]
    assert kinds(logs[0])[-3:] == ["approval_decided", "tool_finished", "turn_ended"]
    assert kinds(logs[1]) == ["turn_started", "turn_ended"]


@pytest.mark.slow
async def test_a_turn_that_kills_worker_after_worker_is_given_up(monkeypatch):
    monkeypatch.setattr(_saved, "MOST_RESTARTS", 1)
    async with client() as web:
        turn = await web.session("s").submit("nothing")
        await kill_at(turn)
        await kill_at(turn, count=3)
        async with worker(puppet := Puppet()):
            with pytest.raises(errors.CrashedError, match="not tried again"):
                await turn.wait()
    assert (turn.result.replay_safe, puppet.attempts) == (True, [])


async def test_a_worker_that_is_taken_for_dead_writes_nothing_and_runs_no_tool(home):
    async def play(attempt, host):
        reached.set()
        try:
            await replaced.wait()
            await host.call_tool(ToolCall("late", "refund", {"order": 7}))
            await anyio.sleep_forever()
        finally:
            stopped.set()

    ran, reached, replaced, stopped = [], anyio.Event(), anyio.Event(), anyio.Event()
    async with worker(play, tools=[refund_tool(ran)], approve=lambda _: True) as first:
        turn = await first.session("s").submit("hi")
        await reached.wait()
        take_for_dead(home, first)
        async with worker(echo) as second:
            await (turn := await second.turn(turn.id)).wait()
            log = await log_of(turn)
            replaced.set()
            await stopped.wait()
            await first.aclose()
            assert await log_of(turn) == log
            assert [e.text for e in await second.session("s").transcript()] == ["hi", "re: hi"]
    assert ran == []
