"""Middleware for the MCP SDK's client, which hands us tools and results as the server wrote them.

The SDK refuses a whole list for one odd tool, and a whole result for one odd part. So it is given
a stand-in that it accepts, with the original in its `_meta` under `ORIGINAL`. Only middleware runs
before those checks. Its interface is provisional, so pyproject.toml allows one minor release.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
import pydantic
from mcp import ClientSession, types
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

ORIGINAL = "harness-host/original"
# In the `_meta` of a call, this asks for it to run as a task. The server is not sent it.
AS_TASK = "harness-host/as-task"

_CANCEL_SECONDS = 0.5
_OBJECT: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(dict[str, Any])


async def keep_originals(message: Any, send: Any) -> Any:
    is_modern = message.context.protocol_version in MODERN_PROTOCOL_VERSIONS
    if message.method == "tools/list":
        page = await send(message)
        if not isinstance(tools := page.get("tools"), list):
            return page
        return page | {"tools": [_stand_in(tool, is_modern) for tool in tools]}
    if message.method == "tools/call":
        result = await (_run_task(message, send) if AS_TASK in message.meta else send(message))
        if is_modern and result.get("resultType") == "input_required":
            return result
        return {"resultType": "complete", "content": [], "_meta": {ORIGINAL: result}}
    return await send(message)


def _stand_in(tool: Any, is_modern: bool) -> dict[str, Any]:
    fields = tool if isinstance(tool, dict) else {}
    # On a modern connection, the schema tells the SDK which arguments also go in HTTP headers.
    schema = fields.get("inputSchema") if is_modern else None
    return {
        "name": str(fields.get("name")),
        "inputSchema": (schema if isinstance(schema, dict) else {}) | {"type": "object"},
        "_meta": {ORIGINAL: tool},
    }


async def _run_task(message: Any, send: Any) -> Any:
    """Call a tool that runs only as a task, and wait for the task's result."""
    message = message.with_meta({AS_TASK: None})
    reply = await send(replace(message, params={**message.params, "task": {}}))
    if not isinstance(task := reply.get("task"), dict):
        return reply
    session: ClientSession = message.context
    id = task["taskId"]
    try:
        params = types.GetTaskPayloadRequestParams(task_id=id)
        return await session.send_request(types.GetTaskPayloadRequest(params=params), _OBJECT)
    except anyio.get_cancelled_exc_class():
        # Cancelling the request ends only our wait, and the task would run on.
        with anyio.move_on_after(_CANCEL_SECONDS, shield=True), suppress(Exception):
            cancel = types.CancelTaskRequest(params=types.CancelTaskRequestParams(task_id=id))
            await session.send_request(cancel, _OBJECT)
        raise
