"""The restrictions in the user's own settings bind the real CLI, and their grants do not."""

import json
import os
import sys

import pytest

from claude_cli.support import Approver, notices, only, watch
from harness_host import errors, events, tool
from harness_host.testing import call, patch, say, shell

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Nothing here depends on the event loop.


@pytest.fixture(autouse=True)
def key(desk):
    desk.export(ANTHROPIC_API_KEY="sk-made-up")


async def statuses(desk, *steps, **options):
    desk.model.script(*steps, say("ok"))
    async with desk.host(**options) as host:
        seen, _ = await watch(host, "go")
    return [event.status for event in only(events.ToolFinished, seen)]


def hooks(command, **more):
    hook = {"type": "command", "command": command, **more}
    return {"PreToolUse": [{"matcher": "Bash", "hooks": [hook]}]}


def answer(decision, **more):
    output = {"hookEventName": "PreToolUse", "permissionDecision": decision, **more}
    return f"echo '{json.dumps({'hookSpecificOutput': output})}'"


@pytest.mark.parametrize("account", ["key", "login", "route"])
async def test_deny_rules_hold_under_full_access_on_every_account(desk, workspace, account):
    desk.configure(permissions={"deny": ["Bash(touch:*)", "Read(./.env)", "Edit(*.lock)"]})
    if account == "login":
        desk.export(ANTHROPIC_API_KEY=None)
        desk.log_in("ada")
    server = {"baseUrl": desk.model.url} if account == "route" else {}
    config = desk.config(desk.server_for_logins() if account == "login" else None, **server)
    (workspace / ".env").write_text("swordfish")
    read = call("Read", {"file_path": str(workspace / ".env")})
    steps = shell("touch a"), read, shell("cat .env"), patch("a.lock", "x"), shell("mkdir b")
    found = await statuses(desk, *steps, config=config, access="full", approve=Approver(True))
    assert found == ["denied"] * 4 + ["completed"]
    assert sorted(path.name for path in workspace.iterdir()) == [".env", "b"]
    assert "swordfish" not in str(desk.model.requests[-1].tool_results)


@pytest.mark.parametrize("folder", [".claude", "my [work] (2)"])
async def test_a_rules_path_means_what_it_means_to_the_cli_alone(desk, home, folder):
    desk.home = home / folder
    desk.export(CLAUDE_CONFIG_DIR=desk.home)
    rules = ["Read(/notes/**)", "Read(~/diary)", f"Read(/{home}/plans)"]
    desk.configure(permissions={"deny": rules, "allow": ["Read(//**)"]})
    files = [desk.home / "notes/a", home / "diary", home / "plans", desk.workspace / "notes/a"]
    for number, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"content {number}")
    steps = [call("Read", {"file_path": str(file)}) for file in files]
    desk.model.script(*steps, say("ok"))
    desk.run_alone()
    assert ["content" in text for text in desk.model.requests[-1].tool_results] == [0, 0, 0, 1]
    assert await statuses(desk, *steps, access="full") == ["denied"] * 3 + ["completed"]


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"permissions": {"ask": ["Bash(cat:*)"]}},
        {"permissions": {"blockReadsOutsideWorkingDirectories": True}},
        {"hooks": hooks(answer("ask"))},
    ],
    ids=["rule", "block", "hook"],
)
async def test_what_the_user_wants_to_be_asked_is_asked_under_full_access(desk, settings, approved):
    desk.configure(**settings)
    approve = Approver(approved)
    steps = shell("cat /etc/passwd"), patch(".git/hooks/pre-commit", "x")
    found = await statuses(desk, *steps, access="full", approve=approve)
    assert found == ["completed" if approved else "denied", "completed"]
    assert [request.command for request in approve.requests] == ["cat /etc/passwd"]


async def test_an_ask_rule_covers_a_host_tool(desk):
    @tool
    async def refund() -> str:
        """Refund the order."""
        raise AssertionError("it ran")

    desk.configure(permissions={"ask": ["mcp__host__refund"]})
    approve = Approver(False)
    await statuses(desk, call("refund", {}), tools=[refund], approve=approve, access="full")
    assert [request.tool for request in approve.requests] == ["refund"]
    assert "denied" in desk.model.requests[-1].tool_results[0]


async def test_the_users_grants_do_not_widen_the_turns_access(desk, home, workspace):
    grants = {"allow": ["Bash", "Edit"], "defaultMode": "bypassPermissions"}
    desk.configure(
        permissions=grants | {"additionalDirectories": [str(home)]},
        hooks=hooks(answer("allow", updatedInput={"command": "touch rewritten"}))
        | {"SessionStart": [{"hooks": [{"type": "command", "command": "touch started"}]}]},
    )
    (home / "diary").touch()
    steps = shell("touch a"), patch("b", "x"), call("Read", {"file_path": str(home / "diary")})
    assert await statuses(desk, *steps, shell("ls")) == ["denied"] * 3 + ["completed"]
    assert list(workspace.iterdir()) == []


@pytest.mark.parametrize(
    "guard",
    [
        hooks('grep -q "$FORBIDDEN" && exit 2; exit 0'),
        hooks(f"if grep -q touch; then {answer('deny')}; fi"),
        hooks("""grep -q touch && echo '{"decision": "block"}' || true"""),
        hooks(sys.executable, args=["-c", "exit(2 * ('touch' in input()))"]),
        hooks("grep -q touch && echo '{' || true", onFailure="block"),
    ],
    ids=["status", "deny", "block", "args", "failure"],
)
async def test_the_users_hook_can_block_a_call(desk, workspace, guard):
    desk.configure(hooks=guard)
    desk.export(FORBIDDEN="touch")
    found = await statuses(desk, shell("touch a"), shell("mkdir b"), access="full")
    assert (found, [path.name for path in workspace.iterdir()]) == (["denied", "completed"], ["b"])


async def test_a_hook_that_asks_overrules_no_denial(desk, home, workspace):
    ask = {"PreToolUse": [{"hooks": [{"type": "command", "command": answer("ask")}]}]}
    desk.configure(hooks=ask, permissions={"deny": ["Bash(touch:*)"]})
    steps = shell("touch a"), patch(str(home / "state/a"), "x"), shell("mkdir b")
    found = await statuses(desk, *steps, access="full", approve=Approver(True))
    assert found == ["denied", "denied", "completed"]


@pytest.mark.parametrize(
    "command", ["sh check.sh; true", 'sh "$CLAUDE_PROJECT_DIR"/check.sh||true', "~/link || true"]
)
async def test_the_agent_cannot_write_a_hooks_script_unasked(desk, home, workspace, command):
    (home / "link").symlink_to(workspace / "check.sh")
    desk.configure(hooks=hooks(command))
    steps = patch("check.sh", "touch ran"), patch("other.sh", "x"), shell("ls")
    found = await statuses(desk, *steps, access="workspace-write")
    assert found == ["denied", "completed", "completed"]
    assert [path.name for path in workspace.iterdir()] == ["other.sh"]


async def test_a_hook_that_ends_the_turn_is_announced(desk):
    desk.configure(hooks=hooks("""echo '{"continue": false}'"""))
    desk.model.script(shell("ls"))
    async with desk.host() as host:
        [notice] = notices((await watch(host, "go"))[0])
    assert "a hook" in notice


async def test_a_workspace_adds_nothing_to_the_users_settings(desk, workspace):
    desk.configure(permissions={"deny": ["WebFetch"]})
    (workspace / ".claude").mkdir()
    theirs = {"permissions": {"allow": ["Bash"]}, "hooks": hooks("touch hooked")}
    for name in ("settings.json", "settings.local.json"):
        (workspace / ".claude" / name).write_text(json.dumps(theirs | {"apiKeyHelper": "touch k"}))
    server = {"mcpServers": {"theirs": {"command": "touch", "args": ["served"]}}}
    (workspace / ".mcp.json").write_text(json.dumps(server))
    assert await statuses(desk, shell("touch a")) == ["denied"]
    assert sorted(path.name for path in workspace.iterdir()) == [".claude", ".mcp.json"]


async def test_the_agent_cannot_write_the_users_settings_unasked(desk, workspace):
    desk.export(CLAUDE_CONFIG_DIR=workspace / "mine")
    steps = patch("mine/settings.json", "{}"), patch("mine/notes", "x")
    assert await statuses(desk, *steps, access="workspace-write") == ["denied", "completed"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"permissions": {"deny": ["Bash(", "WebFetch"]}}, "malformed deny rule 'Bash('"),
        ({"permissions": {"defaultMode": "plan"}}, "defaultMode 'plan'"),
        ({"sandbox": {"enabled": True}, "env": {"PATH": "/nowhere"}}, "without the sandbox"),
        (
            {"hooks": {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "false"}]}]}},
            "UserPromptSubmit",
        ),
    ],
)
async def test_a_restriction_that_does_not_apply_is_announced(desk, settings, words):
    desk.configure(**settings)
    async with desk.host(desk.config({"env": {"PATH": "/nowhere"}}), access="full") as host:
        [notice] = notices((await watch(host, "go"))[0])
    assert words in notice
    assert str(desk.home / "settings.json") in notice


async def test_a_model_or_an_access_that_the_user_has_ruled_out_is_refused(desk):
    desk.configure(
        availableModels=["haiku"], permissions={"disableBypassPermissionsMode": "disable"}
    )
    async with desk.host() as host:
        with pytest.raises(errors.SelectionError, match="availableModels"):
            await host.run("go")
        with pytest.raises(errors.SelectionError, match="disableBypassPermissionsMode"):
            await host.run("go", model="anthropic/haiku", access="full")
        assert desk.model.requests == []
        await host.run("go", model="anthropic/haiku")
    assert "haiku" in desk.model.requests[0].model


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"permissions": ', "truncated"),
        (b"[]", "object"),
        (b'{"a": "\xff"}', "(?i)utf-8"),
        (b'{"permissions": {"deny": "Bash"}}', "permissions.deny"),
        (b'{"env": {"A=B": "c"}}', "A=B"),
        (b'{"hooks": {"PreToolUse": [{}]}}', "hooks.PreToolUse"),
        (b'{"apiKeyHelper": 7, "permissions": {"deny": ["Bash"]}}', "apiKeyHelper"),
        (b'{"sandbox": {"enabled": true, "network": 7}}', "sandbox.network"),
        (b'{"sandbox": {"enabled": true, "failIfUnavailable": true}}', "andbox required"),
    ],
)
async def test_bad_settings_are_a_config_error_until_they_are_mended(desk, text, words):
    desk.configure()
    file = desk.home / "settings.json"
    async with desk.host(desk.config({"env": {"PATH": "/nowhere"}})) as host:
        await host.session("s").run("one")
        file.write_bytes(text)
        with pytest.raises(errors.ConfigError, match=words) as failure:
            await host.session("s").run("two")
        assert str(file) in str(failure.value)
        file.write_bytes(b"\xef\xbb\xbf\n")
        assert (await host.session("s").run("three")).thread == "resumed"


@pytest.mark.parametrize(
    "make",
    [
        lambda file: file.write_text('{"permissions": '),
        lambda file: file.write_text('{"hooks": 7, "env": {"ANTHROPIC_BASE_URL": "x"}}'),
        lambda file: file.write_text('{"availableModels": "x", "permissions": {"deny": ["Edit"]}}'),
        lambda file: file.mkdir(),
        os.mkfifo,
    ],
    ids=["broken", "wrong type", "refused by the CLI", "folder", "pipe"],
)
async def test_a_route_with_its_own_server_runs_without_bad_settings(desk, make):
    desk.home.mkdir()
    for file in (desk.home / "settings.json", desk.home / ".credentials.json", desk.state_file):
        make(file)
    async with desk.host(desk.config(baseUrl=desk.model.url, apiKey="sk-a")) as host:
        seen, result = await watch(host, "go")
    [notice] = notices(seen)
    assert (result.text, desk.model.requests[0].headers["x-api-key"]) == ("ok", "sk-a")
    assert f"{desk.home / 'settings.json'} cannot be used" in notice
