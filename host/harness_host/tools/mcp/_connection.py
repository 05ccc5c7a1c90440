"""One connection to an MCP server, through the official SDK."""

import json
import logging
import math
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import httpx2
import mcp
import pydantic
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import types
from mcp.client import NotificationFilter
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.message import SessionMessage
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from harness_host.config import McpServer
from harness_host.tools._process import LineProcess, open_process
from harness_host.tools.mcp._middleware import AS_TASK, ORIGINAL, keep_originals
from harness_host.tools.mcp._results import read_result
from harness_protocol import Tasks, ToolResult, __version__, open_tasks, run_in_thread
from harness_protocol.errors import ConfigError
from harness_protocol.http import Network
from harness_protocol.transport import Watchdog

START_SECONDS = 30
PROBE_SECONDS = 5
_STOP_SECONDS = 2
_MAX_EVENT_BYTES = 64 << 20

log = logging.getLogger("harness_host")


class McpConnection:
    """A connection to one MCP server, which stays open while one task runs `hold`.

    Once `settled` is set, either `tools` holds the tools as the server listed them, or `problem`
    says what went wrong. `mode` is the SDK's handshake mode. `was_refused` says that the server
    answered with an error while we were connecting, and `is_misconfigured` that the fault is in the
    settings or the environment.
    """

    def __init__(
        self, settings: McpServer, mode: str, tasks: Tasks, watchdog: Watchdog | None
    ) -> None:
        self._watchdog = watchdog
        self._settings, self._mode, self._tasks = settings, mode, tasks
        self._life = anyio.CancelScope(deadline=anyio.current_time() + START_SECONDS)
        self._closing, self._closed = anyio.Event(), anyio.Event()
        self._is_suspect = self.was_refused = self.is_misconfigured = False
        self._tools_changed = self._misses_changes = False
        self._relisted: anyio.Event | None = None
        self._relisting_deadline, self._relisting_problem = 0.0, ""
        self.settled = anyio.Event()
        self.tools: list[object] = []
        self.instructions = self.problem = ""

    @property
    def is_over(self) -> bool:
        return bool(self.problem)

    async def hold(self) -> None:
        try:
            with self._life:
                async with AsyncExitStack() as stack:
                    await self._connect(stack)
                    if not self.is_over:
                        self._life.deadline = math.inf
                    self.settled.set()
                    await self._closing.wait()
        except Exception as error:
            self.was_refused = not self.is_over and isinstance(_cause(error), MCPError)
            self.is_misconfigured = isinstance(_cause(error), ConfigError)
            self._end(_describe(error))
        finally:
            self._end(f"it gave no answer within {START_SECONDS:g} s")
            self.settled.set()
            self._closed.set()

    async def aclose(self) -> None:
        self._end("it was stopped")
        await self._closed.wait()

    async def refresh_tools(self) -> str:
        """Bring `tools` up to date if the server has changed them. Returns what went wrong.

        Callers share one request, and one short wait for it, so a slow server delays few turns.
        """
        is_due = (self._tools_changed or self._misses_changes) and not self.is_over
        if is_due and self._relisted is None:
            self._relisted = anyio.Event()
            self._relisting_deadline = anyio.current_time() + PROBE_SECONDS
            self._tasks.spawn(self._relist, self._relisted)
        if self._relisted is None:
            return ""
        with anyio.CancelScope(deadline=self._relisting_deadline):
            await self._relisted.wait()
            return self._relisting_problem
        return f"it gave no answer within {PROBE_SECONDS:g} s"

    async def call(self, name: str, arguments: dict[str, Any], *, as_task: bool) -> ToolResult:
        """Call one of the server's tools. Raises `ConnectionError` if it gives no result.

        That is a `ConnectionRefusedError` if an HTTP server has forgotten our session, as after a
        restart, and so did not run the tool.
        """
        failure = ConnectionError
        meta: Any = {AS_TASK: True} if as_task else None
        try:
            with anyio.move_on_after(self._settings.timeout_seconds):
                return read_result(
                    _original(await self._client.call_tool(name, arguments, meta=meta))
                )
            problem = f"it gave no answer within {self._settings.timeout_seconds:g} s"
        except Exception as error:
            problem = self.problem or _describe(error)
            # A task may have begun before the session was lost.
            if isinstance(error, SessionNotFoundError) and not as_task:
                failure = ConnectionRefusedError
        self._is_suspect = True
        raise failure(problem)

    async def close_if_hung(self) -> None:
        """After a failed call, probe the server, and close the connection if the probe fails too.

        One failed call is not enough to close it, since other sessions may be using the server.
        """
        if self._is_suspect:
            seconds = min(self._settings.timeout_seconds, PROBE_SECONDS)
            with anyio.move_on_after(seconds), suppress(Exception):
                await self._client.list_tools()
                self._is_suspect = False
        if self._is_suspect:
            self._end("it stopped answering")
            await self._closed.wait()

    def _end(self, problem: str) -> None:
        self.problem = self.problem or problem
        self._life.deadline = min(self._life.deadline, anyio.current_time() + _STOP_SECONDS)
        self._closing.set()

    async def _connect(self, stack: AsyncExitStack) -> None:
        me = types.Implementation(name="harness-host", version=__version__)
        client = mcp.Client(
            await self._transport(stack),
            client_info=me,
            cache=None,
            mode=self._mode,
            middleware=[keep_originals, NotificationFilter(self._on_notification)],
            validate_tool_results=False,
        )
        self._client = await stack.enter_async_context(client)
        self.instructions = client.instructions or ""
        tools = client.server_capabilities.tools
        if client.protocol_version in MODERN_PROTOCOL_VERSIONS and tools and tools.list_changed:
            (await stack.enter_async_context(open_tasks())).spawn(self._subscribe)
        try:
            await self._list_tools()
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND:  # Then it has only resources or prompts.
                raise

    def _on_notification(self, message: Any) -> Any:
        self._tools_changed |= message.method == "notifications/tools/list_changed"
        return message

    async def _subscribe(self) -> None:
        """Ask to hear of changed tools, which a modern server does not announce otherwise."""
        with suppress(Exception):
            async with self._client.listen(tools_list_changed=True) as changes:
                self._tools_changed = True
                async for _ in changes:
                    self._tools_changed = True
        self._misses_changes = True

    async def _list_tools(self) -> None:
        self._tools_changed = False
        page = await self._client.list_tools()
        tools, cursors = [*page.tools], set()
        while page.next_cursor and page.next_cursor not in cursors:
            cursors.add(page.next_cursor)
            page = await self._client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        self.tools = [_original(tool) for tool in tools]

    async def _relist(self, done: anyio.Event) -> None:
        problem = f"it gave no answer within {self._settings.timeout_seconds:g} s"
        try:
            with anyio.move_on_after(self._settings.timeout_seconds):
                await self._list_tools()
                problem = ""
        except Exception as error:
            problem = self.problem or _describe(error)
        self._tools_changed |= bool(problem)
        self._relisted, self._relisting_problem = None, problem
        done.set()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        url, headers = self._settings.url, self._settings.headers
        if url is None:
            return self._open_stdio()
        options = await run_in_thread(Network.of(url).client_options)
        new_client = partial(httpx2.AsyncClient, **options)
        if self._settings.transport == "sse":
            return self._open_sse(url, new_client)
        http = await stack.enter_async_context(new_client(headers=headers, timeout=None))
        return streamable_http_client(url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES)

    @asynccontextmanager
    async def _open_sse(self, url: str, new_client: Any) -> AsyncIterator[tuple[Any, Any]]:
        """The SDK's SSE transport, which by itself would not tell us that its stream has ended."""
        heard, incoming = anyio.create_memory_object_stream[Any](math.inf)

        async def relay(events: AsyncIterable[object]) -> None:
            with heard, suppress(anyio.BrokenResourceError):
                async for event in events:
                    await heard.send(event)
                self._end("it closed the connection")

        transport = sse_client(
            url,
            self._settings.headers,
            httpx_client_factory=new_client,
            max_sse_event_size=_MAX_EVENT_BYTES,
        )
        with heard, incoming:
            async with transport as (events, outgoing), open_tasks() as tasks:
                tasks.spawn(relay, events)
                yield incoming, outgoing

    @asynccontextmanager
    async def _open_stdio(self) -> AsyncIterator[tuple[Any, Any]]:
        """Start the server under our guardian, and give the SDK the streams to talk to it.

        The SDK's own stdio transport would leave the server running after a `kill -9` of the host.
        """
        settings = self._settings
        heard, incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
        outgoing, said = anyio.create_memory_object_stream[SessionMessage](math.inf)
        async with (
            open_process(
                settings.command, env=settings.env, cwd=settings.cwd, watchdog=self._watchdog
            ) as program,
            open_tasks() as tasks,
        ):
            tasks.spawn(self._listen, program, heard)
            tasks.spawn(_speak, program, said)
            with incoming, outgoing:
                yield incoming, outgoing
                await program.stop()

    async def _listen(self, program: LineProcess, heard: ObjectSendStream[SessionMessage]) -> None:
        async with heard:
            async for line in program.lines:
                try:
                    # Unlike pydantic's parser, `json` accepts the lone surrogate that is left when
                    # a server cuts a string in the middle of an emoji.
                    data = json.loads(line.decode(errors="replace"))
                    message = types.jsonrpc_message_adapter.validate_python(data, by_name=False)
                except (ValueError, RecursionError):
                    log.debug("an MCP server wrote %d bytes that are no message", len(line))
                    continue
                with suppress(anyio.BrokenResourceError):
                    await heard.send(SessionMessage(message))
            self._end(await program.stop())


async def _speak(program: LineProcess, said: ObjectReceiveStream[SessionMessage]) -> None:
    async with said:
        async for item in said:
            program.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode())


def _original(stand_in: types.Tool | types.CallToolResult) -> Any:
    return (stand_in.meta or {})[ORIGINAL]


def _cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (error.__cause__ or error) if isinstance(error, ConnectionClosedError) else error


def _describe(error: BaseException) -> str:
    cause = _cause(error)
    if isinstance(cause, pydantic.ValidationError):
        first = cause.errors()[0]
        return (
            f"its {cause.title} is not valid at {'.'.join(map(str, first['loc']))}: {first['msg']}"
        )
    return str(cause) or type(cause).__name__
