"""One attempt as an ACP prompt: sent, watched and, if need be, cancelled."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio

from harness_acp import _wire as wire
from harness_acp._connection import AcpConnection
from harness_acp._permissions import Permissions
from harness_acp._translator import Translator
from harness_protocol import (
    Attempt,
    AttemptResult,
    HostError,
    HostLink,
    ToolCall,
    ToolResult,
    events,
)
from harness_protocol.deadlines import NATIVE_STOP_SECONDS
from harness_protocol.errors import AbortedError
from harness_protocol.transport import INVALID_PARAMS, Notices, RpcError

T = TypeVar("T")

# Updates do not name their turn, and some agents send a last one after the reply. So a turn ends
# only after a short silence. The next prompt waits for a longer one, and what came in between is
# dropped.
LINGER_SECONDS = 0.05
BETWEEN_TURNS_SECONDS = 0.3
CANCEL_GRACE_SECONDS = NATIVE_STOP_SECONDS - 1  # The rest is for killing an agent that goes on.
_TICK_SECONDS = 0.25
_UNKNOWN_SESSION = (wire.RESOURCE_NOT_FOUND, INVALID_PARAMS)


class AcpAttempt:
    """Runs one prompt in the child's session, and serves the agent's requests meanwhile."""

    def __init__(self, connection: AcpConnection, attempt: Attempt, host: HostLink) -> None:
        self._connection, self._host = connection, host
        self.translator = Translator(attempt, host.emit)
        self.emit, self.on_update = self.translator.emit, self.translator.feed
        self.notices = Notices(self.emit)
        self._permissions = Permissions(
            attempt, host, self.translator.calls, asks_first=connection.settings.asks_first
        )
        self._replied = anyio.Event()
        self._reply: wire.PromptReply | HostError = AbortedError("the prompt was never sent")
        self._waits: set[anyio.Event] = set()
        self._tasks = anyio.create_task_group()
        self._over = False

    @property
    def session_lost(self) -> bool:
        """Whether the agent turned the prompt away as it would for a session that it lacks."""
        refused = isinstance(self._reply, RpcError) and self._reply.code in _UNKNOWN_SESSION
        return refused and not self.translator.heard

    async def run(self, prompt: object) -> AttemptResult:
        connection = self._connection
        await connection.settle(BETWEEN_TURNS_SECONDS)
        connection.listener = self
        connection.warnings.deliver()
        connection.tasks.spawn(self._send, prompt)
        try:
            await self._wait_reply()
            await connection.settle(LINGER_SECONDS)
            return self._result()
        finally:
            try:
                if not self._replied.is_set():
                    await self._cancel()
            finally:
                self._withdraw()
                connection.listener = None
                self.translator.abandon()

    async def on_permission(self, request: wire.PermissionRequest) -> object:
        return await self._serve(partial(self._permissions.answer, request)) or wire.CANCELLED

    async def on_tool(self, call: ToolCall) -> ToolResult:
        result = await self._serve(partial(self._call_tool, call))
        return result or ToolResult("The turn is over.", is_error=True)

    async def _serve(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Work on a request of the agent. Returns None if the turn ends first.

        The work runs among the turn's own tasks, so that an interrupt cancels it. In any other task
        it would get the host's refusal, and pass that on as if a person had said no.
        """
        if self._over:
            return None
        outcome: T | None = None
        done, working = anyio.Event(), anyio.CancelScope()

        async def job() -> None:
            nonlocal outcome
            with working:
                outcome = await work()
                done.set()

        self.translator.heard = True
        self.translator.end_message()
        self._tasks.start_soon(job)
        self._waits.add(done)
        try:
            await done.wait()
        finally:
            working.cancel()
            self._waits.remove(done)
            self._connection.spoke_at = anyio.current_time()
        return None if self._over else outcome

    async def _call_tool(self, call: ToolCall) -> ToolResult:
        self.translator.calls.served(call.name)
        return await self._host.call_tool(call)

    def _withdraw(self) -> None:
        self._over = True
        for done in self._waits:
            done.set()

    async def _send(self, prompt: object) -> None:
        connection = self._connection
        params = {"sessionId": connection.session_id, "prompt": prompt}
        try:
            if not self._over:
                self._reply = await connection.request(
                    "session/prompt", params, wire.PromptReply, lane="waiting"
                )
        except HostError as error:
            self._reply = error
        finally:
            connection.spoke_at = anyio.current_time()
            self._replied.set()

    async def _wait_reply(self) -> None:
        connection = self._connection
        async with self._tasks as group:
            group.start_soon(self._tick)
            await connection.wait_alive(
                self._replied, self._probe, lambda: max(connection.read_at, connection.spoke_at)
            )
            self._withdraw()
            group.cancel_scope.cancel()

    async def _tick(self) -> None:
        while True:
            await anyio.sleep(_TICK_SECONDS)
            self.translator.calls.tick()

    async def _probe(self) -> None:
        # An agent that is waiting for our answer is rightly silent, and may mistake a ping for it.
        if not self._waits:
            await self._connection.probe()

    async def _cancel(self) -> None:
        """Ask the agent to stop, and kill it if it does not."""
        connection = self._connection
        try:
            with anyio.move_on_after(CANCEL_GRACE_SECONDS, shield=True):
                connection.notify("session/cancel", {"sessionId": connection.session_id})
                self._withdraw()
                await self._replied.wait()
        finally:
            if not self._replied.is_set():
                connection.fail(AbortedError(f"{connection.name} ignored a cancellation"))

    def _result(self) -> AttemptResult:
        connection, reply = self._connection, self._reply
        if isinstance(reply, RpcError):
            return self.translator.fail(connection.classify(reply))
        if isinstance(reply, HostError):
            return self.translator.fail(reply, in_doubt=reply.kind != "input")
        if connection.tool_server is not None and not connection.tool_server.reached:
            self.emit(
                events.Notice(
                    f"{connection.harness} did not connect to the host's tools; check that its own "
                    "settings allow MCP servers in this workspace"
                )
            )
        return self.translator.complete(reply)
