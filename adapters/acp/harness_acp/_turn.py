"""One prompt, from sending it to its reply: updates, permissions, host tools and cancellation."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio

from harness_acp import _wire as wire
from harness_acp._agent import CANCELLED, Agent
from harness_acp._call import Call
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
from harness_protocol.errors import AbortedError
from harness_protocol.transport import INVALID_PARAMS, RpcError

T = TypeVar("T")

# Updates do not name their turn, and some agents send a last one after the reply. What follows
# closely still counts for its turn; the next prompt waits out a longer quiet, and drops the rest.
LINGER_SECONDS = 0.05
BETWEEN_TURNS_SECONDS = 0.3
CANCEL_GRACE_SECONDS = 2.0
_TICK_SECONDS = 0.25
_UNKNOWN_SESSION = (wire.RESOURCE_NOT_FOUND, INVALID_PARAMS)


class Turn:
    def __init__(self, agent: Agent, attempt: Attempt, host: HostLink) -> None:
        self._agent, self._attempt, self._host = agent, attempt, host
        self.translator = Translator(attempt, host.emit)
        self.emit, self.on_update = self.translator.emit, self.translator.feed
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
        agent = self._agent
        await agent.settle(BETWEEN_TURNS_SECONDS)
        agent.listener = self
        agent.tasks.spawn(self._send, prompt)
        try:
            await self._wait_reply()
            await agent.settle(LINGER_SECONDS)
            return self._result()
        finally:
            try:
                if not self._replied.is_set():
                    await self._cancel()
            finally:
                self._withdraw()
                agent.listener = None
                self.translator.abandon()

    async def on_permission(self, request: wire.PermissionRequest) -> object:
        return await self._serve(partial(self._permit, request)) or CANCELLED

    async def on_tool(self, call: ToolCall) -> ToolResult:
        result = await self._serve(partial(self._call_tool, call))
        return result or ToolResult("The turn is over.", is_error=True)

    async def _serve(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Work on a request of the agent. None if the turn ends first.

        It runs among the turn's own tasks, so that an interrupt cancels it. In any other task, it
        would get the host's refusal, and pass that on as a person's no.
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
            self._agent.spoke_at = anyio.current_time()
        return None if self._over else outcome

    async def _call_tool(self, call: ToolCall) -> ToolResult:
        self.translator.calls.served(call.name)
        return await self._host.call_tool(call)

    async def _permit(self, request: wire.PermissionRequest) -> object:
        """Choose a `once` option. An `always` would outlive the policy that chose it."""
        options = {option.kind: option.option_id for option in request.options}
        call = self.translator.calls.asked(request.tool_call)
        objection = await self._objection(call, can_allow="allow_once" in options)
        if objection is not None:
            self.translator.calls.deny(call, objection)
        chosen = options.get("allow_once" if objection is None else "reject_once")
        if chosen is None:
            return CANCELLED
        return {"outcome": {"outcome": "selected", "optionId": chosen}}

    async def _objection(self, call: Call, *, can_allow: bool) -> str | None:
        if not can_allow:
            return "the agent offered no way to allow just this call"
        if call.named_host_tool(tool.name for tool in self._attempt.tools):
            return None  # The host applies its policy when the call itself arrives.
        if self._attempt.check_tools:
            verdict = await self._host.check_tool(ToolCall(call.id, call.name, call.arguments))
            if not verdict.allowed:
                return verdict.reason or "the host's policy forbids it"
        # Without `asksFirst`, `full` is the only level on offer, so choosing it waives nothing.
        if self._attempt.access == "full" and self._agent.settings.asks_first:
            return None
        return None if await self._host.approve(call.approval()) else "it was not approved"

    def _withdraw(self) -> None:
        self._over = True
        for done in self._waits:
            done.set()

    async def _send(self, prompt: object) -> None:
        agent = self._agent
        params = {"sessionId": agent.session_id, "prompt": prompt}
        try:
            if not self._over:
                self._reply = await agent.request(
                    "session/prompt", params, wire.PromptReply, lane="waiting"
                )
        except HostError as error:
            self._reply = error
        finally:
            agent.spoke_at = anyio.current_time()
            self._replied.set()

    async def _wait_reply(self) -> None:
        agent = self._agent
        async with self._tasks as group:
            group.start_soon(self._tick)
            await agent.wait_alive(
                self._replied, self._probe, lambda: max(agent.read_at, agent.spoke_at)
            )
            self._withdraw()
            group.cancel_scope.cancel()

    async def _tick(self) -> None:
        while True:
            await anyio.sleep(_TICK_SECONDS)
            self.translator.calls.tick()

    async def _probe(self) -> None:
        # An agent that waits for us owes no sign of life, and could take a ping for our answer.
        if not self._waits:
            await self._agent.pulse.probe()

    async def _cancel(self) -> None:
        """Ask the agent to stop, and kill it if it does not."""
        agent = self._agent
        try:
            with anyio.move_on_after(CANCEL_GRACE_SECONDS, shield=True):
                agent.notify("session/cancel", {"sessionId": agent.session_id})
                self._withdraw()
                await self._replied.wait()
        finally:
            if not self._replied.is_set():
                agent.fail(AbortedError(f"{agent.name} ignored a cancellation"))

    def _result(self) -> AttemptResult:
        agent, reply = self._agent, self._reply
        if agent.noise is not None:
            self.emit(events.Notice(f"skipped output of {agent.harness}: {agent.noise!r}"))
            agent.noise = None
        if isinstance(reply, RpcError):
            return self.translator.fail(agent.explain(reply))
        if isinstance(reply, HostError):
            return self.translator.fail(reply, in_doubt=reply.kind != "input")
        if agent.tool_server is not None and not agent.tool_server.reached:
            self.emit(
                events.Notice(
                    f"{agent.harness} did not connect to the host's tools; check that its own "
                    "settings allow MCP servers in this workspace"
                )
            )
        return self.translator.complete(reply)
