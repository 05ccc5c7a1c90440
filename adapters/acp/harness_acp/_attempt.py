"""One attempt as an ACP prompt: sent, watched, steered and, if need be, cancelled."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio
from msgspec.structs import replace

from harness_acp import _wire as wire
from harness_acp._connection import BETWEEN_TURNS_SECONDS, LINGER_SECONDS, AcpConnection
from harness_acp._failures import is_unknown_session
from harness_acp._modes import SANDBOXED
from harness_acp._permissions import Permissions
from harness_acp._questions import elicit
from harness_acp._recall import AgentText
from harness_acp._session import as_message, keep_mode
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
from harness_protocol import _acp as acp
from harness_protocol.deadlines import NATIVE_STOP_SECONDS
from harness_protocol.errors import AbortedError
from harness_protocol.transport import Notices, RpcError

T = TypeVar("T")

CANCEL_GRACE_SECONDS = NATIVE_STOP_SECONDS - 1  # The rest is for killing an agent that goes on.
_TICK_SECONDS = 0.25
_STEER_TRIES = 20
_STEER_PAUSE_SECONDS = 0.1
_MOST_PROMPTS = 10
_GO_ON = "This did not end your task. Go on without that call, and do not try it in another way."


class AcpAttempt:
    """Runs one prompt in the child's session, and serves the agent's requests meanwhile."""

    def __init__(self, connection: AcpConnection, attempt: Attempt, host: HostLink) -> None:
        self._connection, self._attempt, self._host = connection, attempt, host
        sandboxed = connection.modes is not None and connection.modes.current in SANDBOXED
        self.translator = Translator(attempt, host.emit, sandboxed=sandboxed)
        self.emit, self.on_update = self.translator.emit, self.translator.feed
        self.on_cost = self.translator.add_cost
        self.notices = Notices(self.emit)
        self._permissions = Permissions(
            attempt,
            host,
            self.translator.calls,
            asks_first=connection.settings.asks_first,
            asks_for_folders=connection.agent.asks_for_folders,
        )
        self._replied = anyio.Event()
        self._reply: acp.PromptReply | HostError = AbortedError("the prompt was never sent")
        self._waits: set[anyio.Event] = set()
        self._tasks = anyio.create_task_group()
        self._over = self._stopping = self.closed_child = False

    @property
    def session_lost(self) -> bool:
        """Whether the agent turned the prompt away as it would for a session that it lacks."""
        refused = isinstance(self._reply, RpcError) and is_unknown_session(self._reply)
        return refused and not self.translator.heard

    async def run(self, prompt: object, on_sent: Callable[[], None]) -> AttemptResult:
        """Send the prompt and see it to its end. From `on_sent` on, the turn can be steered."""
        connection = self._connection
        await connection.settle(BETWEEN_TURNS_SECONDS)
        connection.listener, connection.said = self, AgentText()
        connection.warnings.deliver()
        connection.tasks.spawn(self._send, prompt, on_sent)
        try:
            await self._wait_reply()
            connection.end_duty(replied=True)
            await connection.settle(LINGER_SECONDS)
            return self._result()
        finally:
            try:
                if not self._replied.is_set():
                    await self._cancel()
            finally:
                self._withdraw()
                connection.listener = None
                connection.end_duty(replied=False)
                self.translator.abandon()

    async def steer(self, text: str) -> bool:
        """Add a user's message to the turn. False if the agent did not take it."""
        connection = self._connection
        params = {
            "sessionId": connection.session_id,
            "prompt": [{"type": "text", "text": as_message(text)}],
            "_meta": {"steering": {"idleBehavior": "promptRequired"}},  # Else it starts a turn.
        }
        for _ in range(_STEER_TRIES):
            if self._over or self._replied.is_set() or not connection.steers:
                break
            reply = await connection.request("_session/steering", params, wire.SteerReply)
            if reply.outcome == "startedNewTurn":
                connection.stop_own_turn()
            if reply.outcome != "promptRequired":
                return reply.outcome == "injected"
            await anyio.sleep(_STEER_PAUSE_SECONDS)  # It may not have begun on our prompt yet.
        return False

    def on_mode(self) -> None:
        self._connection.tasks.spawn(self._restore_mode)

    async def on_elicitation(self, request: wire.Elicitation) -> object:
        return await self._serve(partial(elicit, request, self._host)) or wire.DISMISSED

    async def on_permission(self, request: acp.PermissionRequest) -> object:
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
        if subagent := self.translator.calls.served(call.name):
            call = replace(call, subagent=subagent)
        return await self._host.call_tool(call)

    async def _restore_mode(self) -> None:
        """The agent may have changed its own mode. If it will not go back, it must not go on."""
        connection = self._connection
        if connection.listener is not self or connection.modes is None:
            return
        taken = connection.modes.current
        try:
            if await keep_mode(connection, self._attempt):
                self.emit(events.Notice(f"the agent took the mode {taken}, and was set back"))
        except HostError as error:
            connection.fail(error)

    def _withdraw(self) -> None:
        self._over = True
        for done in self._waits:
            done.set()

    async def _send(self, prompt: object, on_sent: Callable[[], None]) -> None:
        connection = self._connection
        try:
            await self._restore_mode()  # A report of a change may have come since the set-up.
            on_sent()
            for _ in range(_MOST_PROMPTS):
                if self._stopping:
                    return
                params = {"sessionId": connection.session_id, "prompt": prompt}
                reply = await connection.request(
                    "session/prompt", params, acp.PromptReply, lane="waiting"
                )
                if (prompt := self._sequel(reply)) is None:
                    self._reply = reply
                    return
                self.translator.count(reply)
                self.translator.end_message()
            self._reply = AbortedError(
                f"{connection.name} cancelled its turn over a denial {_MOST_PROMPTS} times; allow "
                "what it asks for, or reword the request"
            )
        except HostError as error:
            self._reply = error
        finally:
            connection.spoke_at = anyio.current_time()
            self._replied.set()

    def _sequel(self, reply: acp.PromptReply) -> object:
        """The prompt that takes the turn up again, if the agent took a denial for an interrupt.

        codex-acp offers no other way to reject a command or an edit.
        """
        refusals, self._permissions.refusals = self._permissions.refusals, []
        if self._stopping or reply.stop_reason != "cancelled" or not refusals:
            return None
        return [{"type": "text", "text": "\n".join([*refusals, _GO_ON])}]

    async def _wait_reply(self) -> None:
        connection = self._connection
        async with self._tasks as group:
            group.start_soon(self._tick)
            try:
                await connection.wait_alive(
                    self._replied, self._probe, lambda: max(connection.read_at, connection.spoke_at)
                )
            finally:
                self._stopping = True  # At once, since the group may take a while to wind down.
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
        """Ask the agent to stop. If it does not, or may have left a command running, end it."""
        connection, calls = self._connection, self.translator.calls
        calls.stopping = True
        try:
            with anyio.move_on_after(CANCEL_GRACE_SECONDS, shield=True):
                connection.notify("session/cancel", {"sessionId": connection.session_id})
                self._withdraw()
                await self._replied.wait()
        finally:
            if not self._replied.is_set():
                connection.fail(AbortedError(f"{connection.name} ignored a cancellation"))
        if isinstance(self._reply, acp.PromptReply):
            self.translator.count(self._reply)
        # An agent kills only the command that it is waiting for, and not what that one detached.
        if connection.failure is not None or calls.ran_command:
            self.closed_child = True
            await connection.aclose()

    def _result(self) -> AttemptResult:
        connection, reply = self._connection, self._reply
        if isinstance(reply, RpcError):
            if (told := self.translator.retract(reply)) not in reply.message:
                reply = RpcError(reply.code, f"{reply.message} ({told})", reply.data)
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
