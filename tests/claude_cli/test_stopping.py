"""Nothing of a turn on the real CLI acts after its end, and its record says what ran."""

import anyio
import psutil
import pytest

from claude_cli.support import StandIn, eventually, real_children, real_host, until
from harness_host import events
from harness_host.testing import ScriptedModel, say, shell, together, usage
from harness_protocol import Manifest, Plugin

pytestmark = pytest.mark.anyio


async def statuses(session):
    return [entry.status for entry in await session.transcript() if entry.call]


@pytest.mark.natives
@pytest.mark.parametrize("wakes", [True, False])
async def test_a_slow_child_runs_nothing_of_an_interrupted_turn(workspace, wakes):
    def reply(request):
        return [shell("touch late"), say("ran")] if request.prompt == "late" else say("ok")

    with ScriptedModel(default=reply) as model:
        async with real_host(model, workspace, access="full") as host:
            session = host.session("s")
            await session.run("first")
            [child] = real_children()
            child.suspend()
            turn = await session.start("late")
            assert await turn.steer("late")  # So the prompt is in the pipe.
            async with anyio.create_task_group() as group:
                group.start_soon(turn.interrupt)
                await anyio.wait_all_tasks_blocked()
                if wakes:
                    child.resume()
            assert (await turn.wait()).status == "interrupted"
            assert not child.is_running()
            assert (await session.run("next")).text == "ok"
    assert list(workspace.iterdir()) == []
    assert "late" in str(model.requests[-1].texts)


@pytest.mark.natives
@pytest.mark.parametrize("waits_for", ["approval", "policy"])
async def test_calls_that_are_stopped_while_they_wait_are_denied(workspace, waits_for):
    async def never(request):
        waiting.set()
        await anyio.sleep_forever()

    waiting = anyio.Event()
    guard = Plugin("guard", Manifest(), lambda api: api.register_hook("before_tool_call", never))
    options = {"approve": never} if waits_for == "approval" else {"plugins": [guard]}
    with ScriptedModel(usage(500, 5), together(shell("touch a"), shell("touch b"))) as model:
        async with real_host(model, workspace, **options) as host:
            async with host.session("s").stream("go") as turn:
                await until(turn, events.Usage)
                await waiting.wait()
            assert await statuses(host.session("s")) == ["denied", "denied"]
    assert (turn.result.usage.input_tokens, turn.result.usage.output_tokens) == (500, 5)


@pytest.mark.natives
async def test_an_interrupted_command_is_unknown_and_its_model_calls_are_counted(workspace):
    steps = usage(500, 5), shell("true"), usage(700, 7), shell("touch begun; sleep 600")
    with ScriptedModel(*steps) as model:
        async with real_host(model, workspace, access="full") as host:
            async with host.session("s").stream("go") as turn:
                await eventually((workspace / "begun").exists)
            assert await statuses(host.session("s")) == ["completed", "unknown"]
    assert (turn.result.usage.input_tokens, turn.result.usage.output_tokens) == (1200, 12)


@pytest.mark.natives
async def test_a_completed_turns_background_command_ends_with_the_child(workspace):
    with ScriptedModel(
        shell("setsid sleep 600 >/dev/null 2>&1 & echo $! >pid"), say("ok")
    ) as model:
        async with real_host(model, workspace, access="full") as host:
            await host.session("s").run("go")
            pid = int((workspace / "pid").read_text())
            assert psutil.pid_exists(pid)
            await host.session("s").reset()
            assert not psutil.pid_exists(pid)


@pytest.mark.slow
async def test_a_start_that_was_cancelled_is_not_used_by_the_next_turn(home):
    cli = StandIn("login=1", f"mute_if={home / 'mute'}", requestTimeoutSeconds=5)
    async with cli.host() as host:
        await host.session("s").run("first")
        (home / "mute").touch()
        async with host.session("s").stream("second", instructions="Be brief."):
            await eventually(lambda: len(cli.logged("pid")) == 2)
        (home / "mute").unlink()
        assert (await host.session("s").run("third")).text.endswith("third")


@pytest.mark.slow
async def test_a_start_may_take_longer_on_a_loaded_machine(monkeypatch):
    monkeypatch.setattr("os.getloadavg", lambda: (10_000, 0, 0))
    async with StandIn("login=1", "start_seconds=1", requestTimeoutSeconds=0.5).host() as host:
        assert (await host.run("hello")).text == "hello"
