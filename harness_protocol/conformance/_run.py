"""`Run`, which plays the host for one attempt of a conformance check."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio

from harness_protocol import events
from harness_protocol._contract.harness import HostLink
from harness_protocol._data.attempt import Attempt, Binding
from harness_protocol._data.content import (
    Answers,
    Approval,
    Entry,
    Question,
    ToolCall,
    ToolResult,
    Verdict,
)
from harness_protocol._data.result import AttemptResult
from harness_protocol.conformance._report import Failed, expect
from harness_protocol.errors import HostError

E = TypeVar("E", bound=events.Event)


def unguessable() -> str:
    """A word that can be in an answer only if the harness passed it on."""
    return f"word-{secrets.token_hex(4)}"


class Run:
    """One attempt of a check, and the `HostLink` that records what the harness does in it.

    Approvals, and any tool checks that the attempt requires, are refused unless `approves` is set.
    With `holds_tool_calls`, a host tool never returns. `asked` lists the methods of the harness's
    requests, and `past` is the history that the harness gets if it asks.
    """

    def __init__(self, attempt: Attempt, *, past: Sequence[Entry], timeout: float) -> None:
        self.attempt, self._past, self._timeout = attempt, past, timeout
        self.binding = attempt.binding
        self.asked: list[str] = []
        self.tool_result = unguessable()
        self.replies: list[str] = []
        self.approves = False
        self.holds_tool_calls = False
        self.ended = anyio.Event()
        self._events: list[events.Event] = []
        self._changed = anyio.Event()
        self._scope = anyio.CancelScope()
        self._outcome: AttemptResult | HostError | None = None

    @property
    def answer(self) -> str:
        finals = [m.text for m in self.emitted(events.Message) if m.phase == "final"]
        return finals[-1] if finals else ""

    def emitted(self, type: type[E]) -> list[E]:
        return [event for event in self._events if isinstance(event, type)]

    async def follow(self, work: Callable[[Attempt, HostLink], Awaitable[AttemptResult]]) -> None:
        try:
            with self._scope:
                self._outcome = result = await work(self.attempt, self)
                if result.binding is not None:
                    self._keep(result.binding)
        except HostError as error:
            self._outcome = error
        finally:
            self.ended.set()
            self._note()

    async def wait_for(self, condition: Callable[[], object], *, seconds: float) -> None:
        """Wait until the condition holds, the attempt ends or the time is up."""
        with anyio.move_on_after(seconds):
            while not (condition() or self.ended.is_set()):
                await self._changed.wait()

    async def result(self) -> AttemptResult:
        await self.wait_for(lambda: False, seconds=self._timeout)
        if isinstance(self._outcome, HostError):
            raise self._outcome
        if self._outcome is None:
            raise Failed(f"the turn had no response within {self._timeout:g} s")
        return self._outcome

    async def completed(self) -> "Run":
        result = await self.result()
        why = f": {result.error.message}" if result.error else ""
        expect(result.status == "completed", f"the turn ended as {result.status}{why}")
        return self

    async def interrupt(self) -> None:
        """Interrupt the attempt as a host does, with the same bounded wait."""
        self._scope.cancel()
        await self.ended.wait()

    def emit(self, event: events.HarnessEvent, /) -> None:
        self._events.append(event)
        self._note()

    def _keep(self, binding: Binding) -> None:
        self.binding = Binding(binding.thread, binding.data, revision=self.attempt.id)

    async def bind(self, binding: Binding, /) -> None:
        self._keep(binding)
        self._note("session/bind")

    async def history(self) -> Sequence[Entry]:
        self._note("session/history")
        return self._past

    async def call_tool(self, call: ToolCall, /) -> ToolResult:
        if call.name not in {tool.name for tool in self.attempt.tools}:
            return ToolResult(f"there is no tool {call.name}", is_error=True)
        self._note("tool/call")
        if self.holds_tool_calls:
            await anyio.sleep_forever()
        return ToolResult(self.tool_result)

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        self._note("tool/check")
        if self.approves or not self.attempt.check_tools:
            return Verdict(True)
        return Verdict(False, "the conformance check denies it")

    async def approve(self, approval: Approval, /) -> bool:
        self._note("approval/request")
        return self.approves

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        self._note("input/request")
        # Choose the last option, since a harness that ignored the reply might take the first.
        replies = {q.id: q.options[-1].label if q.options else unguessable() for q in questions}
        self.replies += replies.values()
        return {id: [reply] for id, reply in replies.items()}

    def _note(self, *asked: str) -> None:
        self.asked += asked
        self._changed.set()
        self._changed = anyio.Event()
