import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import anyio
import psutil
import pytest

from embedded.support import configured, wait_gone
from harness_host.errors import ConfigError, HandshakeError
from harness_host.testing import Gate, ScriptedModel, call, say, wait
from harness_protocol import run_in_thread
from processes import children
from tools.support import open_bench

pytestmark = pytest.mark.anyio

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
PLAIN = [sys.executable, str(Path(__file__).with_name("plain_mcp_server.py"))]


def shop(**settings):
    return open_bench(mcp={"servers": {"shop": settings}})


@pytest.mark.slow
async def test_a_stdio_servers_tools_work_and_it_ends_with_the_host(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    async with shop(command=SERVER, env={"SHOP": "open"}) as bench:
        steps = [call("shop__add", a=1, b=2), call("shop__add", a="x", b=2), call("shop__refuse")]
        total, invalid, refused, me = await bench.calls(*steps, call("shop__whoami"))
        assert [event.status for event in bench.finished][1:3] == ["failed", "failed"]
        assert (total, "$.a" in invalid, "out of stock" in refused) == ("3", True, True)
        pid, *variables = me.split()
        assert variables == ["open", "None"]

        [photo] = [name for name in bench.request.tools if name.startswith("shop__photo_take")]
        assert (await bench.calls(call(photo), call("shop__whoami")))[1] == me
        assert [(m.data, m.mime_type) for m in bench.result.media] == [(b"pixels", "image/png")]
    assert not psutil.pid_exists(int(pid))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("crash", "disk on fire"), ("freeze", "no answer")])
async def test_a_dead_or_hung_server_fails_the_call_and_is_restarted(fault, words):
    async with shop(command=SERVER, timeoutSeconds=3) as bench:
        steps = [call("shop__whoami"), call(f"shop__{fault}"), call("shop__whoami")]
        before, failure, after = await bench.calls(*steps)
        assert words in failure
        assert psutil.pid_exists(int(after.split()[0]))
        assert not psutil.pid_exists(int(before.split()[0]))


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
async def test_an_http_server_gets_its_headers_and_its_death_is_a_failed_call(transport, path):
    with subprocess.Popen([*SERVER, path], stdout=subprocess.PIPE) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/{path}"
            async with shop(url=url, transport=transport, headers={"x-team": "blue"}) as bench:
                assert await bench.calls(call("shop__add", a=2, b=2)) == ["4"]
                with anyio.fail_after(20):
                    told = await bench.calls(call("shop__crash"), call("shop__add", a=2, b=2))
                assert all("MCP server shop" in text for text in told)
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
async def test_an_http_servers_changed_tools_and_its_restart_are_followed(transport, path):
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:

        async def start():
            fd = listener.fileno()
            server = subprocess.Popen(
                [*SERVER, path, str(fd)], stdout=subprocess.PIPE, pass_fds=[fd]
            )
            stack.enter_context(server)
            stack.callback(server.kill)
            return server, int(await run_in_thread(server.stdout.readline))

        server, port = await start()
        url = f"http://127.0.0.1:{port}/{path}"
        async with shop(url=url, transport=transport, headers={"x-team": "blue"}) as bench:
            await bench.calls()
            with anyio.fail_after(30):  # The news comes on a stream of its own, once that is open.
                while "shop__fresh" not in bench.request.tools:
                    await bench.calls(call("shop__grow_and_announce"))
            assert await bench.calls(call("shop__fresh")) == ["new"]

            server.kill()
            server.wait()
            server, _ = await start()
            [me] = await bench.calls(call("shop__whoami"))
            assert me.startswith(f"{server.pid} ")
            await bench.calls()
            assert "shop__fresh" not in bench.request.tools


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"command": ["no-such-program"]}, ConfigError, "no-such-program"),
        ({"command": ["sh", "-c", "echo bad flag >&2; exit 2"]}, HandshakeError, "2: bad flag"),
        ({"command": ["sleep", "60"], "env": {"A": "${UNSET}"}}, ConfigError, "UNSET"),
    ],
)
async def test_a_server_that_does_not_start_fails_the_turn(settings, error, words):
    async with shop(**settings) as bench:
        for _ in range(2):
            with pytest.raises(error, match=words):
                await bench.calls()
        assert not bench.model.requests
    assert not children()


async def test_a_silent_server_fails_the_turn(monkeypatch):
    monkeypatch.setattr("harness_host.tools.mcp._connection.START_SECONDS", 0.3)
    async with shop(command=["sleep", "60"]) as bench:
        with pytest.raises(HandshakeError, match="no answer"):
            await bench.calls()
    assert not children()


@pytest.mark.slow
async def test_the_limit_of_a_call_does_not_hurry_the_start():
    async with shop(command=SERVER, timeoutSeconds=0.01) as bench:
        await bench.calls()
    assert "shop__add" in bench.request.tools


@pytest.mark.parametrize("habit", ["exits-on-the-unknown", "no-initialize"])
async def test_servers_of_either_era_work_and_may_send_broken_text(habit):
    async with shop(command=[*PLAIN, habit]) as bench:
        assert await bench.calls(call("shop__snip")) == ["half an emoji: ?"]


@pytest.mark.slow
async def test_a_modern_servers_changed_tools_are_followed():
    refuses_initialize = """
        read -r first
        case "$first" in *'"initialize"'*)
            id=$(echo "$first" | sed 's/.*"id":\\([0-9]*\\).*/\\1/')
            echo '{"jsonrpc":"2.0","id":'$id',"error":{"code":-32601,"message":"no"}}'
            cat >/dev/null; exit;;
        esac
        { echo "$first"; cat; } | "$@"
    """
    async with shop(command=["sh", "-c", refuses_initialize, "sh", *SERVER]) as bench:
        assert await bench.calls(call("shop__grow")) == ["1\n2"]
        with anyio.fail_after(20):  # The news comes on a stream of its own.
            while "shop__fresh" not in bench.request.tools:
                await bench.calls()


async def test_a_server_need_not_have_tools():
    async with shop(command=[*PLAIN, "no-tools"]) as bench:
        await bench.calls()
    assert bench.result.text == "ok"


async def test_an_unreachable_url_is_an_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with shop(url=f"http://127.0.0.1:{closed.getsockname()[1]}/mcp") as bench:
            with pytest.raises(HandshakeError, match=r"mcp\.servers\.shop"):
                await bench.calls()


async def test_a_missing_sdk_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    async with shop(command=SERVER) as bench:
        with pytest.raises(ConfigError, match=r"harness-host\[mcp\]"):
            await bench.calls()


@pytest.mark.slow
async def test_a_stubborn_server_does_not_outlive_a_killed_host(home):
    gate, stubborn = Gate(), ["sh", "-c", '"$@"; sleep 60', "sh", *SERVER]
    with ScriptedModel(call("shop__whoami"), wait(gate), say("ok")) as model:
        config = configured(model, mcp={"servers": {"shop": {"command": stubborn}}})
        (path := home / "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "harness_host", "run", "--config", path, "Go"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as host:
            try:
                await gate.reached()
                family = psutil.Process(host.pid).children(recursive=True)
            finally:
                host.kill()
    assert int(model.requests[-1].tool_results[0].split()[0]) in [p.pid for p in family]
    for process in family:
        await wait_gone(process)
