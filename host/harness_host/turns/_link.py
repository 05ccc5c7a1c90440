"""The `HostLink` of one attempt. Nothing that a harness asks through it outlives the attempt."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import copy_context
from typing import TypeVar

import anyio
import anyio.lowlevel
from msgspec import Struct
from msgspec.structs import replace

from harness_host.turns._people import People
from harness_host.turns._thread import Thread
from harness_protocol import (
    Answers,
    Approval,
    Binding,
    Entry,
    Question,
    ToolCall,
    ToolResult,
    Verdict,
    events,
    parse_answers,
)
from harness_protocol.errors import AbortedError

A = TypeVar("A")
R = TypeVar("R")

_UNWIND_SECONDS = 1
_OVER = "the attempt has ended"
_NO_RESULT = ToolResult(f"No result: {_OVER}.", is_error=True)


class _Call(Struct):
    call: ToolCall
    result: ToolResult | None = None
    done: anyio.Event | None = None  # Made only when a repeat waits.


class Link:
    """After `cancel`, open calls and new ones return a refusal."""

    def __init__(
        self,
        *,
        emit: Callable[[events.HarnessEvent], None],
        thread: Thread,
        people: People,
        call_tool: Callable[[ToolCall], Awaitable[ToolResult]],
        check_tool: Callable[[ToolCall], Awaitable[Verdict]],
        on_bound: Callable[[], None],
    ) -> None:
        self.emit = emit  # Not a method: this is the path of every delta.
        self._thread, self._people, self._on_bound = thread, people, on_bound
        self._call_tool, self._check_tool = call_tool, check_tool
        self._calls: dict[str, _Call] = {}
        self._open: set[anyio.CancelScope] = set()
        self._unwound = anyio.Event()
        self._cancelled = False
        self._context = copy_context()

    async def bind(self, binding: Binding, /) -> None:
        await self._refuse_if_over()
        await self._thread.bind(binding)
        self._on_bound()

    async def history(self) -> Sequence[Entry]:
        await self._refuse_if_over()
        return await self._thread.history()

    async def call_tool(self, call: ToolCall, /) -> ToolResult:
        if earlier := self._calls.get(call.id):
            if earlier.call == call:  # Reported twice, run once.
                while earlier.result is None:
                    earlier.done = earlier.done or anyio.Event()
                    await earlier.done.wait()
                return earlier.result
            call = replace(call, id=f"{call.id}-{len(self._calls)}")
        running = self._calls[call.id] = _Call(call)
        result = _NO_RESULT
        try:
            result = await self._serve(self._call_tool, call, result)
        finally:
            running.result = result
            if running.done is not None:
                running.done.set()
        return result

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        return await self._serve(self._check_tool, call, Verdict(False, _OVER))

    async def approve(self, approval: Approval, /) -> bool:
        return await self._serve(self._people.approve, approval, False)

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        return await self._serve(self._people.ask, questions, parse_answers(questions, {}))

    def cancel(self) -> None:
        self._cancelled = True
        for scope in self._open:
            scope.cancel()

    async def aclose(self) -> None:
        """Cancel open calls, and give them a moment to report that before the turn ends."""
        self.cancel()
        if self._open:
            with anyio.move_on_after(_UNWIND_SECONDS):
                await self._unwound.wait()

    async def _refuse_if_over(self) -> None:
        if self._cancelled:
            await anyio.lowlevel.checkpoint()  # An interrupted harness hears its cancellation.
            raise AbortedError(_OVER)

    async def _serve(self, work: Callable[[A], Awaitable[R]], argument: A, refusal: R) -> R:
        if self._cancelled:
            return refusal
        # This task is a child's, but the user's code expects the variables of the turn's caller.
        for variable, value in self._context.items():
            variable.set(value)
        self._open.add(scope := anyio.CancelScope())
        try:
            with scope:
                return await work(argument)
            return refusal
        finally:
            self._open.remove(scope)
            if self._cancelled and not self._open:
                self._unwound.set()
