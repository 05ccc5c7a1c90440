"""Tools from the config's `mcp.servers`. All sessions share one connection to each server."""

import hashlib
import importlib
import importlib.util
import re
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from harness_host.config import Config, McpServer
from harness_protocol import Secrets, Tasks, Tool, ToolResult
from harness_protocol.errors import ConfigError, HandshakeError
from harness_protocol.hooks import TurnContext
from harness_protocol.transport import is_installed

if TYPE_CHECKING:
    from harness_host.tools.mcp._connection import McpConnection

_CONNECTION_MODULE = "harness_host.tools.mcp._connection"
_MAX_NAME_CHARS = 64


class McpServers:
    """The config's MCP servers, which are started when their tools are first needed."""

    def __init__(self, config: Config, tasks: Tasks, secrets: Secrets) -> None:
        self._config = config
        self._servers = [
            _Server(name, settings, tasks, secrets) for name, settings in config.mcp.servers.items()
        ]
        self._tools: list[Tool] | None = None

    async def tools(self) -> list[Tool]:
        """Every server's tools, fetched once.

        Raises `ConfigError` or `HandshakeError`. A failure is not cached, so a later call tries
        again.
        """
        if self._tools is None:
            for server in self._servers:
                self._config.require("mcp", "servers", server.name)
            await _import_sdk()
            for server in self._servers:
                server.start()
            self._tools = [tool for server in self._servers for tool in await server.tools()]
        return self._tools

    async def aclose(self) -> None:
        async with anyio.create_task_group() as group:
            for server in self._servers:
                group.start_soon(server.aclose)


async def _import_sdk() -> None:
    if importlib.util.find_spec("mcp") is None:
        raise ConfigError("mcp.servers needs the MCP SDK: pip install 'harness-host[mcp]'")
    # The import takes most of a second, so it runs on a thread, where it blocks no other session.
    await anyio.to_thread.run_sync(
        importlib.import_module, _CONNECTION_MODULE, abandon_on_cancel=True
    )


class _Server:
    """One configured MCP server, which is reconnected when it is needed and has gone away."""

    def __init__(self, name: str, settings: McpServer, tasks: Tasks, secrets: Secrets) -> None:
        self.name, self._settings, self._tasks, self._secrets = name, settings, tasks, secrets
        self._connection: McpConnection | None = None
        # `initialize` comes first: the newer `server/discover` makes some servers hang or exit.
        self._mode = "legacy"
        secrets.add_named(settings.env)
        secrets.add_named(settings.headers)
        secrets.add((settings.url or "").partition("?")[2])

    def start(self) -> "McpConnection":
        from harness_host.tools.mcp._connection import McpConnection

        if self._connection is None or self._connection.is_over:
            command = self._settings.command
            if command and not is_installed(command[0], self._settings.env):
                raise ConfigError(f"mcp.servers.{self.name}.command: {command[0]} is not installed")
            self._connection = McpConnection(self._settings, self._mode)
            self._tasks.spawn(self._connection.hold)
        return self._connection

    async def tools(self) -> list[Tool]:
        connection = await self._wait_ready(self._connection or self.start())
        return [
            Tool(
                name=_tool_name(self.name, listed.name),
                description=listed.description or "",
                input_schema=listed.input_schema,
                run=partial(self._call, listed.name),
                # The connection applies the timeout itself, so that it can tell one from an
                # interrupt.
                timeout=0,
            )
            for listed in connection.tools
        ]

    async def aclose(self) -> None:
        if self._connection is not None:
            await self._connection.aclose()

    async def _wait_ready(self, connection: "McpConnection") -> "McpConnection":
        await connection.settled.wait()
        if connection.was_refused and connection.mode == "legacy":
            self._mode = "auto"
            return await self._wait_ready(self.start())
        if connection.is_over:
            problem = self._secrets.redact(connection.problem)
            raise HandshakeError(
                f"MCP server {self.name} did not start: {problem}; check mcp.servers.{self.name}"
            )
        return connection

    async def _call(self, name: str, arguments: dict[str, Any], _: TurnContext) -> ToolResult:
        await self.start().close_if_hung()
        connection = await self._wait_ready(self.start())
        try:
            return await connection.call(name, arguments)
        except ConnectionError as error:
            problem = self._secrets.redact(str(error))
            return ToolResult(f"MCP server {self.name} failed: {problem}", is_error=True)


def _tool_name(server: str, tool: str) -> str:
    """`server__tool`. A name that had to be changed ends in a hash, so that no two collide."""
    name = f"{server}__{tool}"
    valid = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if valid == name and len(name) <= _MAX_NAME_CHARS:
        return name
    return f"{valid[: _MAX_NAME_CHARS - 7]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
