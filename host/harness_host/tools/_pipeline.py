"""The one way through which a tool runs, on every runtime.

policy → `before_tool_call` → approval → the tool → middleware → `after_tool_call` → transcript
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
from msgspec import Struct
from msgspec.structs import replace

from harness_host.config._tool_policy import ToolPolicy
from harness_host.plugins._hooks import Hooks, call_user_code
from harness_host.telemetry._tracing import Span
from harness_host.tools._validation import check_arguments
from harness_protocol import Approval, Tool, ToolCall, ToolResult, ToolStatus, Verdict, events
from harness_protocol.hooks import ToolCallEvent, ToolResultEvent, TurnContext


class _Refused(Exception):
    def __init__(self, reason: str, status: ToolStatus = "denied") -> None:
        super().__init__(reason)
        self.status = status


class Pipeline(Struct, kw_only=True):
    """Runs the host tool calls of one attempt, and decides whether its native calls may run.

    `acted` says that a tool which is not replay-safe may have run.
    """

    turn: TurnContext
    policy: ToolPolicy
    hooks: Hooks
    approve: Callable[[Approval], Awaitable[bool]]
    emit: Callable[[events.HarnessEvent], None]
    span_of: Callable[[str], Span]
    tools: Mapping[str, Tool] = {}
    acted: bool = False

    async def call(self, call: ToolCall) -> ToolResult:
        """Run a host tool. Whatever goes wrong is a failed result for the model."""
        self.emit(events.ToolStarted(call.id, call.name, call.arguments, native=False))
        status: ToolStatus
        try:
            tool, call = await self._admit(call)
        except _Refused as refusal:
            result, status = ToolResult(f"Not run: {refusal}.", is_error=True), refusal.status
        else:
            raw = await self._run(tool, call)
            result = await self.hooks.middleware(ToolResultEvent(self.turn, call, False, raw))
            status = "failed" if result.is_error else "completed"
        if not result.text.isascii():  # File names, for one, can hold lone surrogates.
            result = replace(result, text=result.text.encode(errors="replace").decode())
        await self.hooks.observe("after_tool_call", ToolResultEvent(self.turn, call, False, result))
        self.emit(events.ToolFinished(call.id, status, result.text, media=result.media))
        return result

    async def check(self, call: ToolCall) -> Verdict:
        """Decide whether a native tool may run."""
        try:
            self._check_policy(call)
            await self._clear(call, None)
        except _Refused as refusal:
            return Verdict(False, str(refusal))
        self.acted = True
        return Verdict(True)

    async def _admit(self, call: ToolCall) -> tuple[Tool, ToolCall]:
        self._check_policy(call)
        if (tool := self.tools.get(call.name)) is None:
            raise _Refused(f"there is no tool called {call.name}", "failed")
        _check_arguments(tool, call.arguments)
        return tool, await self._clear(call, tool)

    def _check_policy(self, call: ToolCall) -> None:
        if refusal := self.policy.refusal(call.name):
            raise _Refused(refusal)

    async def _clear(self, call: ToolCall, tool: Tool | None) -> ToolCall:
        """Run the `before_tool_call` hooks and get any approval, or raise `_Refused`.

        `tool` is None for a native call. Returns the call as the hooks left it.
        """
        decision = await self.hooks.before_tool_call(ToolCallEvent(self.turn, call, tool is None))
        if decision.block:
            raise _Refused(decision.reason or "a hook blocked the call")
        if decision.arguments is not None and decision.arguments != call.arguments:
            if tool is None:
                raise _Refused("a hook changed the arguments, which a native tool cannot follow")
            _check_arguments(tool, decision.arguments)
            call = replace(call, arguments=decision.arguments)
        if decision.require_approval or (tool is not None and tool.needs_approval):
            command = None if tool else call.arguments.get("command")
            approval = Approval(
                tool=call.name,
                arguments=call.arguments,
                command=command if isinstance(command, str) else None,
                reason=decision.reason,
            )
            if not await self.approve(approval):
                raise _Refused("approval was denied")
        return call

    async def _run(self, tool: Tool, call: ToolCall) -> ToolResult:
        self.acted |= not tool.replay_safe
        try:
            with anyio.move_on_after(tool.timeout or None), self.span_of(call.id).current():
                result: ToolResult = await call_user_code(tool.run, call.arguments, self.turn)
                return result
        except Exception as error:
            return ToolResult(f"{call.name} failed: {type(error).__name__}: {error}", is_error=True)
        return ToolResult(f"{call.name} timed out after {tool.timeout:g} s.", is_error=True)


def _check_arguments(tool: Tool, arguments: dict[str, Any]) -> None:
    if problem := check_arguments(tool, arguments):
        raise _Refused(problem, "failed")
