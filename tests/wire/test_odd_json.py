"""Odd but legal JSON in a tool call neither fails the turn nor loses the call, on any wire."""

import pytest

from acp_agents.support import Scripted, says
from claude_cli.support import real_host
from harness_host import Host
from harness_host.testing import ScriptedModel, call, say
from harness_protocol import Tool, ToolResult
from wire.puppet import EVERYTHING

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ODD = [
    r'"a\u0000b"',
    r'"a\ud800b"',
    "9" * 400,
    "9" * 5000,
    "1e400",
    r'["\ud800", -1e400]',
    "[" * 300 + "]" * 300,
    f'"{"x" * 3_000_000}"',
]


async def answer_oddly(arguments, turn):
    return ToolResult("a\0b\ud800")


TOOL = Tool(name="odd", description="Odd.", input_schema={"type": "object"}, run=answer_oddly)


async def statuses(session):
    return [entry.status for entry in await session.transcript() if entry.call]


async def test_on_a_stdio_harness(puppet):
    prompt = """
def send(message):
    line = puppet.encode(message).replace(b'"ODD"', params["instructions"].encode())
    write(line)
send(event("tool_started", itemId="n", name="exec", arguments={"v": "ODD"}))
emit("tool_finished", itemId="n")
reply = puppet.replies["odd"] = type(steers)()
call = {"id": "c", "name": "odd", "arguments": {"v": "ODD"}}
send({"id": "odd", "method": "tool/call", "params": {"attemptId": attempt, "call": call}})
answer(reply.get()["result"]["text"][:3])"""
    async with Host(puppet.config(EVERYTHING), tools=[TOOL]) as host:
        for n, odd in enumerate(ODD):
            session = host.session(f"s{n}")
            assert (await session.run(prompt, instructions=odd)).text == "a\0b"
            assert await statuses(session) == ["completed"] * 2


async def test_on_an_acp_agent(home):
    update = {"sessionUpdate": "tool_call", "toolCallId": "1", "title": "ls", "status": "completed"}
    update |= {"rawInput": {"v": "ODD"}, "rawOutput": {"v": "ODD"}}
    agent = Scripted(home, *([["odd_update", update, odd], says("ok")] for odd in ODD))
    async with agent.host() as host:
        for _ in ODD:
            await host.session("s").run("hi")
        assert await statuses(host.session("s")) == ["completed"] * len(ODD)


@pytest.mark.natives
async def test_on_the_claude_cli(workspace):
    steps = [call(name, f'{{"v": {odd}}}') for odd in ODD[:-1] for name in ("odd", "Bash")]
    with ScriptedModel(*steps, say("ok")) as model:
        async with real_host(model, workspace, tools=[TOOL]) as host:
            assert (await host.session("s").run("go")).text == "ok"
            assert await statuses(host.session("s")) == ["completed", "failed"] * len(ODD[:-1])
        assert model.requests[-1].tool_results[0].startswith("a\0b")
        async with real_host(model, workspace) as host:
            assert (await host.session("s").run("again")).thread == "resumed"
