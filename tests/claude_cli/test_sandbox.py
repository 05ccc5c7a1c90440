"""`os_sandbox`, `network`, `writable` and `env` on the real CLI."""

import json
import re
import socketserver
import subprocess
import threading

import pytest

import programs
from claude_cli.support import (
    Approver,
    eventually,
    only,
    real_children,
    real_host,
    watch,
)
from disk import files_with
from harness_claude._sandbox import check_applied
from harness_host import Host, errors, events
from harness_host.testing import ScriptedModel, call, patch, say, shell

pytestmark = [pytest.mark.anyio, pytest.mark.natives]

WRITING = {"access": "workspace-write"}
SANDBOXED = WRITING | {"os_sandbox": True}


def outputs(seen):
    return [event.output for event in only(events.ToolFinished, seen)]


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture
def server():
    """A server on loopback that speaks first, and keeps what each client then says."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"welcome\n")
            server.heard.append(self.rfile.readline())
            self.wfile.write(b"goodbye\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.port = [], server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("access", "written"),
    [
        ("read-only", []),
        ("workspace-write", ["work/a", "extra/b"]),
        ("full", ["work/a", "extra/b", "c", "skill/d"]),
    ],
)
async def test_commands_write_only_where_the_access_allows_and_ask_nobody(home, access, written):
    for name in ("work", "extra", "skill"):
        (home / name).mkdir(exist_ok=True)
    (home / "skill" / "SKILL.md").write_text("Read only")
    paths = ["work/a", "extra/b", "c", "skill/d"]
    command = "; ".join(f"touch {home / path}" for path in paths)
    steps = shell(command), call("Bash", command=command, dangerouslyDisableSandbox=True)
    options = {"skills": [home / "skill"], "approve": (approve := Approver(True))}
    options |= {} if access == "read-only" else {"writable": [home / "extra"]}
    with ScriptedModel(*steps, shell("rm -rf $HOME/*/none/*"), say("ok")) as model:
        async with real_host(model, home / "work", access=access, os_sandbox=True) as host:
            await host.run("go", **options)
    assert [path for path in paths if (home / path).exists()] == written
    assert approve.requests == []


@pytest.mark.parametrize("access", ["workspace-write", "full"])
async def test_a_command_reads_neither_the_state_nor_a_key(home, access):
    (home / ".claude").mkdir()
    (home / ".claude" / ".credentials.json").write_text('{"note": "secret-login"}')
    (home / "plain.txt").write_text("secret-of-no-one")
    find = "env; cat /proc/*/environ /proc/*/cmdline; grep -rah . ~ ~/state"
    steps = say("secret-answer"), shell(f"({find}) 2>&1 | grep -ao 'secre[t]-[a-z-]*' | sort -u")
    reads = [
        call("Read", file_path=str(home / "host.json5")),
        call("Read", file_path="/proc/self/environ"),
    ]
    reads.append(
        call(
            "Grep", pattern="secre[t]-[a-z]+", path=str(home), output_mode="content", glob="*.json*"
        )
    )
    with ScriptedModel(*steps, *reads, say("ok")) as model:
        harness = {"env": {"ANTHROPIC_AUTH_TOKEN": "secret-token"}}
        config = model.config("claude-cli", programs.claude(), harness=harness)
        config["models"]["providers"]["local"]["apiKey"] = "secret-key"
        (file := home / "host.json5").write_text(json.dumps(config))
        async with Host(file, workspace=home, state_dir=home / "state", access=access) as host:
            await host.session("other").run("one")
            await host.session("mine").run("two", os_sandbox=True)
    assert re.findall(r"secret-\S*", "\n".join(model.requests[-1].tool_results)) == [
        "secret-of-no-one"
    ]


async def test_a_state_directory_that_does_not_exist_yet_is_hidden_too(workspace, home):
    with ScriptedModel(shell("find ~/state -name shell.sh; echo end"), say("ok")) as model:
        async with real_host(model, workspace, state_dir=home / "state", os_sandbox=True) as host:
            seen, _ = await watch(host, "go")
    assert outputs(seen) == ["end"]


async def test_network_decides_whether_a_plain_connection_to_loopback_opens(workspace, server):
    command = f"exec 5<>/dev/tcp/127.0.0.1/{server.port} && echo hello >&5 && cat <&5"
    by_proxy = f"curl -s --noproxy '' http://127.0.0.1:{server.port}"
    cases = [
        ({}, False),
        ({"network": True, "access": "read-only"}, True),
        ({"access": "full"}, True),
        ({"network": False, "access": "full"}, False),
    ]
    with ScriptedModel() as model:
        async with real_host(model, workspace, os_sandbox=True, approve=Approver(True)) as host:
            for options, opens in cases:
                server.heard.clear()
                model.script(shell(command), *([] if opens else [shell(by_proxy)]), say("ok"))
                seen, _ = await watch(host.session("s"), "go", **options)
                assert server.heard == ([b"hello\n"] if opens else [])
                assert (outputs(seen)[0] == "welcome\ngoodbye") == opens


async def test_no_network_needs_the_sandbox(workspace):
    with ScriptedModel() as model:
        async with real_host(model, workspace) as host:
            with pytest.raises(errors.SelectionError, match="set os_sandbox"):
                await host.run("go", network=False)
    assert model.requests == []


async def test_a_sandbox_that_cannot_start_refuses_the_turn(workspace, home):
    with ScriptedModel() as model:
        async with real_host(
            model, workspace, {"env": {"PATH": str(home)}}, {"plugins": {"deny": ["codex"]}}
        ) as host:
            with pytest.raises(errors.SelectionError, match="no bwrap and no socat"):
                await host.run("go", os_sandbox=True)
            problems = {info.id: info.sandbox_problem for info in await host.harnesses()}
            assert "bubblewrap socat" in problems["claude-cli"]
        (odd := home / "a[1]").mkdir()
        async with real_host(model, workspace, state_dir=odd) as host:
            with pytest.raises(errors.SelectionError, match="for a pattern"):
                await host.run("go", os_sandbox=True)
    assert model.requests == []


async def test_the_users_sandbox_adds_its_denials_but_not_its_exceptions(desk, home):
    desk.export(ANTHROPIC_API_KEY="sk-made-up-key")
    (home / "diary").write_text("dear diary")
    filesystem = {"denyRead": ["~/diary"], "allowWrite": ["~"]}
    desk.configure(
        sandbox={"enabled": True, "excludedCommands": ["touch *"], "filesystem": filesystem}
    )
    desk.model.script(
        shell(f"touch {home}/out"), shell("cat ~/diary"), shell("touch in"), say("ok")
    )
    async with desk.host(**SANDBOXED) as host:
        seen, _ = await watch(host, "go")
        with pytest.raises(errors.SelectionError, match="limits the network"):
            await host.run("go", network=True)
    assert "dear diary" not in outputs(seen)[1]
    assert not (home / "out").exists()
    assert (desk.workspace / "in").exists()


async def test_the_sandbox_leaves_nothing_in_a_repository_and_git_works_in_it(workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / "sub").mkdir()
    (workspace / "sub" / "a.txt").touch()
    before = tree(workspace)
    protected = (
        "echo x > .git/objects/info/alternates; echo x > .git/config.worktree; echo x > .bashrc"
    )
    turn = shell(protected), shell("git add -An"), shell("cd sub"), shell("cd .."), say("ok")
    children = set()
    with ScriptedModel(*turn, *turn) as model:
        async with real_host(model, workspace, **SANDBOXED) as host:
            for _ in range(2):  # The second turn runs after the tidying.
                seen, _ = await watch(host.session("s"), "go")
                assert outputs(seen)[1] == "add 'sub/a.txt'"
                assert tree(workspace) == before
                children.update(real_children())
    assert len(children) == 1
    assert tree(workspace) == before


async def test_the_sandbox_leaves_nothing_in_the_repository_around_a_workspace(workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (inner := workspace / "100% inner").mkdir()
    before = tree(workspace)
    with ScriptedModel(shell("git status --short; echo end"), say("ok")) as model:
        async with real_host(model, inner, **SANDBOXED) as host:
            seen, _ = await watch(host, "go")
    assert outputs(seen) == ["end"]
    assert tree(workspace) == before


async def test_a_killed_child_leaves_nothing_and_a_running_command_keeps_its_guards(workspace):
    def play(request):
        wait = "touch waiting; until [ -e go ]; do sleep 0.05; done; echo x > .bashrc; touch tried"
        return [shell(f"{wait}; sleep 600" if request.prompt == "long" else "true"), say("ok")]

    with ScriptedModel(default=play) as model:
        async with (
            real_host(model, workspace, **SANDBOXED) as host,
            host.session("long").stream("long") as turn,
        ):
            await eventually((workspace / "waiting").exists)
            (child,) = real_children()
            await host.run("short")
            (workspace / "go").touch()
            await eventually((workspace / "tried").exists)
            child.kill()
            with pytest.raises(errors.CrashedError):
                await turn.wait()
    assert tree(workspace) == ["go", "tried", "waiting"]


async def test_file_tools_write_in_a_writable_folder_unasked(workspace, home):
    (extra := home / "extra").mkdir()
    (extra / "link").symlink_to(home)
    steps = [patch(str(extra / name), "x") for name in ("a", "link/b")]
    with ScriptedModel(*steps, say("ok"), patch(str(extra / "c"), "x"), say("ok")) as model:
        async with real_host(model, workspace, **WRITING) as host:
            await host.session("s").run("go", writable=[extra])
            await host.session("s").run("go")
    assert [(extra / name).exists() for name in ("a", "link/b", "c")] == [True, False, False]


@pytest.mark.parametrize("os_sandbox", [False, True])
async def test_env_reaches_one_turns_commands_and_nothing_else(workspace, home, os_sandbox):
    (hook := home / "hook.sh").write_text(f"touch {home}/outside 2> /dev/null")
    value = "quince 'a' \"b\" $(touch ran) $HOME\nline two"
    env = {"FRUIT": value, "UID": "7", "BASH_ENV": str(hook), "PATH": "/none"}
    env |= {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1", "CLAUDE_CODE_MAX_RETRIES": "x"}
    show = 'printf %s "$FRUIT" > {0}; echo "$PATH $ANTHROPIC_BASE_URL" > {0}.more'
    steps = shell(show.format("one")), say("ok"), shell(show.format("two")), say("ok")
    with ScriptedModel(*steps) as model:
        options = {"state_dir": home / "state", "approve": Approver(True), "os_sandbox": os_sandbox}
        async with real_host(model, workspace, **WRITING, **options) as host:
            await host.session("s").run("go", env=env)
            assert files_with("quince", home / "state" / "harnesses") == []
            assert (await host.session("s").run("go")).thread == "resumed"
    assert (workspace / "one").read_text() == value
    assert (workspace / "one.more").read_text() == "/none http://127.0.0.1:1\n"
    assert (workspace / "two").read_text() == ""
    assert not (workspace / "ran").exists()
    assert not (home / "outside").exists()


@pytest.mark.parametrize(
    ("managed", "key"),
    [
        ({"enabled": False}, "sandbox.enabled"),
        ({"excludedCommands": ["make *"]}, "sandbox.excludedCommands"),
        ({"network": {"allowedDomains": ["example.test"]}}, "sandbox.network.allowedDomains"),
    ],
)
def test_a_sandbox_that_managed_settings_weaken_is_refused(managed, key):
    given = {"enabled": True, "excludedCommands": [], "network": {"allowedDomains": []}}
    check_applied(given, given | {"filesystem": {"denyRead": ["/srv"]}})
    with pytest.raises(errors.SelectionError, match=key):
        check_applied(given, given | managed)
