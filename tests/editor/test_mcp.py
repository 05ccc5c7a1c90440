"""The MCP servers that an editor names, with the real reference servers."""

import importlib.util
import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

import programs
from editor.screen import calls, open_screen, words
from editor.support import NOTICES, editor
from harness_host import tool
from harness_host._acp._mcp import EditorServers
from harness_host.testing import call, say
from harness_host.tools.mcp import _servers
from harness_protocol import _acp as acp
from harness_protocol.transport import decode
from processes import descendants, is_running, wait_until
from runtimes.support import CONFIGS, joint_config
from tools.test_reference_servers import everything_on

pytestmark = [pytest.mark.anyio, pytest.mark.natives]

PLAIN = [sys.executable, str(Path(__file__).parents[1] / "tools" / "plain_mcp_server.py"), "-"]
SECRET = "s3cret-of-the-editor"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(_servers, "PATIENCE_SECONDS", 60)


def stdio(name, command=PLAIN, **env):
    variables = [{"name": k, "value": v} for k, v in {"PATH": programs.PATH, **env}.items()]
    return {"name": name, "command": command[0], "args": command[1:], "env": variables}


def files(name="files"):
    return stdio(name, [*programs.mcp_server("filesystem"), "."])


def servers_of(screen, *specs):
    decoded = decode(json.dumps(specs).encode(), tuple[acp.McpServer, ...], what="the servers")
    return EditorServers(screen.host, decoded, screen.cwd)


async def listed(model, workspace, *specs, config=(), **options):
    """The names of the servers' tools, and the warnings."""
    config = CONFIGS["embedded"](model) | dict(config)
    async with open_screen(config, workspace, **options) as screen:
        tools, warnings = await servers_of(screen, *specs).tools()
    return [each.name for each in tools], warnings


def running(name):
    return descendants(lambda argv: len(argv) > 1 and argv[1].endswith(name))


async def test_a_servers_tools_reach_only_its_session_on_every_runtime(model, workspace):
    (workspace / "note.txt").write_text("in the workspace")
    runtimes = ("embedded", "codex", "claude-cli", "codex-acp")
    config = joint_config(dict.fromkeys(runtimes, model))
    config["harnesses"]["codex-acp"]["providers"] = ["for-codex-acp"]
    async with open_screen(config, workspace) as screen:
        servers = servers_of(screen, files())
        tools, warnings = await servers.tools()
        for runtime in runtimes:
            local = CONFIGS[runtime](model)["agents"]["defaults"]["model"]
            name = local.replace("local/", f"for-{runtime}/")
            model.script(call("files__read_text_file", path="note.txt"), say("Read."))
            await screen.run(model=name, tools=tools)
            assert "in the workspace" in model.requests[-1].tool_results[-1]
            await screen.host.session(runtime).run("Go", model=name)
            assert not any("files__" in tool for tool in model.requests[-1].tools)
        (server,) = running("mcp-server-filesystem")
        await servers.aclose()
        await wait_until(lambda: not is_running(server))
    assert warnings == []
    assert [each["title"] for each in calls(screen.updates)] == ["files__read_text_file"] * 4


async def test_the_configs_policy_and_approvals_hold(model, workspace):
    rules = {"tools": {"deny": ["files__move_*"]}, "mcp": {"fromEditor": {"needsApproval": True}}}
    model.script(call("files__write_file", path="made.txt", content="x"), say("No."))
    async with open_screen(CONFIGS["embedded"](model) | rules, workspace) as screen:
        screen.approves = False
        await screen.run(tools=(await servers_of(screen, files()).tools())[0])
    offered = model.requests[0].tools
    assert ("files__write_file" in offered, "files__move_file" in offered) == (True, False)
    assert [each["rawInput"] for each in screen.asked] == [{"path": "made.txt", "content": "x"}]
    assert not (workspace / "made.txt").exists()
    await wait_until(lambda: not running("mcp-server-filesystem"))


async def test_variables_stay_text_and_their_values_are_never_stored(model, workspace, home):
    env = {"PLAIN": "${HOME}", "TILDE": "~/x", "DATABASE": SECRET, "MODE": "production"}
    model.script(call("all__get-env"), say("Seen."))
    async with open_screen(CONFIGS["embedded"](model), workspace) as screen:
        servers = servers_of(screen, stdio("all", programs.mcp_server("everything"), **env))
        await screen.run(tools=(await servers.tools())[0])
        (loaded,) = calls(await screen.load())
    assert json.loads(model.requests[-1].tool_results[-1]).items() >= env.items()
    assert model.requests[-1].instructions.count("The MCP server all says this") == 1
    assert all(part in words(loaded)[0] for part in ('"DATABASE": "[redacted]"', "production"))
    stored = [path.read_bytes() for path in (home / "state").rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in data for data in stored)


@pytest.mark.parametrize("type", ["http", "sse"])
async def test_a_server_on_http_works(model, workspace, type):
    model.script(call("all__echo", message="hi"), say("Said."))
    with everything_on({"http": "streamable-http", "sse": "sse"}[type]) as settings:
        headers = [{"name": "X-Who", "value": "${USER}"}]
        spec = {"type": type, "name": "all", "url": settings["url"], "headers": headers}
        async with open_screen(CONFIGS["embedded"](model), workspace) as screen:
            await screen.run(tools=(await servers_of(screen, spec).tools())[0])
    assert model.requests[-1].tool_results == ["Echo: hi"]


async def test_any_name_works_and_twice_too(model, workspace):
    names = ["My Server/é", "", "x" * 300, "mcp", "same", "same", "${A}\n\0"]
    async with open_screen(CONFIGS["embedded"](model), workspace) as screen:
        tools, warnings = await servers_of(screen, *map(stdio, names)).tools()
        model.script(*(call(each.name) for each in tools), say("Done."))
        await screen.run(tools=tools)
    assert (len(tools), warnings) == (len(names), [])
    assert {"server__snip", "same__snip", "same-2__snip"} <= set(model.requests[0].tools)
    assert [each["status"] for each in calls(screen.updates)] == ["completed"] * len(names)


async def test_a_name_that_the_config_or_a_host_tool_has_is_not_open_to_the_editor(
    model, workspace
):
    @tool
    async def own__snip() -> None:
        """Snip."""

    config = {"mcp": {"servers": {"my-crm": {"command": PLAIN}}}}
    specs = map(stdio, ["My CRM", "my-crm__x", "OWN", "my-crm2"])
    names, warnings = await listed(model, workspace, *specs, config=config, tools=[own__snip])
    assert names == ["my-crm2__snip"]
    assert [each.split(" is left out")[0] for each in warnings] == [
        "the editor's MCP server My CRM",
        "the editor's tool my-crm__x__snip",
        "the editor's tool OWN__snip",
    ]


async def test_a_broken_server_costs_only_its_own_tools_and_quotes_no_secret(model, workspace):
    dies = [sys.executable, "-c", "import os, sys; sys.exit('bad ' + os.environ['DATABASE'])"]
    header = [{"name": "X-Key", "value": f"{SECRET}\nmore"}]
    broken = {
        "is not installed": stdio("a", ["./missing"]),
        "bad [redacted]": stdio("b", dies, DATABASE=SECRET),
        "no command": stdio("c", [""]),
        "NUL": stdio("d", X="\0"),
        "equals sign": stdio("e", **{"A=B": "c"}),
        "must begin with http": {"type": "http", "name": "f", "url": f"file:{SECRET}"},
        "header 'X-Key'": {"type": "http", "name": "g", "url": model.url, "headers": header},
        "its type is acp": {"type": "acp", "name": "h"},
        "i did not start": {"type": "http", "name": "i", "url": f"{model.url}/mcp?key={SECRET}"},
        "j did not start": {"type": "http", "name": "j", "url": "http://[oops"},
    }
    names, warnings = await listed(model, workspace, *broken.values(), stdio("good"))
    assert (names, len(warnings)) == (["good__snip"], len(broken))
    assert [cause for cause in broken if not any(cause in each for each in warnings)] == []
    assert SECRET not in "".join(warnings)


async def test_a_slow_server_is_told_of_once_and_joins_a_later_turn(model, workspace, monkeypatch):
    monkeypatch.setattr(_servers, "PATIENCE_SECONDS", 0)
    (script := workspace / "slow").write_text(
        '#!/bin/sh\nuntil [ -e go ]; do sleep 0.05; done\nexec "$@"'
    )
    script.chmod(0o700)
    async with open_screen(CONFIGS["embedded"](model), workspace) as screen:
        servers = servers_of(screen, stdio("slow", ["./slow", *PLAIN]))
        tools, (warning,) = await servers.tools()
        assert (tools, "slow is still starting" in warning) == ([], True)
        assert await servers.tools() == ([], [])
        (workspace / "go").touch()
        await servers._servers._servers[0]._start.done.wait()
        assert [each.name for each in (await servers.tools())[0]] == ["slow__snip"]


async def test_the_user_is_told_why_no_server_may_run(model, workspace, monkeypatch):
    config = {"mcp": {"fromEditor": {"enabled": False}}}
    names, (warning,) = await listed(model, workspace, stdio("a"), config=config)
    assert (names, "mcp.fromEditor.enabled is false" in warning) == ([], True)
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "mcp" else find(n, *a)
    )
    names, (warning,) = await listed(model, workspace, stdio("a"))
    assert (names, "pip install 'harness-host[mcp]'" in warning) == ([], True)
    assert await listed(model, workspace) == ([], [])


async def test_through_the_command_servers_end_with_their_session_or_a_killed_host(
    model, workspace
):
    with editor(CONFIGS["embedded"](model), capabilities=NOTICES) as client:
        session = client.new(files(), stdio("gone", ["no-such-program"]))
        first, *_ = await wait_until(lambda: running("mcp-server-filesystem"))
        # On a busy machine, the first turns may go without the server.
        while not any("files__list_directory" in each.tools for each in model.requests):
            assert client.prompt(session, "Go") == "end_turn"
        notices = [each["title"] for each in client.updates("notice")]
        assert sum("no-such-program is not installed" in each for each in notices) == 1
        assert psutil.Process(first.pid).cwd() == str(workspace)
        client.request("session/close", sessionId=session)
        await wait_until(lambda: not is_running(first))
        client.new(files())
        second, *_ = await wait_until(lambda: running("mcp-server-filesystem"))
        client.process.send_signal(signal.SIGKILL)
        await wait_until(lambda: not is_running(second))
