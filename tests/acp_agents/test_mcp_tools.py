import json

import anyio
import pytest

from harness_protocol import Media, ToolCall, ToolResult, ToolSpec
from harness_protocol.mcp_tools import McpTools

pytestmark = pytest.mark.anyio

TOOLS = [ToolSpec("echo", "Say it back.", {"type": "object"})]


async def send(server, method, id=1, **params):
    reply = await server.answer(json.dumps({"id": id, "method": method, "params": params}).encode())
    return reply and (reply["result"] if "result" in reply else reply["error"].code)


async def test_tools_are_listed_and_called_with_the_clients_own_meta():
    made = []

    async def call_tool(call):
        made.append(call)
        return ToolResult("hi", (Media(b"x", "audio/wav", "a.wav"),))

    server = McpTools(TOOLS, call_tool, tool_meta={"load": True}, call_id_key="id")
    greeting = await send(server, "initialize", protocolVersion="2024-11-05")
    assert greeting["protocolVersion"] == "2024-11-05"
    assert await send(server, "notifications/initialized", None) is None
    (listed,) = (await send(server, "tools/list"))["tools"]
    assert (listed["name"], listed["_meta"]) == ("echo", {"load": True})
    result = await send(server, "tools/call", name="echo", _meta={"id": "c7"})
    assert [block["text"] for block in result["content"]] == ["hi", "(attached: a.wav)"]
    assert await send(server, "tools/call", name=7) == -32602
    assert await send(server, "resources/list") == -32601
    assert made == [ToolCall("c7", "echo", {})]


async def test_a_cancellation_ends_the_call_that_it_names():
    async def call_tool(call):
        await send(server, "notifications/cancelled", None, requestId=5)
        await anyio.sleep_forever()

    server = McpTools(TOOLS, call_tool)
    assert await send(server, "tools/call", 5, name="echo") == -32800
