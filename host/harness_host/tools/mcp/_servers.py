"""Tools from MCP servers. All the turns that use a server share one connection to it."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import anyio

from harness_host.config import Config, McpServer
from harness_host.tools.mcp._listing import ListedTool, Listing
from harness_protocol import (
    Secrets,
    Tasks,
    Tool,
    ToolResult,
    Waits,
    delay_forks,
    plain_text,
    run_in_thread,
)
from harness_protocol.errors import AbortedError, ConfigError, HandshakeError, HostError
from harness_protocol.hooks import TurnContext
from harness_protocol.http import Network
from harness_protocol.transport import Origin, Watchdog, is_installed

if TYPE_CHECKING:
    from harness_host.tools.mcp._connection import McpConnection

# How long turns wait for the start of a server that is not required.
PATIENCE_SECONDS = 10.0
FIRST_BACKOFF_SECONDS = 5.0
_LONGEST_BACKOFF_SECONDS = 300.0
_CONNECTION_MODULE = "harness_host.tools.mcp._connection"


class McpServers:
    """Some MCP servers, which are started when their tools are first needed.

    `servers` has their settings by name. `config` is given if they come from there.
    """

    def __init__(
        self,
        servers: Mapping[str, McpServer],
        config: Config | None,
        tasks: Tasks,
        secrets: Secrets,
        watchdog: Watchdog | None,
    ) -> None:
        self._servers = [
            _Server(name, settings, config, tasks, secrets, watchdog)
            for name, settings in servers.items()
        ]
        self._has_sdk = False

    async def start(self) -> None:
        """Start those that a new turn calls for, without waiting for them."""
        if self._servers and not self._has_sdk:
            await _import_sdk()
            self._has_sdk = True
        for server in self._servers:
            server.start_for_turn()

    async def tools(self) -> list[Tool]:
        """The tools that the servers have now. The current `Waits` is warned of any left out.

        Raises `ConfigError` or `HandshakeError` if a required server does not start. A later call
        tries again.
        """
        await self.start()
        tools: dict[str, Tool] = {}
        for server in self._servers:
            for tool in await server.tools():
                if tools.setdefault(tool.name, tool) is not tool:
                    Waits.current().warn(
                        f"the tool {tool.name} of MCP server {server.name} is left out: "
                        "a tool of another server has that name"
                    )
        return list(tools.values())

    async def aclose(self) -> None:
        async with anyio.create_task_group() as group:
            for server in self._servers:
                group.start_soon(server.aclose)


async def _import_sdk() -> None:
    if importlib.util.find_spec("mcp") is None:
        raise ConfigError("MCP servers need the MCP SDK: pip install 'harness-host[mcp]'")
    # The import takes most of a second, so it runs on a thread, where it blocks no other session.
    await run_in_thread(
        delay_forks()(importlib.import_module), _CONNECTION_MODULE, abandon_on_cancel=True
    )


def _watch(settings: McpServer) -> Callable[[], bool]:
    """A check of whether anything that a start depends on has changed since now."""
    if (url := settings.url) is None:
        return Origin(settings.command, settings.env, settings.cwd).has_changed
    try:
        network = Network.of(url)
    except ValueError:  # The URL is not valid, which the start will report.
        return lambda: False
    return lambda: Network.of(url) != network


class _Start:
    """One try to start a server. Once it is `done`, it has a `connection` or a `failure`.

    Turns that can do without the server wait for it only until `deadline`.
    """

    def __init__(self, settings: McpServer, patience: float) -> None:
        self.is_outdated = _watch(settings)
        self.deadline = anyio.current_time() + patience
        self.done = anyio.Event()
        self.connection: McpConnection | None = None
        self.failure: HostError | None = None

    @property
    def is_over(self) -> bool:
        return self.done.is_set() and (self.connection is None or self.connection.is_over)

    async def wait(self) -> "McpConnection":
        await self.done.wait()
        if self.failure is not None:
            raise HostError.from_info(self.failure.info)  # A copy: each turn attaches its result.
        assert self.connection is not None
        return self.connection


class _Server:
    """One MCP server, which is started again when it has gone away or is outdated.

    A server may keep state from one call to the next, such as an open page. So an outdated one is
    kept until the attempts that have called it are over.
    """

    def __init__(
        self,
        name: str,
        settings: McpServer,
        config: Config | None,
        tasks: Tasks,
        secrets: Secrets,
        watchdog: Watchdog | None,
    ) -> None:
        self._settings, self._watchdog = settings, watchdog
        self.name, self._config, self._tasks, self._secrets = name, config, tasks, secrets
        self._start: _Start | None = None
        self._connection: McpConnection | None = None
        self._listing: Listing | None = None
        self._failure: HostError | None = None
        self._retry_at, self._backoff = 0.0, FIRST_BACKOFF_SECONDS
        self._listers = 0
        self._callers: WeakSet[Waits] = WeakSet()
        self._closed = False
        secrets.add_named(settings.env)
        secrets.add_named(settings.headers)
        secrets.add((settings.url or "").partition("?")[2])

    def start_for_turn(self) -> None:
        """Start the server if a new turn calls for that. It does not wait."""
        start = self._start
        if start is None or (start.done.is_set() and self._is_idle and start.is_outdated()):
            self._listing = self._failure = None
            self._begin()
        elif start.is_over and self._settings.required:
            if self._listing is None:  # Otherwise the next call of one of its tools starts it.
                self._begin()
        elif start.is_over and anyio.current_time() >= self._retry_at:
            self._begin()

    async def tools(self) -> list[Tool]:
        assert self._start is not None
        start, warn = self._start, Waits.current().warn
        with self._while_listing():
            if self._settings.required and self._listing is None:
                await start.wait()
            elif not self._settings.required:
                with anyio.CancelScope(deadline=start.deadline):
                    await start.done.wait()
                if start.failure or not start.done.is_set():
                    problem = self._failure or f"MCP server {self.name} is still starting"
                    warn(f"{problem}; this turn runs without its tools")
                    return []
            if start.connection is not None:
                if problem := await start.connection.refresh_tools():
                    warn(f"MCP server {self.name} did not list its changed tools: {problem}")
                self._adopt(start.connection)
        assert self._listing is not None
        for warning in self._listing.warnings:
            warn(warning)
        return self._listing.tools

    async def aclose(self) -> None:
        self._closed = True
        if self._connection is not None:
            await self._connection.aclose()

    @property
    def _is_idle(self) -> bool:
        return not self._listers and all(caller.is_over for caller in self._callers)

    @contextmanager
    def _while_listing(self) -> Iterator[None]:
        self._listers += 1
        try:
            yield
        finally:
            self._listers -= 1

    def _begin(self) -> _Start:
        # A server that failed last time is not waited for again.
        self._start = _Start(self._settings, 0 if self._failure else PATIENCE_SECONDS)
        # A server serves many turns, so it must not keep the context variables of the first.
        Context().run(self._tasks.spawn, self._settle, self._start)
        return self._start

    async def _settle(self, start: _Start) -> None:
        try:
            start.connection = await self._connect()
            self._adopt(start.connection)
            self._failure, self._backoff = None, FIRST_BACKOFF_SECONDS
        except HostError as error:
            start.failure = self._failure = error
            self._retry_at = anyio.current_time() + self._backoff
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)
        finally:
            start.done.set()

    async def _connect(self) -> "McpConnection":
        from harness_host.tools.mcp._connection import McpConnection

        # `initialize` comes first: the newer `server/discover` makes some servers hang or exit.
        for mode in ("legacy", "auto"):
            if self._connection is not None:
                await self._connection.aclose()  # It may hold a port or a lock.
            self._check_settings()
            connection = McpConnection(self._settings, mode, self._tasks, self._watchdog)
            self._connection = connection
            self._tasks.spawn(connection.hold)
            await connection.settled.wait()
            if not connection.is_over:
                return connection
            if not connection.was_refused:
                break
        failure = (
            f"MCP server {self.name} did not start: {self._secrets.redact(connection.problem)}"
        )
        if connection.is_misconfigured:
            raise ConfigError(failure)
        raise HandshakeError(
            f"{failure}; check mcp.servers.{self.name}" if self._config else failure
        )

    def _check_settings(self) -> None:
        if self._closed:
            raise AbortedError("the host is closed")
        if self._config is not None:
            self._config.require("mcp", "servers", self.name)
        command = self._settings.command
        if command and not is_installed(command[0], self._settings.env):
            place = (
                f"mcp.servers.{self.name}.command" if self._config else f"MCP server {self.name}"
            )
            raise ConfigError(f"{place}: {command[0]} is not installed")

    def _adopt(self, connection: "McpConnection") -> None:
        if self._listing is None or self._listing.listed is not connection.tools:
            advice = plain_text(connection.instructions).strip()
            self._listing = Listing(self.name, self._settings, connection.tools, self._call, advice)

    async def _call(
        self, tool: ListedTool, arguments: dict[str, Any], _: TurnContext
    ) -> ToolResult:
        self._callers.add(Waits.current())
        try:
            with suppress(ConnectionRefusedError):  # It did not run, so a new session may try.
                return await self._try_call(tool, arguments)
            return await self._try_call(tool, arguments)
        except ConnectionError as error:
            problem = self._secrets.redact(str(error))
            return ToolResult(f"MCP server {self.name} failed: {problem}", is_error=True)

    async def _try_call(self, tool: ListedTool, arguments: dict[str, Any]) -> ToolResult:
        assert self._start is not None
        if self._start.connection is not None:
            await self._start.connection.close_if_hung()
        connection = await (self._begin() if self._start.is_over else self._start).wait()
        return await connection.call(tool.name, arguments, as_task=tool.needs_task)
