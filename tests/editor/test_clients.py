"""Two clients that we did not write for this agent: acpx, and the host's own `acp` harness."""

import json
import shlex
import subprocess

import anyio
import psutil
import pytest

import programs
from editor.support import check_wire
from harness_host import Host, tool
from harness_host.testing import call, say, shell
from processes import wait_until

pytestmark = pytest.mark.natives


@pytest.fixture
def agent(model, home):
    """The command of an agent that runs on real Codex."""
    (home / "config.json").write_text(json.dumps(model.config("codex", programs.codex())))
    return [programs.HARNESS_HOST, "acp", "--config", str(home / "config.json")]


def wait_for_idle(home):
    """Wait until no process has this home. acpx leaves a daemon, which is not our child."""

    def homes():
        others = (p for p in psutil.process_iter(["environ"]) if p != psutil.Process())
        return [(process.info["environ"] or {}).get("HOME") for process in others]

    anyio.run(wait_until, lambda: str(home) not in homes())


def checked(printed):
    """Validate the wire that acpx prints, which does not say who sent what."""
    wire, unanswered = [], []
    for message in printed:
        if "method" in message:
            is_ours = message["method"] in ("session/update", "session/request_permission")
            unanswered += [(message["id"], is_ours)] if "id" in message else []
        else:
            id, was_ours = unanswered.pop()
            assert id == message["id"]
            is_ours = not was_ours
        wire.append({"from": "host" if is_ours else "editor", "message": message})
    return check_wire(wire)


def said(printed):
    updates = [m["params"]["update"] for m in printed if m.get("method") == "session/update"]
    chunks = (each for each in updates if each["sessionUpdate"] == "agent_message_chunk")
    return "".join(chunk["content"]["text"] for chunk in chunks)


@pytest.fixture
def acpx(agent, home, workspace):
    node = programs.installed(programs.NATIVES / "node" / "bin" / "node")

    def run(*words, status=0):
        command = [node, programs.from_npm("clients", "acpx"), "--agent", shlex.join(agent)]
        done = subprocess.run(
            [*command, "--format", "json", *words],
            cwd=workspace,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    yield run
    wait_for_idle(home)


@pytest.mark.parametrize(("flag", "status"), [("--approve-all", 0), ("--deny-all", 5)])
def test_acpx_runs_a_one_off_turn_with_an_approval_or_a_denial(
    acpx, model, workspace, flag, status
):
    model.script(shell("echo hi > made.txt", approval="to write"), say("That is all."))
    printed = acpx(flag, "exec", "Make a file", status=status)
    assert (said(printed), printed[-1]["result"]) == ("That is all.", {"stopReason": "end_turn"})
    assert (workspace / "made.txt").exists() == (flag == "--approve-all")
    assert {"RequestPermissionRequest", "RequestPermissionResponse"} < checked(printed)


def test_acpx_goes_on_with_a_stored_session_in_another_process(acpx, home, model):
    acpx("sessions", "new")
    for prompt, answer in (("Remember the zebra", "Noted."), ("Which animal?", "The zebra.")):
        wait_for_idle(home)
        model.script(say(answer))
        printed = acpx("--ttl", "1", prompt)
        assert said(printed) == answer
        assert {"InitializeResponse", "ResumeSessionResponse", "PromptResponse"} < checked(printed)
    assert model.requests[-1].texts[-3:] == ["Remember the zebra", "Noted.", "Which animal?"]


@pytest.mark.anyio
async def test_the_acp_harness_of_another_host_is_a_client(agent, model, home, workspace):
    @tool
    def greet() -> str:
        """Greets."""
        return "greetings from outside"

    def approve(request):
        asked.append(request.command)
        return True

    inner = {"HARNESS_HOST_HOME": str(home / "inner")}
    harness = {"kind": "acp", "command": agent, "providers": ["local"], "env": inner}
    config = {"harnesses": {"inner": {**harness, "asksFirst": True, "requestTimeoutSeconds": 90}}}
    options = {"workspace": workspace, "model": "local/gpt-5.5", "thinking": "high"}
    asked, results = [], []

    def reply(request):
        (name,) = (name for name in request.tools if name.endswith("__greet"))
        steps = [call(name), shell("touch made", approval="to write"), say("One.")]
        return steps if request.prompt.endswith("First") else say("Two.")

    model.script(default=reply)
    for prompt in ("First", "Second"):
        record = home / f"{prompt}.jsonl"
        async with Host(config, tools=[greet], approve=approve, record=record, **options) as host:
            results.append(await host.session("s").run(prompt))
        rows = [json.loads(line) for line in record.read_text().splitlines()]
        assert "PromptResponse" in check_wire([row for row in rows if row["from"] != "mcp"])
    assert [(each.text, each.thread) for each in results] == [("One.", "new"), ("Two.", "resumed")]
    assert (asked, (workspace / "made").exists()) == (["touch made"], True)
    assert "greetings from outside" in model.requests[1].tool_results[-1]
    assert model.requests[-1].body["reasoning"]["effort"] == "high"
