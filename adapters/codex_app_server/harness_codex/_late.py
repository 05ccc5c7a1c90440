"""Answers and results that come when the model has already moved on.

Codex's newer models do not always wait. An async question returns at once, and a script hands
control back after about 30 s although one of its calls is still running. If the model then ends
its turn, we keep the attempt open, and give it the outcome in a further Codex turn.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import anyio

from harness_codex._params import history_batches
from harness_codex._tools import image_message
from harness_codex._translator import Translator
from harness_codex._wire import AsyncQuestion, Json
from harness_protocol import (
    Entry,
    HostError,
    HostLink,
    Option,
    Question,
    Tasks,
    ToolCall,
    ToolResult,
)
from harness_protocol.events import ToolFinished

# As long as Codex itself waits for a command before it leaves it running in the background.
_NATIVE_CALL_SECONDS = 10.0
_LATE = "This is not a new call, but the one that your script had left open."
_NO_END = "It was decided on, but has not finished. Wait for the script, or check what it did."
_NO_ANSWER = "Nobody has answered your question, and no answer will come. Go on without one."


class LateNews:
    """Collects what one attempt's model has yet to hear.

    `steer` adds a message to the running Codex turn, if there is one. `on_change` is called when a
    wait has ended, and `wait_change` waits for any news of the turn.
    """

    def __init__(
        self,
        host: HostLink,
        translator: Translator,
        tasks: Tasks,
        *,
        steer: Callable[[str], Awaitable[bool]],
        on_change: Callable[[], None],
        wait_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._host, self._translator, self._tasks = host, translator, tasks
        self._steer, self._on_change, self._wait_change = steer, on_change, wait_change
        self.waits = 0
        """How many outcomes are still to come."""
        self._items: list[Json] = []
        self._answers: list[str] = []
        self._steered = False

    @property
    def is_due(self) -> bool:
        """Whether the model needs a further turn. A steer can come too late to be read."""
        is_unread = self._steered and self._translator.has_unread_input
        return bool(self._items or self._answers or is_unread)

    def take(self) -> tuple[list[Json], str]:
        """The items to add to the thread, and the message, for the further turn."""
        news = self._items, "\n\n".join(self._answers)
        self._items, self._answers, self._steered = [], [], False
        return news

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Keep the attempt open for the length of the block."""
        self.waits += 1
        try:
            yield
        finally:
            self._end_wait()

    def add_result(self, call: ToolCall, result: ToolResult) -> None:
        """Keep the result of a call that outlasted its Codex turn."""
        self._add(
            call, ToolFinished(call.id, "failed" if result.is_error else "completed", result.text)
        )
        if any(media.is_image for media in result.media):
            self._items.append(image_message(call.name, result.media))

    def follow(self, call: ToolCall) -> None:
        """Give a native call, which has only now been allowed, the time to finish."""
        self.waits += 1
        self._translator.followed[call.id] = None
        self._tasks.spawn(self._follow, call)

    def add_refusal(self, call: ToolCall, reason: str) -> None:
        self._add(call, ToolFinished(call.id, "denied", reason))

    def ask(self, asked: Sequence[AsyncQuestion]) -> None:
        self.waits += 1
        self._tasks.spawn(self._ask, asked)

    def _end_wait(self) -> None:
        self.waits -= 1
        self._on_change()

    def _add(self, call: ToolCall, end: ToolFinished) -> None:
        entry = Entry("tool", f"{_LATE}\n{end.output}", call=call, status=end.status)
        self._items += (item for batch in history_batches([entry]) for item in batch)

    async def _follow(self, call: ToolCall) -> None:
        seen = self._translator
        try:
            with anyio.move_on_after(_NATIVE_CALL_SECONDS):
                while (call.id, None) in seen.followed.items() and seen.result is None:
                    await self._wait_change()
            if call.id in seen.followed and seen.is_paused:
                self._add(call, seen.followed[call.id] or ToolFinished(call.id, "unknown", _NO_END))
        finally:
            self._end_wait()

    async def _ask(self, asked: Sequence[AsyncQuestion]) -> None:
        questions = [
            Question(
                id=f"q{number}",
                question=question.title,
                options=tuple(map(Option, question.options or ())),
                is_other=True,
            )
            for number, question in enumerate(asked, 1)
        ]
        try:
            answers = await self._host.ask(questions)
            if is_answered := any(answers.values()):
                await self._deliver(
                    "\n\n".join(
                        f"> {q.question}\n{', '.join(answers[q.id]) or '(no answer)'}"
                        for q in questions
                    )
                )
        finally:
            self._end_wait()
        if not is_answered:
            await self._wake()

    async def _deliver(self, answer: str) -> None:
        if not self._translator.is_paused and await self._try_steer(answer):
            self._steered = True
        else:
            self._answers.append(answer)

    async def _wake(self) -> None:
        """End the sleep of a model that waits for an answer. It may otherwise last for hours."""
        seen = self._translator
        while seen.result is None and not seen.is_sleeping:
            await self._wait_change()
        if seen.result is None:
            await self._try_steer(_NO_ANSWER)

    async def _try_steer(self, text: str) -> bool:
        with suppress(HostError):  # If the child is gone, the attempt hears that by itself.
            return await self._steer(text)
        return False
