"""The MCP project's own servers, `everything` and `filesystem`."""

import json
import subprocess
from contextlib import contextmanager

import psutil
import pytest

import programs
from harness_host import Host
from harness_host.testing import ScriptedModel, call, say
from runtimes.support import CONFIGS
from tools.support import open_bench

pytestmark = [pytest.mark.anyio, pytest.mark.natives]

# Each tool of `everything`, with arguments and with words that the model must get.
EVERYTHING = {
    "echo": ({"message": "Grüße"}, "Echo: Grüße"),
    "get-annotated-message": ({"messageType": "error", "includeImage": True}, "Operation failed"),
    "get-env": ({}, '"SHOP": "open"'),
    "get-resource-links": ({"count": 2}, "demo://resource/dynamic/text/2 (text/plain"),
    "get-resource-reference": ({"resourceType": "Blob"}, "This is a base64 blob"),
    "get-structured-content": ({"location": "Chicago"}, '"temperature":36'),
    "get-sum": ({"a": 2, "b": 3}, "is 5"),
    "get-tiny-image": ({}, "MCP logo"),
    # Without `data`, it would fetch a file from the internet.
    "gzip-file-as-resource": (
        {"name": "a.gz", "data": "data:text/plain,hello", "outputType": "resource"},
        "(attached: a.gz) application/gzip, 25 bytes",
    ),
    "toggle-simulated-logging": ({}, "Started simulated"),
    "toggle-subscriber-updates": ({}, "Started simulated"),
    "trigger-long-running-operation": ({"duration": 0.1, "steps": 2}, "operation completed"),
    "simulate-research-query": ({"topic": "tea"}, "# Research Report: tea"),
}


def settings_of(name, *args, **settings):
    env = {"PATH": programs.PATH, "SHOP": "open"}
    return {"command": programs.mcp_server(name), "args": list(args), "env": env, **settings}


@contextmanager
def everything_on(transport):
    if transport == "stdio":
        yield settings_of("everything")
        return
    mode, path = ("sse", "sse") if transport == "sse" else ("streamableHttp", "mcp")
    command = [*programs.mcp_server("everything"), mode]
    env = {"PATH": programs.PATH, "SHOP": "open", "PORT": "0"}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, **pipes) as server:
        try:
            assert any(b"on port" in line for line in server.stderr)
            [listener] = psutil.Process(server.pid).net_connections()
            yield {"url": f"http://127.0.0.1:{listener.laddr.port}/{path}"}
        finally:
            server.kill()


@pytest.mark.parametrize("transport", ["stdio", "streamable-http"])
async def test_every_tool_of_everything_works(transport, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    if transport != "stdio":
        monkeypatch.setenv("SSL_CERT_FILE", "/no/such.pem")
    steps = [call(f"all__{name}", **arguments) for name, (arguments, _) in EVERYTHING.items()]
    with everything_on(transport) as settings:
        async with open_bench(mcp={"servers": {"all": settings}}) as bench:
            told = dict(zip(EVERYTHING, await bench.calls(*steps), strict=True))
    assert {name[5:] for name in bench.request.tools if "__" in name} == EVERYTHING.keys()
    assert {name: text for name, text in told.items() if EVERYTHING[name][1] not in text} == {}
    assert {event.status for event in bench.finished} == {"completed"}
    assert json.loads(told["get-structured-content"])["humidity"] == 82
    assert "Server Instructions" in bench.request.instructions
    assert [media.mime_type for media in bench.result.media].count("image/png") == 2


@pytest.mark.parametrize("runtime", ["embedded", "codex", "claude-cli"])
async def test_both_servers_work_on_a_runtime_and_a_write_asks_first(runtime, workspace):
    note, asked = workspace / "note.txt", []

    async def approve(request):
        asked.append((request.tool, note.exists()))
        return request.arguments["content"] == "Grüße"

    servers = {
        "all": settings_of("everything"),
        "files": settings_of("filesystem", str(workspace), needsApproval=["write_file"]),
        "gone": {"command": "no-such-program", "required": False},
    }
    steps = [
        call("files__write_file", path=str(note), content="No"),
        call("files__write_file", path=str(note), content="Grüße"),
        call("files__read_text_file", path=str(note)),
        call("files__read_text_file", path=str(workspace / "missing.txt")),
        call("all__get-resource-reference", resourceType="Blob"),
    ]
    with ScriptedModel(*steps, say("ok")) as model:
        config = CONFIGS[runtime](model) | {"mcp": {"servers": servers}}
        async with Host(config, workspace=workspace, access="read-only", approve=approve) as host:
            await host.run("Go")
    denied, _, read, missing, blob = model.requests[-1].tool_results
    assert asked == [("files__write_file", False)] * 2
    assert ("denied" in denied, read.count("Grüße"), "ENOENT" in missing) == (True, 1, True)
    assert "This is a base64 blob" in blob
    assert json.dumps(model.requests[0].body).count("Server Instructions") == 1
