"""Host tools as an MCP server, for a runtime that takes its tools that way. It has no transport."""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import anyio
import msgspec

from harness_protocol._about import __version__
from harness_protocol._data.content import ToolCall, ToolResult, ToolSpec
from harness_protocol._data.record import Record
from harness_protocol.errors import ProtocolError
from harness_protocol.transport._jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    REQUEST_CANCELLED,
    Dialect,
    Envelope,
    Fault,
    RequestId,
    RpcError,
    decode,
)

__all__ = ["SERVER_NAME", "McpTools"]

SERVER_NAME = "host"
# Newest first. Listing and calling tools is the same in all of them.
_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
_DIALECT = Dialect()


class _Initialize(Record, frozen=True):
    protocol_version: str = ""


class _Call(Record, frozen=True):
    name: str
    arguments: dict[str, Any] | None = None
    meta: dict[str, Any] | None = msgspec.field(default=None, name="_meta")


class _Cancelled(Record, frozen=True):
    request_id: RequestId | None = None


class McpTools:
    """Answers the messages of one MCP client. `tools` may be replaced between turns.

    Each listed tool carries `tool_meta` as its `_meta`. A call's id is the string under
    `call_id_key` in the request's `_meta`, or else a new one.
    """

    def __init__(
        self,
        tools: Sequence[ToolSpec],
        call_tool: Callable[[ToolCall], Awaitable[ToolResult]],
        *,
        tool_meta: Mapping[str, Any] | None = None,
        call_id_key: str = "",
    ) -> None:
        self.tools = tools
        self._call_tool, self._call_id_key = call_tool, call_id_key
        self._extra = {"_meta": tool_meta} if tool_meta else {}
        self._running: dict[RequestId, anyio.CancelScope] = {}

    async def answer(self, message: msgspec.Raw | bytes) -> object | None:
        """The JSON-RPC response to a whole message, or None if it needs none.

        Give each message its own task, so that a cancellation can overtake the call that it names.
        Raises `ProtocolError` if the message is not JSON-RPC.
        """
        asked = decode(message, Envelope, what="an MCP message")
        if asked.method is None:
            return None
        if asked.id is None:
            self.on_notification(asked.method, asked.params)
            return None
        try:
            result = await self.on_request(asked.method, asked.params, asked.id)
        except ProtocolError as error:
            code = error.code if isinstance(error, RpcError) else INVALID_PARAMS
            return _DIALECT.error(asked.id, Fault(code, error.message))
        return _DIALECT.response(asked.id, result)

    def on_notification(self, method: str, params: msgspec.Raw) -> None:
        """Handle a notification. A `Peer`, which has parsed the message, calls this directly."""
        if method == "notifications/cancelled":
            id = decode(params, _Cancelled, what=method).request_id
            if id is not None and (scope := self._running.get(id)):
                scope.cancel()

    async def on_request(self, method: str, params: msgspec.Raw, id: RequestId) -> object:
        """Handle a request. A `Peer`, which has parsed the message, calls this directly."""
        match method:
            case "initialize":
                return _greeting(decode(params, _Initialize, what=method).protocol_version)
            case "ping":
                return {}
            case "tools/list":
                return {"tools": [_listed(tool) | self._extra for tool in self.tools]}
            case "tools/call":
                return await self._call(decode(params, _Call, what=method), id)
        raise RpcError(METHOD_NOT_FOUND, f"unknown method {method}")

    async def _call(self, call: _Call, id: RequestId) -> object:
        given = (call.meta or {}).get(self._call_id_key)
        call_id = given if isinstance(given, str) else f"call_{os.urandom(8).hex()}"
        scope = self._running[id] = anyio.CancelScope()
        try:
            with scope:
                result = await self._call_tool(ToolCall(call_id, call.name, call.arguments or {}))
                return {"content": list(_blocks(result)), "isError": result.is_error}
        finally:
            self._running.pop(id, None)
        raise RpcError(REQUEST_CANCELLED, "the call was cancelled")


def _greeting(offered: str) -> object:
    return {
        "protocolVersion": offered if offered in _VERSIONS else _VERSIONS[0],
        "capabilities": {"tools": {}},
        "serverInfo": {"name": SERVER_NAME, "version": __version__},
    }


def _listed(tool: ToolSpec) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "inputSchema": tool.input_schema}


def _blocks(result: ToolResult) -> Iterator[dict[str, str]]:
    if result.text:
        yield {"type": "text", "text": result.text}
    for media in result.media:
        if media.is_image:
            yield {"type": "image", "data": media.base64, "mimeType": media.mime_type}
        # Few models take other media. A result from the host already has it in words.
        elif (name := f"(attached: {media.name or media.mime_type})") not in result.text:
            yield {"type": "text", "text": name}
