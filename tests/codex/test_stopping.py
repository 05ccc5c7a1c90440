"""Nothing of a turn acts after its end, and its record says what ran."""

import anyio
import pytest

from codex.support import command_started, frozen, only, sleepers, until
from harness_host import events, tool
from harness_host.testing import Gate, call, patch, say, shell, usage, wait
from harness_protocol.deadlines import NATIVE_STOP_SECONDS
from processes import descendants

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def script(gate):
    steps = {"long": [wait(gate), say("done")], "deploy": [shell("touch deployed"), say("did")]}
    return lambda request: steps.get(request.prompt, say("ok"))


def was_sent(record, words):
    return lambda: words in record.read_text()


async def test_a_turn_interrupted_while_codex_is_frozen_never_runs(open_host, model, workspace):
    gate, record = Gate(), workspace.parent / "record"
    model.script(default=script(gate))
    async with open_host(access="full", record=record) as host:
        neighbour, session = await host.session("other").start("long"), host.session("s")
        await gate.reached()
        await session.run("hi")
        with frozen():
            async with session.stream("deploy") as turn:
                await until(was_sent(record, "deploy"))
                await turn.interrupt()
                seen = [event async for event in turn]
        following = await session.run("hello")
        gate.open()
        assert (await neighbour.wait()).text == "done"
    assert (turn.result.status, turn.result.replay_safe) == ("interrupted", False)
    assert any("not yet confirmed" in notice.message for notice in only(events.Notice, seen))
    assert (following.text, following.thread) == ("ok", "resumed")
    assert not (workspace / "deployed").exists()


async def test_a_running_turn_stays_open_until_a_frozen_codex_has_read_its_interrupt(
    open_host, model
):
    gate = Gate()
    model.script(default=script(gate))
    async with open_host() as host:
        turns = [await host.session(key).start("long") for key in "ab"]
        await gate.reached(2)
        with frozen(), anyio.move_on_after(NATIVE_STOP_SECONDS + 1) as wait_for_end:
            await turns[0].interrupt()
        assert wait_for_end.cancelled_caught
        assert (await turns[0].wait()).status == "interrupted"
        gate.open()
        assert (await turns[1].wait()).text == "done"


async def test_a_frozen_codex_that_nobody_else_needs_is_dead_when_the_turn_ends(open_host, model):
    gate = Gate()
    model.script(default=script(gate))
    async with open_host() as host:
        turn = await host.session("s").start("long")
        await gate.reached()
        with frozen() as processes:
            await turn.interrupt()
            assert [process for process in processes if process.is_running()] == []
        assert (await host.session("s").run("hello")).text == "ok"


async def test_a_command_ends_with_its_turn_although_codex_is_frozen(open_host, model):
    gate = Gate()
    sleeping = call("exec_command", cmd="env -i /bin/sleep 654 & sleep 654", yield_time_ms=30_000)
    model.script(wait(gate), say("done"), sleeping)
    async with open_host(access="full") as host:
        neighbour = await host.session("other").start("long")
        await gate.reached()
        turn = await host.session("s").start("sleep")
        await until(lambda: len(descendants(lambda argv: argv[-1:] == ["654"])) == 2)
        with frozen():
            await turn.interrupt()
            await until(lambda: not descendants(lambda argv: argv[-1:] == ["654"]))
        gate.open()
        assert (await neighbour.wait()).text == "done"


@pytest.mark.parametrize("method", ["thread/start", "thread/resume"])
async def test_a_thread_that_loads_after_its_turn_gave_up_is_let_go(
    open_host, model, workspace, method
):
    gate, record = Gate(), workspace.parent / "record"
    model.script(default=script(gate))
    if method == "thread/resume":
        async with open_host() as host:
            await host.session("s").run("hi")
    async with open_host(record=record, harness={"maxThreads": 2}) as host:
        await host.session("other").start("long")
        await gate.reached()
        record.write_text("")
        with frozen():
            turn = await host.session("s").start("deploy")
            await until(was_sent(record, method))
            await turn.interrupt()
        await until(was_sent(record, "thread/unsubscribe"))
        async with open_host() as elsewhere:
            assert (await elsewhere.session("s").run("hello")).text == "ok"
        assert (await host.session("s").run("again")).text == "ok"
    assert turn.result.replay_safe
    assert not any("deploy" in request.texts for request in model.requests)


async def test_a_command_is_on_record_and_dead_however_soon_it_is_interrupted(
    open_host, model, workspace
):
    command, started = "touch started; exec sleep 654", workspace / "started"
    model.script(default=[call("exec_command", cmd=command, login=False), wait(Gate())])
    async with open_host(access="full") as host:
        for count in range(1, 4):
            turn = await host.session("s").start("go")
            await command_started(workspace)
            await turn.interrupt()
            started.unlink()
            await until(lambda: not sleepers())
            calls = [entry.call for entry in await host.session("s").transcript() if entry.call]
            # Where a script started it, that script is what Codex has kept.
            assert [command in str(call.arguments) for call in calls] == [True] * count


async def test_a_steer_that_an_interrupt_may_have_lost_gives_a_notice(open_host, model):
    gate = Gate()
    model.script(wait(gate), say("never"))
    async with open_host() as host, host.session("s").stream("go") as turn:
        await gate.reached()
        assert await turn.steer("STEERED")
        await turn.interrupt()
        notices = only(events.Notice, [event async for event in turn])
        await host.session("s").run("more")
    assert "STEERED" in model.requests[-1].texts or "steer" in notices[-1].message


@tool(needs_approval=True)
def refund() -> str:
    """Refund the order."""
    return "refunded"


@pytest.mark.parametrize(
    "use",
    [shell("touch made", approval="why"), patch("made", "x"), call("refund")],
    ids=["command", "patch", "host-tool"],
)
async def test_a_call_stopped_while_it_waits_for_approval_is_denied_and_its_tokens_count(
    open_host, model, workspace, use
):
    asked = anyio.Event()

    async def approve(request):
        asked.set()
        await anyio.sleep_forever()

    model.script(usage(5000, 50), use)
    async with open_host(approve=approve, tools=[refund]) as host:
        turn = await host.session("s").start("go")
        await asked.wait()
        await turn.interrupt()
        transcript = await host.session("s").transcript()
    assert [entry.status for entry in transcript if entry.role == "tool"] == ["denied"]
    assert not (workspace / "made").exists()
    # An interrupt can reach Codex before the end of the model's reply, which holds the count.
    assert turn.result.usage.input_tokens in (5000, None)


async def test_an_interrupt_keeps_the_tokens_of_the_model_call_that_started_a_command(
    open_host, model, workspace
):
    model.script(usage(5000, 50), call("exec_command", cmd="sleep 1; touch up; sleep 654"))
    async with open_host(access="full") as host:
        turn = await host.session("s").start("go")
        await until((workspace / "up").exists)
        await turn.interrupt()
    assert turn.result.usage.input_tokens == 5000
