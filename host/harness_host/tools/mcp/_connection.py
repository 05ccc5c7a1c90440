"""One connection to an MCP server, through the official SDK."""

import base64
import json
import logging
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
import mcp
import pydantic
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage

from harness_host.config import McpServer
from harness_host.tools._process import LineProcess, open_process
from harness_host.tools._types import to_json
from harness_protocol import Media, ToolResult, __version__, open_tasks

START_SECONDS = 30
PROBE_SECONDS = 5
_STOP_SECONDS = 2
_MAX_EVENT_BYTES = 64 << 20

log = logging.getLogger("harness_host")


class McpConnection:
    """A connection to one MCP server, which stays open while one task runs `hold`.

    Once `settled` is set, either `tools` holds the server's tools or `problem` says what went
    wrong. `mode` is the SDK's handshake mode. `was_refused` says that the server answered with an
    error while we were connecting.
    """

    def __init__(self, settings: McpServer, mode: str) -> None:
        self._settings, self.mode = settings, mode
        self._life = anyio.CancelScope(deadline=anyio.current_time() + START_SECONDS)
        self._closing, self._closed = anyio.Event(), anyio.Event()
        self._is_suspect = self.was_refused = False
        self.settled = anyio.Event()
        self.tools: list[types.Tool] = []
        self.problem = ""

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
            self._end(_describe(error))
        finally:
            self._end(f"it gave no answer within {START_SECONDS:g} s")
            self.settled.set()
            self._closed.set()

    async def aclose(self) -> None:
        self._end("it was stopped")
        await self._closed.wait()

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Call one of the server's tools. Raises `ConnectionError` if it gives no result."""
        try:
            with anyio.move_on_after(self._settings.timeout_seconds):
                return _as_result(await self._client.call_tool(name, arguments))
            problem = f"it gave no answer within {self._settings.timeout_seconds:g} s"
        except Exception as error:
            problem = self.problem or _describe(error)
        self._is_suspect = True
        raise ConnectionError(problem)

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
            await self._transport(stack), client_info=me, cache=None, mode=self.mode
        )
        self._client = await stack.enter_async_context(client)
        try:
            page = await self._client.list_tools()
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND:
                raise
            return  # It has only resources or prompts.
        self.tools += page.tools
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            self.tools += page.tools

    async def _transport(self, stack: AsyncExitStack) -> Any:
        url, headers = self._settings.url, self._settings.headers
        if url is None:
            return self._open_stdio()
        if self._settings.transport == "sse":
            return sse_client(url, headers, max_sse_event_size=_MAX_EVENT_BYTES)
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
        return streamable_http_client(url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES)

    @asynccontextmanager
    async def _open_stdio(self) -> AsyncIterator[tuple[Any, Any]]:
        """Start the server under our guardian, and give the SDK the streams to talk to it.

        The SDK's own stdio transport would leave the server running after a `kill -9` of the host.
        """
        settings = self._settings
        heard, incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
        outgoing, said = anyio.create_memory_object_stream[SessionMessage](math.inf)
        async with (
            open_process(settings.command, env=settings.env, cwd=settings.cwd) as program,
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


def _as_result(result: types.CallToolResult) -> ToolResult:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if not parts and result.structured_content is not None:
        texts.append(to_json(result.structured_content))
    media = tuple(part for part in parts if isinstance(part, Media))
    return ToolResult("\n".join(texts), media, result.is_error)


def _part(block: types.ContentBlock) -> str | Media:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return Media(base64.b64decode(block.data), block.mime_type)
    if isinstance(block, types.ResourceLink):
        return f"{block.name}: {block.uri}"
    if isinstance(resource := block.resource, types.TextResourceContents):
        return resource.text
    mime_type = resource.mime_type or "application/octet-stream"
    return Media(base64.b64decode(resource.blob), mime_type, resource.uri.rpartition("/")[2])
