"""After a reset or a delete, the real CLI's files hold none of the session's text."""

import json
import shutil
import sqlite3

import anyio
import pytest

from claude_cli.support import eventually, real_children, real_host, thread_files
from disk import files_in, files_with
from harness_claude import ClaudeHarness
from harness_host import Media, errors, tool
from harness_host.testing import Gate, ScriptedModel, call, say, shell, wait
from harness_protocol import HarnessContext, HarnessSettings, open_tasks

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@tool
def refund() -> str:
    """Refund an order."""
    raise ValueError("no order of PRIVATE")


@pytest.fixture(autouse=True)
def scratch_temp(home, monkeypatch):
    (home / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(home / "tmp"))


def holders(home):
    return [path for path in files_with("PRIVATE", home) if "sessions.db" not in path.name]


async def test_a_delete_erases_every_thread_and_every_other_file(home, workspace):
    image = Media(b"\x89PNG\r\n\x1a\nPRIVATE", "image/png")
    steps = shell("yes PRIVATE | head -c 300000"), call("refund"), say("ok")
    with ScriptedModel(*steps) as model:
        async with real_host(model, workspace, access="full", tools=[refund]) as host:
            await host.session("s").run("PRIVATE", images=[image])
            await host.session("other").run("KEPT")
        for file in thread_files(home):
            if b"PRIVATE" in file.read_bytes():
                file.write_text('{"PRIVATE')
        async with real_host(model, workspace) as host:
            assert (await host.session("s").run("again")).thread == "rebuilt"
            assert len(holders(home)) > 3
            await host.session("s").delete()
            assert holders(home) == []
            assert (await host.session("other").run("again")).thread == "resumed"
    assert holders(home) == []


async def test_many_deletes_at_once_do_not_wait_for_a_full_pool(home, workspace):
    gate = Gate()
    with ScriptedModel() as model:
        async with real_host(model, workspace, {"maxChildren": 1}) as host:
            for key in "abc":
                await host.session(key).run("PRIVATE")
            model.script(wait(gate), say("undisturbed"))
            busy = await host.session("busy").start("go")
            await gate.reached()
            async with anyio.create_task_group() as group:
                for key in "abc":
                    group.start_soon(host.session(key).delete)
            assert holders(home) == []
            gate.open()
            assert (await busy.wait()).text == "undisturbed"


async def test_the_child_of_another_host_does_not_bring_the_text_back(home, workspace):
    with ScriptedModel(call("refund"), say("ok")) as model:
        async with real_host(model, workspace, tools=[refund]) as idle:
            await idle.session("s").run("PRIVATE")
            async with real_host(model, workspace) as host:
                await host.session("s").delete()
    assert files_in(home / "state", "*.jsonl") == holders(home) == []


async def test_a_one_off_turn_leaves_nothing(home, workspace):
    with ScriptedModel(shell("yes PRIVATE | head -c 300000"), call("refund"), say("ok")) as model:
        async with real_host(model, workspace, access="full", tools=[refund]) as host:
            await host.run("go")
            await eventually(lambda: not real_children())
    assert holders(home) == []


@pytest.mark.parametrize("cache", [None, "/some where"])
async def test_commands_keep_the_users_cache_folder(workspace, monkeypatch, cache):
    if cache:
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
    with ScriptedModel(shell('echo "<$XDG_CACHE_HOME>"'), say("ok")) as model:
        async with real_host(model, workspace, access="full") as host:
            await host.run("go")
    assert f"<{cache or ''}>" in model.requests[-1].tool_results[0]


async def test_a_reset_that_cannot_erase_says_so_and_can_be_repeated(home):
    (home / "threads").symlink_to("threads")
    harness = ClaudeHarness(HarnessSettings())
    async with open_tasks() as tasks:
        await harness.open(HarnessContext(state_dir=home, tasks=tasks))
        with pytest.raises(errors.StorageError, match="cannot erase"):
            await harness.reset("s", None)
        (home / "threads").unlink()
        await harness.reset("s", None)


@pytest.mark.parametrize("resumed_first", [True, False])
async def test_a_thread_in_the_shared_home_is_resumed_and_erased(home, workspace, resumed_first):
    own = home / "state" / "harnesses" / "claude-cli"
    with ScriptedModel() as model:
        async with real_host(model, workspace) as host:
            await host.session("s").run("PRIVATE")
        [folder] = own.glob("threads/*/*")
        tip = json.loads((folder / "receipt.json").read_text())["tip"]
        (folder / "home").rename(own / "home")
        shutil.rmtree(own / "threads")
        with sqlite3.connect(home / "state" / "sessions.db") as db:
            change = "json_set(body, '$.binding.data', json_object('tip', ?))"
            db.execute(f"UPDATE bindings SET body = {change}", [tip])
        db.close()
        async with real_host(model, workspace) as host:
            if resumed_first:
                assert (await host.session("s").run("again")).thread == "resumed"
                assert model.requests[-1].texts == ["PRIVATE", "ok", "again"]
            await host.session("s").delete()
    assert holders(home) == []
