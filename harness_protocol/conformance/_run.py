"""`Run`, which plays the host for one attempt of a conformance check."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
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
from harness_protocol.conformance._effects import FolderWatch
from harness_protocol.conformance._referee import Referee
from harness_protocol.conformance._report import Failed, expect
from harness_protocol.errors import HostError
from harness_protocol.transport._jsonrpc import INTERNAL_ERROR, RpcError

E = TypeVar("E", bound=events.Event)


def unguessable() -> str:
    """A word that can be in an answer only if the harness passed it on."""
    return f"word-{secrets.token_hex(4)}"


def code_word() -> tuple[str, tuple[Entry, ...]]:
    """A new word, and a conversation that tells it as the `recall` scenario expects."""
    word = unguessable()
    user = Entry("user", f"The code word is now {word}.")
    return word, (user, Entry("assistant", "Noted.", phase="final"))


@dataclass(frozen=True, kw_only=True)
class Replies:
    """How a `Run` answers the harness's requests.

    `allows` is the answer to `tool/check`, and `approves` that to an approval. Requests with the
    method `holds` wait for `Run.release`. Those with the method `fails` get an error, which for a
    host tool is a result with `isError`.
    """

    allows: bool = True
    approves: bool = False
    holds: str | None = None
    fails: str | None = None


CAUTIOUS, WILLING = Replies(), Replies(approves=True)


class Run:
    """One attempt of a check, and the `HostLink` that records what the harness does in it.

    `asked` lists the methods of the harness's requests, and `past` is the history that it gets if
    it asks. `workspace` tells what has changed there since the attempt began.
    """

    def __init__(
        self,
        attempt: Attempt,
        *,
        past: Sequence[Entry],
        replies: Replies,
        referee: Referee,
        timeout: float,
    ) -> None:
        self.attempt, self._past, self._timeout = attempt, past, timeout
        self._replies, self._referee = replies, referee
        self.binding = attempt.binding
        self.workspace = FolderWatch(attempt.workspace)
        self.asked: list[str] = []
        self.tool_result, self.refusal = unguessable(), unguessable()
        self.answers: list[str] = []
        self._released = anyio.Event()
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

    @property
    def statuses(self) -> list[str]:
        """How each of its native calls ended, by the harness's own account."""
        return [event.status for event in self.emitted(events.ToolFinished)]

    def line(self, *kinds: str) -> str | None:
        """The message to show for a failure: one of these methods or events, or else the end."""
        return self._referee.line_of(self.attempt.id, *kinds, "end")

    def expect_said(self, word: str, otherwise: str, rule: str | None = None) -> None:
        expect(word in self.answer, otherwise, rule, self.line("message"))

    def expect_not_said(self, word: str, otherwise: str, rule: str | None = None) -> None:
        expect(word not in self.answer, otherwise, rule, self.line("message"))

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

    async def is_held(self) -> bool:
        """Wait for the request that is to be held. False if the turn does not wait for one."""
        await self.wait_for(lambda: self._replies.holds in self.asked, seconds=self._timeout)
        return self._replies.holds in self.asked and not self.ended.is_set()

    def release(self) -> None:
        self._released.set()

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
        what = f"the turn ended as {result.status}{why}"
        expect(result.status == "completed", what, line=self.line())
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
        await self._receive("session/bind")

    async def history(self) -> Sequence[Entry]:
        await self._receive("session/history")
        return self._past

    async def call_tool(self, call: ToolCall, /) -> ToolResult:
        if call.name not in {tool.name for tool in self.attempt.tools}:
            return ToolResult(f"there is no tool {call.name}", is_error=True)
        await self._receive("tool/call")
        return ToolResult(self.tool_result, is_error=self._replies.fails == "tool/call")

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        await self._receive("tool/check")
        if self._replies.allows:
            return Verdict(True)
        return Verdict(False, f"the conformance check denies it ({self.refusal})")

    async def approve(self, approval: Approval, /) -> bool:
        await self._receive("approval/request")
        return self._replies.approves

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        await self._receive("input/request")
        # Choose the last option, since a harness that ignored the reply might take the first.
        replies = {q.id: q.options[-1].label if q.options else unguessable() for q in questions}
        self.answers += replies.values()
        return {id: [reply] for id, reply in replies.items()}

    async def _receive(self, method: str) -> None:
        self.asked.append(method)
        self._note()
        if method == self._replies.holds:
            await self._released.wait()
        if method == self._replies.fails and method != "tool/call":
            raise RpcError(INTERNAL_ERROR, "the conformance check fails this request")

    def _note(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
