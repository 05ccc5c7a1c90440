"""A thread of the real CLI has what the transcript has, or else is rebuilt."""

import anyio
import pytest

from claude_cli.support import eventually, real_children, real_host, thread_files, until
from harness_host import errors, events, tool
from harness_host.testing import (
    Gate,
    ScriptedModel,
    call,
    fail,
    partial,
    say,
    shell,
    together,
    wait,
)
from processes import descendants

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@tool
def weather() -> str:
    """Today's weather."""
    return "sunny"


@pytest.fixture
def model():
    with ScriptedModel(default=lambda request: say(f"re {request.prompt[-5:]}")) as model:
        yield model


def thread_file(home):
    [file] = thread_files(home)
    return file


async def next_turn(model, workspace, **options):
    """How a new host finds the thread, and all that the model is then told."""
    async with real_host(model, workspace) as host:
        result = await host.session("s").run("omega", **options)
    return result.thread, str(model.requests[-1].body["messages"])


async def interrupted(model, session):
    model.script(partial("Half of it", deltas=1), wait(gate := Gate()), say("never"))
    async with session.stream("bravo") as turn:
        await until(turn, events.TextDelta)
    gate.open()


async def interrupted_in_a_command(model, session):
    model.script(shell("sleep 600"))
    async with session.stream("bravo", access="full") as turn:
        await eventually(lambda: descendants(lambda argv: argv == ["sleep", "600"]))
    assert turn.result.status == "interrupted"


async def failed(model, session):
    model.script(fail(429, retry_after=40))
    with pytest.raises(errors.RateLimitError):
        await session.run("bravo")


async def compacted(model, session):
    model.script(say("<summary>alpha and bravo</summary>"))
    await session.compact()


async def failed_to_compact(model, session):
    model.script(default=fail(400))
    with pytest.raises(errors.ModelError):
        await session.compact()
    model.script(default=say("ok"))


async def steered(model, session):
    model.script(wait(gate := Gate()), together(shell("ls"), shell("pwd")), say("ok"))
    turn = await session.start("go")
    await gate.reached()
    await turn.steer("bravo")
    gate.open()
    await turn.wait()


ENDINGS = [interrupted, interrupted_in_a_command, failed, compacted, steered]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("lost", [False, True])
async def test_a_thread_is_rebuilt_only_if_its_file_lost_the_turn(
    model, workspace, home, ending, lost
):
    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha")
        await host.session("s").run("delta")
        before = thread_file(home).read_bytes()
        await ending(model, host.session("s"))
    if lost:
        thread_file(home).write_bytes(before)
    state, told = await next_turn(model, workspace)
    assert state == ("rebuilt" if lost else "resumed")
    assert "alpha" in told
    assert "bravo" in told or (lost and ending is compacted)
    assert "Half of it" in told or ending is not interrupted


@pytest.mark.parametrize("lost", [False, True])
async def test_a_failed_compaction_does_not_hide_a_lost_turn(model, workspace, home, lost):
    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha")
        before = thread_file(home).read_bytes()
        await host.session("s").run("bravo")
        await failed_to_compact(model, host.session("s"))
    if lost:
        thread_file(home).write_bytes(before)
    state, told = await next_turn(model, workspace)
    assert (state, "re bravo" in told) == ("rebuilt" if lost else "resumed", True)


@pytest.mark.parametrize("ending", [interrupted, compacted])
async def test_the_late_exit_of_a_stale_child_loses_nothing(model, workspace, ending):
    async with real_host(model, workspace) as stale:
        await stale.session("s").run("alpha")
        async with real_host(model, workspace) as host:
            await host.session("s").run("delta")
            await ending(model, host.session("s"))
    assert "bravo" in (await next_turn(model, workspace))[1]


@pytest.mark.parametrize("damage", ["removed", "cut short"])
async def test_a_gap_that_later_turns_wrote_past_is_found(model, workspace, home, damage):
    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha")
        file = thread_file(home)
        before = file.read_bytes()
        await host.session("s").run("bravo")
        file.unlink() if damage == "removed" else file.write_bytes(before + b'{"parentUu')
        await host.session("s").run("delta")
    _, told = await next_turn(model, workspace)
    assert [told.count(f"re {word}") for word in ("alpha", "bravo", "delta")] == [1, 1, 1]


async def test_a_child_that_is_killed_before_it_reads_the_prompt(model, workspace):
    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha")
        [child] = real_children()
        child.suspend()
        turn = await host.session("s").start("bravo")
        assert await turn.steer("delta")
        child.kill()
        with pytest.raises(errors.CrashedError):
            await turn.wait()
    state, told = await next_turn(model, workspace)
    assert (state, "bravo" in told, "delta" in told) == ("rebuilt", True, True)


async def test_a_child_that_is_killed_during_a_call(model, workspace):
    @tool
    async def refund() -> str:
        """Refund the order."""
        real_children()[0].kill()
        await anyio.sleep_forever()

    model.script(call("refund"))
    async with real_host(model, workspace, tools=[refund]) as host:
        with pytest.raises(errors.CrashedError):
            await host.session("s").run("alpha")
    state, told = await next_turn(model, workspace)
    assert (state, "refund" in told) == ("rebuilt", True)


async def test_a_steer_that_an_interrupt_withdrew_still_reaches_the_model(model, workspace):
    model.script(wait(gate := Gate()), say("never"))
    async with real_host(model, workspace) as host, host.session("s").stream("alpha") as turn:
        await gate.reached()
        assert await turn.steer("bravo")
    gate.open()
    assert "bravo" in (await next_turn(model, workspace))[1]


async def test_a_compaction_holds_for_turns_with_tools_of_their_own(model, workspace):
    async with real_host(model, workspace) as host:
        for prompt in ("alpha", "delta"):
            await host.session("s").run(prompt, tools=[weather])
        model.script(say("<summary>Two greetings.</summary>"))
        await host.session("s").compact()
        await host.session("s").run("gamma", tools=[weather])
    state, told = await next_turn(model, workspace, tools=[weather])
    assert (state, "Two greetings." in told, "alpha" in told) == ("resumed", True, False)
