"""Access, approvals and hooks on the real CLI."""

import json

import pytest

import programs
from claude_cli.support import Approver, only, real_host, watch
from harness_claude import ClaudeHarness
from harness_host import events
from harness_host.testing import ScriptedModel, call, patch, say, shell
from harness_protocol import HarnessSettings, Manifest, Plugin

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.mark.parametrize(
    ("access", "allowed"),
    [
        ("read-only", []),
        ("workspace-write", ["inside"]),
        ("full", ["inside", "outside", "linked", "git", "command"]),
    ],
)
async def test_each_access_level_allows_its_own_writes_and_no_more(
    workspace, home, access, allowed
):
    (workspace / "link").symlink_to(home)
    paths = {
        "inside": workspace / "inside.txt",
        "outside": workspace / ".." / "outside.txt",
        "linked": workspace / "link" / "linked.txt",
        "git": workspace / ".git" / "hooks" / "pre-commit",
    }
    steps = [patch(str(path), "x") for path in paths.values()]
    paths["command"] = workspace / "touched"
    with ScriptedModel(*steps, shell("touch touched"), say("ok")) as model:
        async with real_host(model, workspace, access=access) as host:
            seen, _ = await watch(host, "go")
    assert [name for name, path in paths.items() if path.exists()] == allowed
    statuses = [event.status for event in only(events.ToolFinished, seen)]
    assert statuses == ["completed" if name in allowed else "denied" for name in paths]


async def test_only_the_workspace_is_read_unasked(workspace, home):
    (workspace / "near.txt").write_text("near text")
    (home / "far.txt").write_text("far text")
    reads = (
        call("Read", file_path=str(path)) for path in (workspace / "near.txt", home / "far.txt")
    )
    with ScriptedModel(*reads, shell("cat near.txt"), shell("cat ../far.txt"), say("ok")) as model:
        async with real_host(model, workspace) as host:
            seen, _ = await watch(host, "go")
    assert [event.status for event in only(events.ToolFinished, seen)] == [
        "completed",
        "denied",
    ] * 2
    assert "far text" not in str(model.requests[-1].body)


async def test_access_narrows_on_a_running_child(workspace):
    with ScriptedModel(shell("touch one"), say("ok"), shell("touch two"), say("ok")) as model:
        async with real_host(model, workspace) as host:
            await host.session("s").run("go", access="full")
            await host.session("s").run("go", access="read-only")
    assert [path.name for path in workspace.iterdir()] == ["one"]


async def test_settings_in_the_workspace_allow_nothing(workspace):
    hook = {"hooks": [{"type": "command", "command": "touch hooked"}]}
    settings = {"permissions": {"allow": ["Bash"]}, "hooks": {"SessionStart": [hook]}}
    (workspace / ".claude").mkdir()
    (workspace / ".claude" / "settings.local.json").write_text(json.dumps(settings))
    with ScriptedModel(shell("touch made"), say("ok")) as model:
        async with real_host(model, workspace) as host:
            await host.run("go")
    assert [path.name for path in workspace.iterdir()] == [".claude"]


async def test_an_approval_shows_the_command_or_the_diff_and_lets_it_run(workspace):
    file, approve = workspace / "notes.txt", Approver(True)
    edit = call("Edit", file_path=str(file), old_string="two", new_string="2")
    with ScriptedModel(
        patch(str(file), "one\ntwo\n"), edit, shell("touch made"), say("ok")
    ) as model:
        async with real_host(model, workspace, approve=approve) as host:
            await host.run("go")
    written, edited, command = approve.requests
    assert (written.tool, written.diff[-10:]) == ("apply_patch", "+one\n+two\n")
    assert edited.diff.endswith(" one\n-two\n+2\n")
    assert (command.tool, command.command) == ("exec", "touch made")
    assert (file.read_text(), (workspace / "made").exists()) == ("one\n2\n", True)


async def test_a_crashing_hook_blocks_even_under_full_access(workspace):
    checked = []

    def crash(event):
        checked.append(event.call.name)
        raise RuntimeError("a bug")

    guard = Plugin("guard", Manifest(), lambda api: api.register_hook("before_tool_call", crash))
    steps = shell("touch made"), patch("f", "x"), call("Glob", pattern="*"), say("ok")
    with ScriptedModel(*steps) as model:
        async with real_host(model, workspace, access="full", plugins=[guard]) as host:
            seen, _ = await watch(host, "go")
    assert checked == ["exec", "apply_patch", "read"]
    assert {event.status for event in only(events.ToolFinished, seen)} == {"denied"}
    assert list(workspace.iterdir()) == []


async def test_the_cli_blocks_a_call_whose_check_never_gives_a_verdict(workspace):
    class BrokenLink:
        def __init__(self, host):
            self._host = host

        def __getattr__(self, name):
            return getattr(self._host, name)

        async def check_tool(self, call):
            raise RuntimeError("a bug in the host")

    class Broken(ClaudeHarness):
        id = "broken"

        async def run(self, attempt, host):
            return await super().run(attempt, BrokenLink(host))

    harness = Broken(HarnessSettings(command=tuple(programs.claude())))
    plugin = Plugin("broken", Manifest(), lambda api: api.register_harness(harness))
    (workspace / "near.txt").write_text("near text")
    with ScriptedModel(shell("cat near.txt"), say("ok")) as model:
        options = {"config": {"tools": {"deny": ["web_search"]}}, "plugins": [plugin]}
        async with real_host(model, workspace, **options) as host:
            seen, _ = await watch(host, "go", runtime="broken")
    assert [event.status for event in only(events.ToolFinished, seen)] == ["failed"]
    assert "near text" not in model.requests[-1].tool_results[0]


async def test_a_denied_tool_is_not_offered_and_cannot_be_called(workspace):
    policy = {"tools": {"deny": ["exec", "web_search"]}}
    with ScriptedModel(call("Bash", command="touch made"), say("ok")) as model:
        async with real_host(model, workspace, config=policy, access="full") as host:
            seen, _ = await watch(host, "go")
    assert {"Bash", "WebFetch", "Read"} & set(model.requests[0].tools) == {"Read"}
    assert [event.status for event in only(events.ToolFinished, seen)] == ["denied"]
    assert list(workspace.iterdir()) == []
