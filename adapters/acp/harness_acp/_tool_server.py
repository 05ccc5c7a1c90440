"""The host's tools for one child, as an MCP server that only that child can reach.

The agent starts `_bridge.py` as a stdio server, which every ACP agent must support. That connects
to a socket in an owner-only directory, and shows a token that only this agent was given.
"""

import hmac
import os
import secrets
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from io import FileIO

from msgspec import Raw

from harness_protocol import HarnessContext, ToolCall, ToolResult, ToolSpec
from harness_protocol.errors import AbortedError, ProtocolError
from harness_protocol.mcp_tools import SERVER_NAME, McpTools
from harness_protocol.transport import INVALID_REQUEST, Peer, PrivateSocket, RequestId, RpcError

_BRIDGE = os.path.join(os.path.dirname(__file__), "_bridge.py")


class ToolServer:
    """Serves the host's tools to one agent, from `listen` until `close`.

    `entry` goes into ACP's `mcpServers`. `reached` says that the agent has connected.
    """

    def __init__(
        self,
        context: HarnessContext,
        tools: Sequence[ToolSpec],
        call_tool: Callable[[ToolCall], Awaitable[ToolResult]],
    ) -> None:
        self.tasks, self.tools, self.call_tool = context.tasks, tools, call_tool
        self.token = secrets.token_hex(16)
        self.reached = False
        self._secrets, self._resources = context.secrets, ExitStack()
        self._socket = PrivateSocket(prefix="acp-", purpose="host tools")
        self._resources.callback(self._socket.close)
        self.entry = {
            "name": SERVER_NAME,
            "command": sys.executable,
            "args": ["-IS", _BRIDGE, self._socket.path],
            "env": [{"name": "HARNESS_HOST_TOOLS_TOKEN", "value": self.token}],
        }

    def listen(self) -> None:
        self._socket.listen(self.tasks, lambda connection: _Client(self).serve(connection))
        self._resources.enter_context(self._secrets.holding([self.token]))

    def close(self) -> None:
        self._resources.close()


class _Client(Peer):
    """One connection from the bridge. It must show the token before it may use the tools."""

    def __init__(self, server: ToolServer) -> None:
        super().__init__("the agent's MCP client", server.tasks)
        self._server = server
        self._mcp: McpTools | None = None

    async def serve(self, link: socket.socket) -> None:
        source, sink = os.dup(link.fileno()), os.dup(link.fileno())
        self.attach(FileIO(source, "r"), FileIO(sink, "w"))
        try:
            await self.read()
        finally:
            self.fail(AbortedError("the MCP client is gone"))
            self.pipe.close_sink()

    def on_notification(self, method: str, params: Raw) -> None:
        server = self._server
        if self._mcp is not None:
            self._mcp.on_notification(method, params)
        elif method == "admit" and hmac.compare_digest(bytes(params), f'"{server.token}"'.encode()):
            self._mcp, server.reached = McpTools(server.tools, server.call_tool), True
        else:
            raise ProtocolError("it did not show the token")

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        if self._mcp is None:
            raise RpcError(INVALID_REQUEST, "these tools belong to another session")
        return await self._mcp.on_request(method, params, id)
