"""Commands that a turn leaves running, such as a dev server, and what ends them."""

import signal
from contextlib import suppress

import pytest

from codex.support import (
    ON_EACH_RELEASE,
    ON_ONE_RELEASE,
    ON_SCRIPT_MODELS,
    answering,
    events_of,
    frozen,
    hooking,
    requests_in,
    sleepers,
    until,
)
from harness_codex import _attempt
from harness_codex._connection import CodexConnection
from harness_host import errors, tool
from harness_host.testing import Gate, call, fail, say, shell, usage, wait
from processes import send_to_all

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SERVING = {"cmd": "exec sleep 654", "login": False, "yield_time_ms": 250}
SERVER = call("exec_command", SERVING)
IDLING = call("exec", "yield_control(); await new Promise((go) => setTimeout(go, 1e6))")
DETACHED = call("exec_command", cmd="setsid sleep 654 >/dev/null 2>&1 & sleep 0.2", login=False)


async def start_server(session, model, command=SERVER, **options):
    model.script(command, say("Started."))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_attempt, "_LATE_END_SECONDS", 0)  # No server ends, so this only saves time.
        assert (await session.run("start", **options)).text == "Started."
    await until(sleepers)
    return sleepers()


async def servers_seen_by(session, model, **options):
    """Those that are running when a further turn's model is called."""
    model.script(wait(gate := Gate()), say("ok"))
    turn = await session.start("more", **options)
    await gate.reached()
    running = sleepers()
    gate.open()
    assert (await turn.wait()).text == "ok"
    return running


async def test_a_server_survives_between_messages(open_host, model, home):
    async with open_host(access="full", record=home / "record") as host:
        session = host.session("s")
        server = await start_server(session, model)
        model.script(shell("echo checked"), say("Checked."), fail(400))
        await session.run("check")
        with pytest.raises(errors.ModelError) as raised:
            await session.run("refused")
        assert await servers_seen_by(session, model) == server
        started, checked = (entry for entry in await session.transcript() if entry.call)
    assert (started.status, "in the background" in started.text) == ("unknown", True)
    assert checked.status == "completed"
    assert raised.value.result.replay_safe
    assert not requests_in(home / "record", "thread/resume")
    assert not sleepers()


@ON_EACH_RELEASE
async def test_a_turn_with_other_rights_finds_the_servers_gone(open_host, model, home):
    @tool
    def lookup() -> str:
        """Look it up."""

    wide = {"access": "full", "env": {"TOKEN": "one"}}
    async with open_host() as host:
        for command, change in [
            (SERVER, {"access": "read-only"}),
            (DETACHED, {"workspace": home}),
            (SERVER, {"env": {}}),
            (SERVER, {"access": "read-only", "tools": [lookup]}),  # This runs on a new thread.
        ]:
            await start_server(session := host.session("s"), model, command, **wide)
            assert await servers_seen_by(session, model, **wide | change) == [], change


@ON_ONE_RELEASE
async def test_a_turn_on_another_child_finds_the_server_gone(open_host, model):
    async with open_host(access="full") as host:
        await start_server(session := host.session("s"), model)
        assert await servers_seen_by(session, model, max_tool_calls=1) == []


@ON_EACH_RELEASE
async def test_a_server_ends_when_another_process_takes_its_session(open_host, model):
    async with open_host(access="full") as holder, open_host(access="read-only") as other:
        server = await start_server(holder.session("s"), model)
        await other.session("unrelated").run("hello")
        assert await servers_seen_by(holder.session("s"), model) == server
        await other.session("s").run("more")
        await until(lambda: not sleepers())


@ON_ONE_RELEASE
@pytest.mark.parametrize("end", ["reset", "delete"])
async def test_a_server_ends_with_its_conversation(open_host, model, end):
    async with open_host(access="full") as host:
        await start_server(host.session("s"), model)
        await getattr(host.session("s"), end)()
        await until(lambda: not sleepers())


@ON_ONE_RELEASE
async def test_a_server_ends_when_its_thread_has_been_idle_for_long(open_host, model):
    async with open_host(access="full", harness={"idleSeconds": 1}) as host:
        model.script(wait(gate := Gate()), say("done"))
        busy = await host.session("busy").start("go")  # So the child itself is never idle.
        await gate.reached()
        model.script(SERVER, wait(answer := Gate()), say("Started."))
        turn = await host.session("s").start("start")
        await until(sleepers)
        answer.open()
        await turn.wait()
        await until(lambda: not sleepers())
        gate.open()
        assert (await busy.wait()).text == "done"


@ON_ONE_RELEASE
@pytest.mark.parametrize("case", ["one-off", "own-temp", "approved", "failed"])
async def test_a_command_that_may_not_go_on_ends_with_its_turn(open_host, model, case):
    leaving = {"sandbox_permissions": "require_escalated", "justification": "It needs a port."}
    command = call("exec_command", SERVING | leaving) if case == "approved" else SERVER
    model.script(command, wait(gate := Gate()), fail(400) if case == "failed" else say("Started."))
    async with open_host(access="workspace-write", approve=answering(True)) as host:
        runner = host if case == "one-off" else host.session("s")
        with suppress(errors.ModelError):
            async with runner.stream("go", os_sandbox=case == "own-temp") as turn:
                await until(sleepers)
                gate.open()
                await turn.wait()
        assert turn.result.status == ("failed" if case == "failed" else "completed")
        with frozen():  # So that unloading the thread cannot be what ends it.
            await until(lambda: not sleepers())


@ON_ONE_RELEASE
async def test_a_detached_command_ends_wherever_another_would(open_host, model, home):
    async with open_host(access="full") as host:
        model.script(DETACHED, say("Started."), DETACHED, fail(400), DETACHED, say("Started."))
        await host.run("one-off")
        await until(lambda: not sleepers())
        with pytest.raises(errors.ModelError):
            await host.session("s").run("failing")
        await until(lambda: not sleepers())
        (home / "state/harnesses/codex/holders").touch()  # So no thread can stay loaded.
        await host.session("s").run("completing")
        await until(lambda: not sleepers())


@ON_EACH_RELEASE
async def test_a_turn_that_fails_after_a_tool_ends_an_earlier_server(open_host, model):
    async with open_host(access="full") as host:
        await start_server(session := host.session("s"), model)
        model.script(shell("true"), fail(400))
        with pytest.raises(errors.ModelError):
            await session.run("go on")
        await until(lambda: not sleepers())


@ON_ONE_RELEASE
async def test_an_earlier_turns_commands_do_not_prevent_a_fallback(open_host, model):
    models = {"primary": "local/a", "fallbacks": ["local/b"]}
    async with open_host(config={"agents": {"defaults": {"model": models}}}, access="full") as host:
        await start_server(session := host.session("s"), model)
        model.script(default=lambda r: fail(429, retry_after=600) if r.model == "a" else say("B."))
        assert (await session.run("go on")).text == "B."


@ON_ONE_RELEASE
async def test_a_servers_output_is_no_news_of_a_later_turn(open_host, model, monkeypatch):
    def lose_the_end(connection, method, params):
        if method != "turn/completed":
            hear(connection, method, params)

    hear = CodexConnection.on_notification
    chatty = SERVING | {"cmd": "sleep 654 & while sleep 0.02; do echo tick; done"}
    async with open_host(access="full", harness={"probeSeconds": 0.5}) as host:
        await start_server(session := host.session("s"), model, call("exec_command", chatty))
        monkeypatch.setattr(CodexConnection, "on_notification", lose_the_end)
        seen = await events_of(session, timeout=20)
    assert seen[-1].result.status == "completed"
    assert "tick" not in str(seen)


@ON_EACH_RELEASE
@pytest.mark.parametrize("end", ["reset", "close"])
async def test_a_sandboxed_server_leaves_no_mount_points(open_host, model, workspace, end):
    async with open_host(access="workspace-write") as host:
        server = await start_server(host.session("s"), model)
        assert await servers_seen_by(host.session("s"), model) == server
        if end == "reset":
            await host.session("s").reset()
            assert list(workspace.iterdir()) == []
    assert list(workspace.iterdir()) == []


@ON_EACH_RELEASE
async def test_typing_into_an_earlier_command_is_no_new_call_and_is_not_safe_to_replay(
    open_host, model
):
    async with open_host(access="full", plugins=[hooking("before_tool_call", print)]) as host:
        server = await start_server(session := host.session("s"), model)
        id = int(model.requests[-1].tool_results[-1].split("session ID ")[1].split()[0])
        model.script(call("write_stdin", session_id=id, chars=""), fail(400))
        send_to_all(server, signal.SIGKILL)
        with pytest.raises(errors.ModelError) as raised:
            await session.run("look at it")
        statuses = [entry.status for entry in await session.transcript() if entry.call]
    assert "exited" in model.requests[-1].tool_results[-1]
    assert (raised.value.result.replay_safe, statuses) == (False, ["unknown"])


@ON_SCRIPT_MODELS
async def test_a_script_that_has_yielded_does_not_outlive_a_completed_turn(open_host, model, home):
    async with open_host(access="full", record=home / "record") as host:
        model.script(call("exec", "text(1)"), call("exec", "throw 1"), say("One."))
        await host.session("s").run("one")
        model.script(IDLING, say("Two."))
        await host.session("s").run("two")
        assert not requests_in(home / "record", "thread/resume")
        await host.session("s").run("three")
    assert len(requests_in(home / "record", "thread/unsubscribe")) == 1


@ON_SCRIPT_MODELS
async def test_a_script_is_found_although_the_provider_counts_no_tokens(open_host, model, home):
    async with open_host(access="full", record=home / "record") as host:
        model.script(usage(0, 0), say("One."), usage(0, 0), IDLING, usage(0, 0), say("Two."))
        await host.session("s").run("one")
        assert (await host.session("s").run("two")).usage.total_tokens is None
        await host.session("s").run("three")
    assert len(requests_in(home / "record", "thread/unsubscribe")) == 1


@ON_SCRIPT_MODELS
async def test_a_command_that_a_script_never_awaited_is_on_record_or_dead(open_host, model):
    starting = "tools.exec_command({cmd: 'exec sleep 654', login: false})"
    async with open_host(access="full") as host:
        for pause in (0, 30, 100):
            script = f"{starting}; await new Promise((go) => setTimeout(go, {pause}))"
            model.script(call("exec", script), say("Done."))
            await (session := host.session(f"s{pause}")).run("go")
            running = await servers_seen_by(session, model)
            assert len(running) <= sum(bool(entry.call) for entry in await session.transcript())
            await session.reset()
