"""Serving the calls that a harness makes back to the host during one attempt."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import copy_context
from typing import TypeVar

import anyio
import anyio.lowlevel
from msgspec import Struct
from msgspec.structs import replace

from harness_host.turns._approvals import Approvals
from harness_host.turns._binding import ThreadBinding
from harness_protocol import (
    Answers,
    Approval,
    Binding,
    Entry,
    Question,
    ToolCall,
    ToolResult,
    Verdict,
    is_too_deep,
    parse_answers,
)
from harness_protocol.deadlines import CALL_STOP_SECONDS
from harness_protocol.errors import AbortedError
from harness_protocol.events import HarnessEvent

A = TypeVar("A")
R = TypeVar("R")

_OVER = "the attempt has ended"
_NO_RESULT = ToolResult(f"No result: {_OVER}.", is_error=True)
_PARKED = ToolResult(
    "No result yet: the turn was paused. What became of this call, or of each call that it made, "
    "will follow.",
    is_error=True,
)


class _Call(Struct):
    """A call of a host tool, remembered so that a repeat of it gets the same result."""

    call: ToolCall
    result: ToolResult | None = None
    done: anyio.Event | None = None  # Made only if a repeat of the call has to wait for it.


class Link:
    """The `HostLink` of one attempt. No request made through it outlives the attempt.

    After `cancel`, requests that are open and any new ones get a refusal. `emit_text` is no part
    of a `HostLink`, so a bundled harness that uses it must also do without.
    """

    def __init__(
        self,
        *,
        emit: Callable[[HarnessEvent], None],
        emit_text: Callable[[str, Sequence[str]], None],
        thread: ThreadBinding,
        approvals: Approvals,
        call_tool: Callable[[ToolCall], Awaitable[ToolResult]],
        check_tool: Callable[[ToolCall], Awaitable[Verdict]],
        approve: Callable[[Approval], Awaitable[bool]],
        on_bound: Callable[[], None],
    ) -> None:
        # Every delta comes this way, so we spare it a method call.
        self.emit, self.emit_text = emit, emit_text
        self._thread, self._approvals, self._on_bound = thread, approvals, on_bound
        self._call_tool, self._check_tool, self._approve = call_tool, check_tool, approve
        self._calls: dict[str, _Call] = {}
        self._open: set[anyio.CancelScope] = set()
        self._unwound = anyio.Event()
        self._cancelled = False
        self._no_result = _NO_RESULT
        self._variables = copy_context()

    async def bind(self, binding: Binding, /) -> None:
        await self._refuse_if_over()
        await self._thread.bind(binding)
        self._on_bound()

    async def history(self) -> Sequence[Entry]:
        await self._refuse_if_over()
        return await self._thread.history()

    async def call_tool(self, call: ToolCall, /) -> ToolResult:
        if earlier := self._calls.get(call.id):
            if not is_too_deep(call.arguments) and earlier.call == call:
                # The harness sent the same call twice. It runs once.
                while earlier.result is None:
                    earlier.done = earlier.done or anyio.Event()
                    await earlier.done.wait()
                return earlier.result
            call = replace(call, id=f"{call.id}-{len(self._calls)}")
        running = self._calls[call.id] = _Call(call)
        result = None
        self._approvals.calls_began[call.id] = len(self._approvals.transcript.entries)
        try:
            result = await self._serve(self._call_tool, call, result)
        finally:
            self._approvals.calls_began.pop(call.id, None)
            running.result = result or self._no_result
            if running.done is not None:
                running.done.set()
        return running.result

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        return await self._serve(self._check_tool, call, Verdict(False, _OVER))

    async def approve(self, approval: Approval, /) -> bool:
        return await self._serve(self._approve, approval, False)

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        return await self._serve(self._approvals.ask, questions, parse_answers(questions, {}))

    def cancel(self) -> None:
        if not self._cancelled and self._approvals.stopper.is_parking:
            self._no_result = _PARKED
        self._cancelled = True
        for scope in self._open:
            scope.cancel()

    async def aclose(self) -> None:
        """Cancel open calls, and give them a moment to report that before the turn ends."""
        self.cancel()
        if self._open:
            with anyio.move_on_after(CALL_STOP_SECONDS):
                await self._unwound.wait()

    async def _refuse_if_over(self) -> None:
        if self._cancelled:
            # A harness that was interrupted should get its cancellation, and not this error.
            await anyio.lowlevel.checkpoint()
            raise AbortedError(_OVER)

    async def _serve(self, work: Callable[[A], Awaitable[R]], argument: A, refusal: R) -> R:
        if self._cancelled:
            return await _after_the_stop(refusal)
        # The request arrives on a task of the child's connection. The user's tools and handlers
        # expect the context variables of whoever started the turn.
        for variable, value in self._variables.items():
            variable.set(value)
        self._open.add(scope := anyio.CancelScope())
        try:
            with scope:
                return await work(argument)
            return await _after_the_stop(refusal)
        finally:
            self._open.remove(scope)
            if self._cancelled and not self._open:
                self._unwound.set()


async def _after_the_stop(refusal: R) -> R:
    """Let a cancelled harness interrupt its program first, which a reply would send on its way.

    Both tasks were woken together, and trio runs such tasks in any order.
    """
    await anyio.lowlevel.cancel_shielded_checkpoint()
    return refusal
