"""The one way through which a tool runs, on every runtime.

budget → policy → `before_tool_call` → approval → tool → middleware → `after_tool_call` → transcript
"""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol

import anyio
import anyio.lowlevel
from msgspec import Struct
from msgspec.structs import replace

from harness_host.config._tool_policy import ToolPolicy
from harness_host.plugins._hooks import Hooks, call_user_code
from harness_host.telemetry._tracing import Span
from harness_host.tools._attachments import Attachments
from harness_host.tools._plain import plain_record
from harness_host.tools._sendable import sendable
from harness_host.tools._validation import check_arguments
from harness_protocol import (
    MAX_NESTING,
    Approval,
    Tool,
    ToolCall,
    ToolResult,
    ToolStatus,
    Verdict,
    events,
    is_too_deep,
    plain_text,
)
from harness_protocol.errors import ProtocolError, StorageError
from harness_protocol.hooks import ToolCallEvent, ToolResultEvent, TurnContext

_DENIED = "approval was denied"
_UNSEEN = "The tool ran, but the turn ended before middleware had seen its result."

running_call_id: ContextVar[str] = ContextVar("running_call_id")
"""Inside a tool's `run`, the `item_id` of that call's events."""


class _Refused(Exception):
    def __init__(self, reason: str, status: ToolStatus = "denied") -> None:
        super().__init__(reason)
        self.status = status


class CallRecord(Protocol):
    """What the pipeline uses of its attempt's `Projection`."""

    def emit(self, event: events.HarnessEvent, /) -> None: ...
    def claim(self, item_id: str, name: str) -> str: ...
    def hold(self, item_id: str) -> None: ...
    def release(self, item_id: str) -> bool: ...


class Pipeline(Struct, kw_only=True):
    """Runs the host tool calls of one attempt, and decides whether its native calls may run.

    A call is recorded as not run for as long as it waits for a hook or a person. `approve` is told
    whether the call is a host tool's, and `count` whether it is a native one. `commit` waits until
    what is recorded is on disk, and `require_lease` raises if the turn is no longer this host's.
    `acted` says that a tool which is not replay-safe may have run, and `for_child` that results go
    to a child process. `aliases` gives a tool's own name for one that its provider made us change.
    """

    turn: TurnContext
    policy: ToolPolicy
    hooks: Hooks
    approve: Callable[[Approval, bool], Awaitable[bool]]
    count: Callable[[ToolCall, bool], Awaitable[bool]]
    record: CallRecord
    commit: Callable[[], Awaitable[None]]
    span_of: Callable[[str], Span]
    require_lease: Callable[[], None] = lambda: None
    tools: Mapping[str, Tool] = {}
    aliases: Mapping[str, str] = {}
    attachments: Attachments = Attachments()
    for_child: bool = False
    acted: bool = False
    _checked: set[str] = set()
    _approved: set[str] = set()

    async def call(self, call: ToolCall) -> ToolResult:
        """Run a host tool, and return its result as the model is to get it."""
        return self.for_model(await self.call_whole(call))

    def for_model(self, result: ToolResult) -> ToolResult:
        """The result with its attachments in words, cut to what the harness can be sent."""
        result = self.attachments.in_result(result)
        return sendable(result) if self.for_child else result

    async def call_whole(self, call: ToolCall) -> ToolResult:
        """Run a host tool. Whatever goes wrong is a failed result for the model."""
        name = plain_text(call.name)
        name = self.aliases.get(name, name)
        id, subagent = self.record.claim(call.id, name), call.subagent
        call = ToolCall(id, name, call.arguments, subagent=subagent)
        self.record.hold(id)
        self.record.emit(
            events.ToolStarted(id, name, call.arguments, native=False, subagent=subagent or None)
        )
        return await self._carry_out(call, None)

    async def resume(self, call: ToolCall, *, approved: bool) -> ToolResult:
        """Finish a call that was parked, with the arguments that the person saw.

        The `before_tool_call` hooks have had their say, and could now change those arguments.
        """
        return self.for_model(await self._carry_out(call, approved))

    async def _carry_out(self, call: ToolCall, approved: bool | None) -> ToolResult:
        status: ToolStatus
        try:
            tool, call = await self._admit(call, approved)
        except _Refused as refusal:
            result = ToolResult(plain_text(f"Not run: {refusal}."), is_error=True)
            status = refusal.status
        else:
            result = await self._through_middleware(call, await self._run(tool, call))
            status = "failed" if result.is_error else "completed"
        try:
            seen = ToolResultEvent(self.turn, call, False, result)
            await self.hooks.observe("after_tool_call", seen)
        finally:
            self.record.emit(events.ToolFinished(call.id, status, result.text, media=result.media))
        return result

    async def check(self, call: ToolCall) -> Verdict:
        """Decide whether a native tool may run."""
        item_id = plain_text(call.id)
        # A call that was allowed once may have run since.
        if item_id not in self._checked and item_id not in self._approved:
            self.record.hold(item_id)
        try:
            await self._check_budget(replace(call, id=item_id), is_native=True)
            self._check_policy(call)
            await self._clear(call, None)
            await self._release(item_id)
        except _Refused as refusal:
            return Verdict(False, plain_text(refusal))
        self._checked.add(item_id)
        self.acted = True
        return Verdict(True)

    async def approve_native(self, approval: Approval) -> bool:
        """Ask a person for the consent that a harness wants."""
        approval = plain_record(approval)
        if approval.item_id is None or approval.item_id in self._approved:  # It may have run since.
            return await self.approve(approval, False)
        self.record.hold(approval.item_id)
        try:
            if approved := await self.approve(approval, False):
                await self._release(approval.item_id)
                self._approved.add(approval.item_id)
        except _Refused:
            return False
        return approved

    async def _admit(self, call: ToolCall, approved: bool | None) -> tuple[Tool, ToolCall]:
        """`approved` is None for a call that nobody has been asked about yet."""
        await self._check_budget(call, is_native=False)
        if approved is False:
            raise _Refused(_DENIED)
        self._check_policy(call)
        if (tool := self.tools.get(call.name)) is None:
            raise _Refused(f"there is no tool called {call.name}", "failed")
        await _check_arguments(tool, call.arguments)
        if approved is None:
            call = await self._clear(call, tool)
        await self._release(call.id, commit=bool(approved) or not tool.replay_safe)
        return tool, call

    async def _release(self, item_id: str, *, commit: bool = True) -> None:
        """Record that a call may have run, just before it does. Raises `_Refused` on a failure."""
        was_held = self.record.release(item_id)
        try:
            if commit:
                await self.commit()
            # A hook or a handler may have answered after the turn was stopped.
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.require_lease()
        except BaseException as error:
            if was_held:
                self.record.hold(item_id)
            if isinstance(error, StorageError):
                raise _Refused("the call could not be stored first", "failed") from None
            raise

    async def _check_budget(self, call: ToolCall, *, is_native: bool) -> None:
        if not await self.count(call, is_native):
            raise _Refused("the turn has used up its budget of tool calls")

    def _check_policy(self, call: ToolCall) -> None:
        if refusal := self.policy.refusal(call.name, call.namespaced_name or None):
            raise _Refused(refusal)
        if is_too_deep(call.arguments):
            raise _Refused(f"the arguments nest more than {MAX_NESTING} levels deep", "failed")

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
            await _check_arguments(tool, decision.arguments)
            call = replace(call, arguments=decision.arguments)
        if decision.require_approval or (tool is not None and tool.needs_approval):
            command = None if tool else call.arguments.get("command")
            approval = Approval(
                tool=call.name,
                arguments=call.arguments,
                command=command if isinstance(command, str) else None,
                reason=decision.reason,
                item_id=call.id,
                changes=call.changes,
            )
            if not await self.approve(plain_record(approval), tool is not None):
                raise _Refused(_DENIED)
        return call

    async def _run(self, tool: Tool, call: ToolCall) -> ToolResult:
        self.acted |= not tool.replay_safe
        outer_call = running_call_id.set(call.id)
        try:
            with anyio.move_on_after(tool.timeout or None), self.span_of(call.id).current():
                result = await call_user_code(tool.run, call.arguments, self.turn)
                if not isinstance(result, ToolResult):
                    raise TypeError(f"it returned a {type(result).__name__}, not a ToolResult")
                return result
        except Exception as error:
            problem = f"{type(error).__name__}: {plain_text(error)}"
            return ToolResult(f"{call.name} failed: {problem}", is_error=True)
        finally:
            running_call_id.reset(outer_call)
        return ToolResult(f"{call.name} timed out after {tool.timeout:g} s.", is_error=True)

    async def _through_middleware(self, call: ToolCall, raw: ToolResult) -> ToolResult:
        try:
            event = ToolResultEvent(self.turn, call, False, raw)
            return plain_record(await self.hooks.middleware(event))
        except ProtocolError as error:
            return ToolResult(f"The tool ran, but {error}.", is_error=True)
        except anyio.get_cancelled_exc_class():
            # The result itself is left out, since the middleware may be there to hide part of it.
            status: ToolStatus = "failed" if raw.is_error else "completed"
            self.record.emit(events.ToolFinished(call.id, status, _UNSEEN))
            raise


async def _check_arguments(tool: Tool, arguments: dict[str, Any]) -> None:
    if problem := await check_arguments(tool, arguments):
        raise _Refused(problem, "failed")
