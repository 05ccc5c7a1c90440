"""The host's tools for one child, as an MCP server that only that child can reach.

The agent starts `_bridge.py` as a stdio server, which every ACP agent must support. That connects
to a socket in an owner-only directory, and shows a token that only this agent was given.
"""

import hmac
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from io import FileIO

import anyio
from msgspec import Raw

from harness_protocol import HarnessContext, ToolCall, ToolResult, ToolSpec
from harness_protocol.errors import AbortedError, ProtocolError, StorageError
from harness_protocol.mcp_tools import SERVER_NAME, McpTools
from harness_protocol.transport import INVALID_REQUEST, Peer, RequestId, RpcError

_BRIDGE = os.path.join(os.path.dirname(__file__), "_bridge.py")


class ToolServer:
    """Listens from its creation until `close`. `entry` goes into ACP's `mcpServers`."""

    def __init__(
        self,
        context: HarnessContext,
        tools: Sequence[ToolSpec],
        call_tool: Callable[[ToolCall], Awaitable[ToolResult]],
    ) -> None:
        self.tasks, self.tools, self.call_tool = context.tasks, tools, call_tool
        self.token = secrets.token_hex(16)
        self.reached = False
        self._life = anyio.CancelScope()
        with ExitStack() as stack:
            try:
                # Not in the state directory: a socket's path has room for only about 100 bytes.
                path = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='acp-'))}/mcp"
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(path)
                listener.listen()
            except OSError as error:
                raise StorageError(
                    f"cannot make a socket for host tools ({error}); "
                    "set TMPDIR to a short path that is writable"
                ) from None
            listener.setblocking(False)
            stack.enter_context(context.secrets.holding([self.token]))
            self.tasks.spawn(self._serve, listener, stack.pop_all())
        self.entry = {
            "name": SERVER_NAME,
            "command": sys.executable,
            "args": ["-IS", _BRIDGE, path],
            "env": [{"name": "HARNESS_HOST_TOOLS_TOKEN", "value": self.token}],
        }

    def close(self) -> None:
        self._life.cancel()

    async def _serve(self, listener: socket.socket, resources: ExitStack) -> None:
        with resources, self._life:
            async with anyio.create_task_group() as clients:
                while True:
                    await anyio.wait_readable(listener)
                    with suppress(BlockingIOError, ConnectionAbortedError):
                        clients.start_soon(_Client(self).serve, listener.accept()[0])


class _Client(Peer):
    def __init__(self, server: ToolServer) -> None:
        super().__init__("the agent's MCP client", server.tasks)
        self._server = server
        self._mcp: McpTools | None = None

    async def serve(self, link: socket.socket) -> None:
        with link:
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
