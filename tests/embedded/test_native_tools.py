import errno
import os

import psutil
import pytest

from embedded.support import PNG, configured, statuses, wait_gone
from harness_host import Host, events
from harness_host.testing import ScriptedModel, call, patch, say, shell, together
from harness_protocol import Manifest, Plugin
from harness_protocol.hooks import ToolDecision

pytestmark = pytest.mark.anyio


async def test_write_edit_and_read_keep_their_order(use, workspace):
    edit = call("edit", path="a/b.txt", old_text="one\ntwo", new_text="1\n2")
    _, request = await use(
        together(patch("a/b.txt", "one\r\ntwo\r\n"), edit, call("read", path="a/b.txt"))
    )
    assert (workspace / "a/b.txt").read_bytes() == b"1\r\n2\r\n"
    assert request.tool_results[-1] == "1\r\n2\r\n"


async def test_an_ambiguous_edit_changes_nothing(use, workspace):
    (workspace / "f").write_text("a a")
    [finished], _ = await use(call("edit", path="f", old_text="a", new_text="b"))
    assert (finished.status, (workspace / "f").read_text()) == ("failed", "a a")
    assert "2 times" in finished.output


async def test_read_pages_lists_and_shows(use, workspace):
    (workspace / "f").write_text("1\n2\n3\n4\n")
    (workspace / "i.png").write_bytes(PNG)
    (workspace / "d").mkdir()
    reads = [call("read", path="f", offset=2, limit=2), call("read", path=".")]
    finished, request = await use(*reads, call("read", path="i.png"), access="read-only")
    assert finished[0].output == "2\n3\n[4 lines in all; go on with offset 4]"
    assert finished[1].output.split() == ["d/", "f", "i.png"]
    assert len(request.images) == 1


async def test_what_cannot_be_read_is_a_failed_call(use, workspace):
    os.mkfifo(workspace / "pipe")
    (workspace / "binary").write_bytes(b"\0\1")
    (workspace / "loop").symlink_to("loop")
    paths = ["missing", "pipe", "binary", "loop", "nul\0"]
    finished, _ = await use(together(*(call("read", path=path) for path in paths), call("read")))
    assert statuses(finished) == ["failed"] * 6


@pytest.mark.parametrize("access", ["workspace-write", "full"])
async def test_files_stay_in_the_workspace(use, workspace, home, access):
    outside = home / "workspace-next-door"
    outside.mkdir()
    (outside / "note").write_text("private")
    (workspace / "link").symlink_to(outside)
    (workspace / "dangling").symlink_to(outside / "new")
    paths = [f"../{outside.name}/note", str(outside / "note"), "link/note", "dangling"]
    calls = [step for path in paths for step in (call("read", path=path), patch(path, "x"))]
    finished, _ = await use(together(*calls), access=access)
    assert statuses(finished) == ["denied"] * 8
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("note", "private")]


async def test_a_symlink_loop_does_not_hide_a_link_out_of_the_workspace(use, workspace, home):
    (outside := home / "next-door").mkdir()
    (outside / "note").write_text("private")
    (workspace / "link").symlink_to(outside)
    (workspace / "loop").symlink_to("loop")
    steps = [call("read", path="loop/../link/note"), patch("loop/../link/new", "x")]
    finished, request = await use(*steps)
    assert "completed" not in statuses(finished)
    assert "private" not in request.tool_results
    assert os.listdir(outside) == ["note"]


async def test_a_write_keeps_the_mode_and_inner_links_but_spares_a_hard_link(use, workspace, home):
    (outside := home / "note").write_text("old")
    outside.chmod(0o750)
    (workspace / "hard").hardlink_to(outside)
    (workspace / "soft").symlink_to("hard")
    await use(patch("soft", "new"))
    assert (outside.read_text(), (workspace / "hard").read_text()) == ("old", "new")
    assert (workspace / "hard").stat().st_mode == outside.stat().st_mode
    assert sorted((p.name, p.is_symlink()) for p in workspace.iterdir()) == [
        ("hard", False),
        ("soft", True),
    ]


async def test_a_full_disk_leaves_the_file_as_it_was(use, workspace, monkeypatch):
    def run_out(descriptor, mode):
        raise OSError(errno.ENOSPC, "No space left on device")

    (workspace / "f").write_text("old")
    monkeypatch.setattr(os, "fchmod", run_out)
    [finished], _ = await use(call("edit", path="f", old_text="old", new_text="new"))
    assert "No space left" in finished.output
    assert [(path.name, path.read_text()) for path in workspace.iterdir()] == [("f", "old")]


async def test_an_image_is_known_by_its_content(use, workspace):
    (workspace / "pointer.png").write_text("stored elsewhere")
    (workspace / "misnamed.jpg").write_bytes(PNG)
    _, request = await use(call("read", path="pointer.png"), call("read", path="misnamed.jpg"))
    assert request.tool_results[0] == "stored elsewhere"
    assert str(request.body).count("data:image/") == str(request.body).count("data:image/png") == 1


async def test_git_is_writable_only_with_full_access(use):
    assert statuses((await use(patch(".git/config", "x")))[0]) == ["denied"]
    assert statuses((await use(patch(".git/config", "x"), access="full"))[0]) == ["completed"]


async def test_read_only_neither_offers_nor_runs_a_write(use, workspace):
    finished, request = await use(patch("f", "x"), access="read-only")
    assert list(request.tools) == ["read", "exec", "update_plan"]
    assert (statuses(finished), list(workspace.iterdir())) == (["denied"], [])


async def test_a_denied_tool_is_neither_offered_nor_run(use, workspace):
    steps = [shell("touch f"), patch("g", "x")]
    finished, request = await use(*steps, access="full", rules={"deny": ["exec", "write"]})
    assert list(request.tools) == ["read", "update_plan"]
    assert (statuses(finished), list(workspace.iterdir())) == (["denied"] * 2, [])


async def test_hooks_see_native_calls_under_the_common_names(workspace):
    names = []

    def block(event):
        names.append(event.call.name)
        return ToolDecision(block=True, reason="not today")

    plugin = Plugin("guard", Manifest(), lambda api: api.register_hook("before_tool_call", block))
    with ScriptedModel(patch("f", "x"), shell("touch g"), call("read", path="."), say("ok")) as m:
        async with Host(configured(m), plugins=[plugin]) as host:
            await host.run("Go", workspace=workspace, access="full")
    assert names == ["apply_patch", "exec", "read"]
    assert (m.requests[-1].tool_results, list(workspace.iterdir())) == (["not today"] * 3, [])


async def test_exec_needs_approval_unless_access_is_full(use, workspace):
    async def approve(request):
        return request.command == "touch approved"

    await use(shell("touch unasked"))
    await use(shell("touch approved"), shell("touch refused"), approve=approve)
    await use(shell("touch full"), access="full")
    assert sorted(path.name for path in workspace.iterdir()) == ["approved", "full"]


async def test_exec_reports_both_streams_and_the_exit_code(use):
    [finished], _ = await use(shell("echo a; echo b >&2; cat; echo c; exit 3"), access="full")
    assert (finished.status, finished.exit_code) == ("failed", 3)
    assert finished.output.split("\n")[:3] == ["a", "b", "c"]


async def test_exec_sees_no_key(use, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    [finished], _ = await use(shell("env"), access="full")
    assert "PATH=" in finished.output
    assert "OPENAI_API_KEY" not in finished.output


async def test_exec_is_bounded_in_time_and_output(use):
    [finished], _ = await use(call("exec", command="yes", timeout=1), access="full")
    assert finished.output.endswith("[killed after 1 s]")
    assert "characters left out" in finished.output
    assert len(finished.output) < 41_000


async def test_exec_leaves_no_background_process(use):
    [finished], _ = await use(shell("setsid sleep 60 & echo $!"), access="full")
    assert not psutil.pid_exists(int(finished.output))


async def test_an_interrupt_kills_the_command(workspace):
    with ScriptedModel(shell("echo $$; sleep 60")) as model:
        async with Host(configured(model), workspace=workspace, access="full") as host:
            async with host.stream("Go") as turn:
                async for event in turn:
                    if isinstance(event, events.ToolOutput):
                        process = psutil.Process(int(event.text))
                        await turn.interrupt()
            assert (turn.result.status, turn.result.replay_safe) == ("interrupted", False)
            await wait_gone(process)
