import json
import stat
from pathlib import Path

import anyio
import pytest

from acp_agents.support import (
    PICTURE,
    Scripted,
    asks,
    begins,
    calls,
    changes,
    only,
    says,
    stops,
    watch,
    yes,
)
from harness_host import tool
from harness_protocol import ToolResult

pytestmark = pytest.mark.anyio

ASKS_FIRST = {"asksFirst": True}


@tool(replay_safe=True)
def echo(words: str) -> ToolResult:
    """Say it back."""
    return ToolResult(words, (PICTURE,))


def ends(seen):
    return [(event.name, event.status) for event in only(seen, "tool_finished")]


async def test_permission_is_given_once_and_only_by_a_person(home):
    diff = {"type": "diff", "path": "/f", "oldText": "a\n", "newText": "b\n"}
    steps = [
        begins("1", "ls -l", kind="execute"),
        asks("1"),
        changes("1", "completed"),
        asks("2", title="Edit f", kind="edit", content=[diff]),
        changes("2", "failed"),
        asks("3", ["allow_always", "reject_always"], title="rm f", kind="execute"),
    ]
    requests = []

    async def approve(request):
        requests.append(request)
        return request.tool == "exec"

    agent = Scripted(home, steps, [asks("1", title="ls", kind="execute")])
    async with agent.host(harness=ASKS_FIRST, access="read-only") as host:
        seen = await watch(host, approve=approve)
        await host.run("with nobody to ask")
    assert agent.outcomes == ["allow_once", "reject_once", "cancelled", "reject_once"]
    assert ends(seen) == [("exec", "completed"), ("apply_patch", "denied"), ("exec", "denied")]
    command, edit = requests
    assert command.command == "ls -l"
    assert edit.diff.endswith("-a\n+b\n")


@pytest.mark.parametrize(("harness", "outcome"), [(ASKS_FIRST, "allow_once"), ({}, "reject_once")])
async def test_full_access_needs_no_approval_if_a_lower_level_could_be_had(home, harness, outcome):
    agent = Scripted(home, [asks("1", title="ls", kind="execute")], stringIds=True)
    async with agent.host(harness=harness, access="full") as host:
        await host.run("with nobody to ask")
    assert agent.outcomes == [outcome]


async def test_a_deny_rule_beats_a_person_and_an_agent_that_skips_asking_is_named(home):
    steps = [
        asks("1", title="ls", kind="execute"),
        asks("2", title="Run", rawInput={"command": "ls"}),
        asks("3", title="host_echo", kind="execute"),
        asks("mcp_host_echo__1", title="Run", kind="other", rawInput={"command": "ls"}),
        begins("4", "Edit f", kind="edit", status="completed"),
    ]
    agent = Scripted(home, steps)
    config = {"tools": {"deny": ["exec"]}}
    async with agent.host(harness=ASKS_FIRST, config=config, approve=yes, tools=[echo]) as host:
        seen = await watch(host)
    assert agent.outcomes == ["reject_once"] * 4
    assert any("apply_patch without asking" in event.message for event in only(seen, "notice"))


async def test_an_interrupt_cancels_the_turn_and_the_permission_that_it_waits_for(home):
    async def never(request):
        await anyio.sleep_forever()

    agent = Scripted(home, [asks("1", title="ls"), ["wait_cancel"], says("LATE"), stops()])
    async with agent.host(approve=never) as host:
        async with host.session("s").stream("hi") as turn:
            async for event in turn:
                if event.type == "approval_requested":
                    await turn.interrupt()
        assert turn.result.status == "interrupted"
        result = await host.session("s").run("next")
    assert (result.text, result.thread) == ("ok", "resumed")
    assert (agent.outcomes, len(agent.pids)) == (["cancelled"], 1)


async def test_a_host_tool_needs_no_native_permission_and_is_reported_once(home):
    steps = [
        begins("1", "mcp__host__echo"),
        asks("1"),
        calls("echo", words="hello"),
        changes("1", "completed", "hello"),
        begins("2", "Calling echo", status="in_progress", rawInput={"words": 2}),
        calls("echo", words=2),
        changes("2", "failed"),
        begins("3", "host_echo", status="completed"),
        says("done"),
    ]
    agent = Scripted(home, steps)
    async with agent.host(tools=[echo]) as host:
        seen = await watch(host)
    assert agent.outcomes == ["allow_once"]
    assert ends(seen) == [("echo", "completed"), ("echo", "failed"), ("host_echo", "completed")]
    assert [event.native for event in only(seen, "tool_started")] == [False, False, True]
    good, bad = (message["result"] for message in agent.heard("mcp")[2:])
    assert [block.get("text") or block["data"] for block in good["content"]] == [
        "hello",
        PICTURE.base64,
    ]
    assert (good["isError"], bad["isError"]) == (False, True)
    assert seen[-1].result.media == (PICTURE,)


async def test_only_the_sessions_own_agent_reaches_its_tools_and_only_in_a_turn(home):
    agent = Scripted(home)
    call = {"id": 1, "method": "tools/call", "params": {"name": "echo", "arguments": {"words": ""}}}

    async def answer(path, *greeting):
        async with await anyio.connect_unix(path) as link:
            await link.send("".join(f"{json.dumps(m)}\n" for m in (*greeting, call)).encode())
            try:
                return json.loads(await link.receive())
            except anyio.EndOfStream:
                return None

    async with agent.host(tools=[echo], record=home / "record") as host:
        for key in "ab":
            await host.session(key).run("hi")
        servers = [params["mcpServers"][0] for params in agent.params("session/new")]
        path = Path(servers[0]["args"][-1])
        own, other = ({"method": "admit", "params": s["env"][0]["value"]} for s in servers)
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        assert "another session" in (await answer(path))["error"]["message"]
        assert await answer(path, other) is None
        assert "No turn" in (await answer(path, own))["result"]["content"][0]["text"]
    assert not path.parent.exists()
    recorded = (home / "record").read_text()
    assert "session/new" in recorded
    assert own["params"] not in recorded
