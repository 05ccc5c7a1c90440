"""Every front shows odd values, and reads no input without a limit."""

import json
import subprocess

import pytest

from cli.support import Terminal, cli, configure
from harness_host.testing import ScriptedModel, call, say
from harness_protocol import MAX_NESTING
from odd_values import nested
from wire.client import Client

pytestmark = pytest.mark.slow

DEEP = nested(MAX_NESTING, "\0")
TOOLS = '''
from typing import Any
from harness_host import tool

@tool(needs_approval=True)
def keep(value: Any) -> str:
    """Keep it."""
    return "kept \\0\\ud800"
'''


@pytest.fixture
def model():
    def reply(request):
        return [call("keep", DEEP), say("Kept.")] if request.prompt == "Go" else say("THE GIST")

    with ScriptedModel(default=reply) as model:
        yield model


def test_the_command_shows_arguments_at_the_nesting_limit(model, home):
    (tools := home / "tools.py").write_text(TOOLS)
    config = ("--config", configure(model.config("embedded")))
    turn = (*config, "--session", "s", "--tools", tools)
    assert cli("run", *turn, "--approve", "always", "--jsonl", "Go").returncode == 0
    with Terminal("chat", *turn) as terminal:
        terminal.expect("/help")
        terminal.type("Go\n")
        terminal.expect("Allow?")
        terminal.type("y\n")
        terminal.expect("Kept.")
    for words in (("show", "s"), ("export", "s", "--format", "markdown"), ("search", "kept")):
        assert cli("sessions", *words, *config).returncode == 0
    entry = json.loads(cli("sessions", "export", "s", *config).stdout.splitlines()[1])
    assert (entry["call"]["arguments"], entry["text"]) == (DEEP, "kept \0?")


def test_serve_takes_arguments_at_the_limit_and_keeps_a_compaction(model):
    client = Client(configure(model.config("embedded")))
    try:
        client.initialize(tools=[{"name": "keep", "inputSchema": {"type": "object"}}])
        id = client.post("turn/run", prompt="Go", session="s")
        request = client.request("tool/call")
        assert request["params"]["call"]["arguments"] == DEEP
        client.send(id=request["id"], result={"text": "\0\ud800"})
        assert client.response(id)["result"]["text"] == "Kept."
        assert client.call("session/compact", session="s")["status"] == "completed"
        client.call("turn/run", prompt="And now?", session="s")
        huge = client.call("turn/run", prompt="x", outputSchema={"title": "x" * (1 << 20)})
    finally:
        client.close()
    assert huge["error"]["kind"] == "input"
    assert ["THE GIST" in text for text in model.requests[-1].texts] == [True, False]


@pytest.mark.parametrize("flag", ["--output-schema", "--tools"])
def test_a_file_is_read_only_up_to_a_limit(flag, home):
    with (home / "huge").open("wb") as file:
        file.truncate(17 << 20)
    assert "over the limit" in cli("run", flag, home / "huge", "Hello").stderr


def test_a_line_of_a_piped_chat_is_read_only_up_to_a_limit(model):
    config = configure(model.config("embedded"))
    with subprocess.Popen(["head", "-c", "70000000", "/dev/zero"], stdout=subprocess.PIPE) as zeros:
        done = cli("chat", "--config", config, stdin=zeros.stdout)
    assert "a line of stdin is over the limit of 64 MiB" in done.stderr
    assert done.returncode == 2
