"""The host's answers in a replay: those of the user's own code, or else the recorded ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import anyio

from harness_host._handlers import Approve, Ask
from harness_host._spec import by_name
from harness_host.telemetry._notes import Answered, Asked, AttemptBegan, OfferedTool
from harness_host.testing._replay._names import Names
from harness_protocol import (
    Answers,
    Approval,
    HostLink,
    Question,
    Tool,
    ToolCall,
    ToolResult,
    Verdict,
    events,
)
from harness_protocol.errors import HostError, ProtocolError

_DENIED = "Not run: approval was denied."

# The host calls a tool or a handler without the id by which we could find its recorded answer.
_answer: ContextVar[Answered | None] = ContextVar("recorded answer", default=None)


class UserCode:
    """The tools and handlers that the user gave. `running` counts their calls that are open.

    A recording `has_answers` unless it has nothing but the wire.
    """

    def __init__(self, tools: Iterable[Tool], approve: Approve | None, ask: Ask | None) -> None:
        self.tools, self.approve, self.ask = by_name(tools), approve, ask
        self.has_answers = True
        self.running = 0

    def options(self, attempts: Sequence[AttemptBegan]) -> dict[str, Any]:
        """A turn's tools and handlers. What the user did not give answers from the recording."""
        offered = {tool.name: _stand_in(tool) for attempt in attempts for tool in attempt.tools}
        first = attempts[0]
        return {
            "tools": list((offered | self.tools).values()),
            "approve": self.approve
            or (_approve if first.has_approve and self.has_answers else None),
            "ask": self.ask or (_ask if first.has_ask and self.has_answers else None),
        }

    @contextmanager
    def calling(self, is_users: bool) -> Iterator[None]:
        self.running += is_users
        try:
            yield
        finally:
            self.running -= is_users


class RecordedAnswers:
    """The `HostLink` of a replayed attempt. Each recorded answer comes with its place."""

    def __init__(
        self,
        host: HostLink,
        answers: list[tuple[Answered, str]],
        names: Names,
        code: UserCode,
        fail: Callable[[HostError], None],
    ) -> None:
        self.bind, self.history = host.bind, host.history
        self._host, self._answers, self._names = host, answers, names
        self._code, self._fail = code, fail

    def emit(self, event: events.HarnessEvent, /) -> None:
        self._host.emit(self._names.recorded(event))

    async def call_tool(self, call: ToolCall, /) -> ToolResult:
        answer, _ = self._take("tool", call.name, call.id)
        is_users = call.name in self._code.tools or bool(answer and self._code.approve)
        with self._code.calling(is_users):
            return await self._host.call_tool(self._names.recorded(call))

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        answer, _ = self._take("check", call.name, call.id)
        if answer is not None and not answer.verdict.allowed:
            return answer.verdict  # The reporter's policy and hooks are not here to refuse it.
        return await self._host.check_tool(self._names.recorded(call))

    async def approve(self, approval: Approval, /) -> bool:
        answer, place = self._take("approval", approval.tool, approval.item_id)
        with self._code.calling(self._code.approve is not None):
            approved = await self._host.approve(self._names.recorded(approval))
        if answer is not None and answer.approved != approved:
            did, had = ("allowed", "denied") if approved else ("denied", "allowed")
            problem = f"it {did} {approval.tool}, which was {had}"
            self._fail(ProtocolError(f"{place}: the host departs from the recording: {problem}"))
        return approved

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        self._take("questions", "", None)
        with self._code.calling(self._code.ask is not None):
            return await self._host.ask(questions)

    def _take(self, asked: Asked, name: str, id: str | None) -> tuple[Answered | None, str]:
        """Use up the answer to this call. An adapter may have made its id up, and then anew."""
        alike = [pair for pair in self._answers if (pair[0].asked, pair[0].name) == (asked, name)]
        found = min(alike, key=lambda pair: pair[0].id != id, default=None)
        if found is not None:
            self._answers.remove(found)
        _answer.set(found and found[0])
        return found or (None, "")


def _stand_in(tool: OfferedTool) -> Tool:
    async def run(*_: object) -> ToolResult:
        return (await _recorded()).result

    return Tool(
        name=tool.name,
        description="Gives the recorded result.",
        input_schema={"type": "object"},
        run=run,
        timeout=0,
        needs_approval=tool.needs_approval,
        replay_safe=tool.replay_safe,
    )


async def _approve(_: object) -> bool:
    answer = await _recorded()
    return answer.result.text != _DENIED if answer.asked == "tool" else answer.approved


async def _ask(_: object) -> Answers:
    return (await _recorded()).answers


async def _recorded() -> Answered:
    """The answer to the present call. If none came in the recording, none comes now."""
    if (answer := _answer.get()) is None:
        await anyio.sleep_forever()
    assert answer is not None
    return answer
