"""A child of the real CLI is replaced when something that it was started from changes."""

import shlex
import shutil

import pytest

import programs
from claude_cli.support import real_children
from harness_host import errors
from harness_host.testing import Gate, say, shell, think, wait

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.mark.parametrize("account", ["login", "key"])
async def test_the_clis_own_writes_restart_nothing(desk, account):
    desk.log_in("ada") if account == "login" else desk.export(ANTHROPIC_API_KEY="sk-first")
    desk.export(ANTHROPIC_BASE_URL=None)
    desk.configure(permissions={"deny": ["WebFetch"]}, env={"ANTHROPIC_BASE_URL": "URL"})
    desk.model.script(default=[shell("touch a"), say("ok")])
    async with desk.host(access="full") as host:
        await host.session("s").run("one")
        [first] = real_children()
        await host.session("other").run("two")
        desk.run_alone()
        await host.session("s").run("three")
        assert first in real_children()


async def test_a_session_goes_on_through_logins_logouts_and_keys(desk):
    desk.export(ANTHROPIC_BASE_URL=None)
    desk.configure(env={"ANTHROPIC_BASE_URL": "URL"})
    desk.model.script(default=[think("hm"), say("ok")])
    async with desk.host() as host:
        session = host.session("s")

        async def turn(prompt):
            return (await session.run(prompt)).thread, *desk.sent.values()

        desk.log_in("ada")
        await turn("my name is Ada")
        desk.log_in("bob")
        assert await turn("two") == ("resumed", "Bearer sk-ant-oat01-bob")
        # Releases that pass the handshake, such as 2.1.337, do not have this flag.
        assert "--allow-account-switch" not in real_children()[0].cmdline()
        desk.log_out()
        with pytest.raises(errors.AuthError, match="not logged in"):
            await turn("three")
        desk.log_in("eve")
        assert await turn("four") == ("resumed", "Bearer sk-ant-oat01-eve")
        desk.export(ANTHROPIC_API_KEY="sk-first")
        assert await turn("five") == ("rebuilt", "sk-first")
        desk.export(ANTHROPIC_API_KEY="sk-second")
        assert await turn("six") == ("resumed", "sk-second")
        desk.export(ANTHROPIC_API_KEY=None)
        assert await turn("seven") == ("rebuilt", "Bearer sk-ant-oat01-eve")
    assert "my name is Ada" in str(desk.model.requests[-1].texts)


async def test_a_changed_helper_script_is_run_again(desk, home):
    desk.configure(apiKeyHelper="sh ~/key.sh")
    desk.export(MY_KEY="sk-first")
    async with desk.host() as host:
        for script, key in (("echo $MY_KEY", "sk-first"), ("echo sk-second", "sk-second")):
            (home / "key.sh").write_text(script)
            await host.session("s").run("go")
            assert desk.sent["x-api-key"] == key


async def test_new_settings_leave_a_running_turn_alone_and_bind_the_next(desk, workspace):
    gate = Gate()
    desk.model.script(wait(gate), shell("touch a"), say("ok"), shell("touch b"), say("ok"))
    async with desk.host(access="full") as host:
        turn = await host.session("s").start("one")
        await gate.reached()
        desk.configure(permissions={"deny": ["Bash(touch:*)"]})
        gate.open()
        assert (await turn.wait()).text == "ok"
        assert (await host.session("s").run("two")).thread == "resumed"
    assert [path.name for path in workspace.iterdir()] == ["a"]


async def test_a_replaced_program_is_started_once_the_old_one_is_gone(desk, home):
    program, log = home / "claude", home / "starts"
    async with desk.host(desk.config({"command": [str(program)]}, apiKey="sk-a")) as host:
        for release in ("old", "newer"):
            program.unlink(missing_ok=True)
            start = shlex.join(programs.claude())
            program.write_text(f'#!/bin/sh\necho {release} >> {log}\nexec {start} "$@"\n')
            program.chmod(0o700)
            result = await host.session("s").run("go")
        assert len(real_children()) == 1
    assert (log.read_text().split(), result.thread) == (["old", "newer"], "resumed")


async def test_a_workspace_that_was_made_anew_is_worked_in(desk, workspace):
    desk.model.script(default=[shell("touch made"), say("ok")])
    async with desk.host(access="full") as host:
        await host.session("s").run("one")
        shutil.rmtree(workspace)
        workspace.mkdir()
        assert (await host.session("s").run("two")).thread == "resumed"
    assert (workspace / "made").exists()


@pytest.mark.parametrize("lost", ["", "*/*/home", "*/*/shell.sh"])
async def test_a_deleted_private_folder_loses_no_history_and_exposes_no_token(desk, home, lost):
    desk.export(ANTHROPIC_AUTH_TOKEN="secret-token")
    desk.model.script(say("ok"), shell("env"), say("ok"))
    async with desk.host(access="full") as host:
        await host.session("s").run("my name is Ada")
        [first], [path] = real_children(), home.glob(f"state/harnesses/claude-cli/threads/{lost}")
        path.rename(home / "trash")
        await host.session("s").run("two")
        assert first not in real_children()
    assert "my name is Ada" in str(desk.model.requests[-1].texts)
    assert "secret-token" not in desk.model.requests[-1].tool_results[-1]
