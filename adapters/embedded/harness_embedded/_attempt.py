"""One attempt: ask the model, run its calls, and ask again until it answers."""

from collections.abc import Awaitable, Callable, Sequence

import msgspec

from harness_embedded._apis import Reader, Request
from harness_embedded._compaction import summarize
from harness_embedded._conversation import (
    Message,
    User,
    clear_old_results,
    cut_newest_results,
    from_history,
    tokens,
)
from harness_embedded._model import Model
from harness_embedded._pool import ConnectionPool
from harness_embedded._settings import Settings
from harness_embedded._tools import Toolbox
from harness_protocol import Attempt, AttemptResult, Entry, HostLink, estimate_tokens, events
from harness_protocol.errors import ContextOverflowError, HostError, ModelError

# The rest is room for the instructions, the tools and the reply.
_USABLE_SHARE = 0.8


class EmbeddedAttempt:
    """Runs one turn or compaction.

    The earlier turns are kept apart from this turn's messages, because a summary may replace them.
    """

    def __init__(
        self, attempt: Attempt, host: HostLink, pool: ConnectionPool, settings: Settings
    ) -> None:
        self._attempt, self._host, self._pool, self._settings = attempt, host, pool, settings
        self._tools = Toolbox(attempt, host)
        self._past: Sequence[Entry] = ()
        self._turn: list[Message] = [User(attempt.prompt, attempt.images)]
        self._steers: list[User] = []

    async def run(self) -> AttemptResult:
        return await self._settle(self._converse)

    async def compact(self) -> AttemptResult:
        return await self._settle(self._compact)

    def steer(self, text: str) -> None:
        """Add a message for the model's next step. Even after an answer, that step is taken."""
        self._steers.append(User(text))

    async def _settle(self, work: Callable[[], Awaitable[object]]) -> AttemptResult:
        try:
            self._model = Model(self._attempt.route, self._host, self._pool, self._settings)
            self._past = await self._host.history()
            await work()
        except HostError as error:
            return error.as_result(replay_safe=not self._tools.has_acted)
        return AttemptResult(replay_safe=not self._tools.has_acted, model=self._model.answered_by)

    async def _converse(self) -> None:
        for _ in range(self._settings.max_steps):
            reader = await self._ask()
            self._report(reader)
            reply = reader.reply()
            if reply.calls:
                reply.results = await self._tools.run(reply.calls)
            elif not self._steers:
                return
            if reply.calls or reply.text.strip():
                self._turn.append(reply)
        raise ModelError(
            f"the model had no answer after {self._settings.max_steps} steps; narrow the task, "
            "or raise plugins.entries.embedded.config.maxSteps"
        )

    async def _ask(self) -> Reader:
        if self._excess() > 0:
            await self._compact()
            self._clear_results(self._excess())
        if self._excess() > 0:
            self._cut_results(self._attempt.plan.context_tokens // 2)
        while True:
            try:
                return await self._model.ask(self._request())
            except ContextOverflowError:
                # The model's window is smaller than the budget that we were given.
                half = tokens(self._turn) // 2
                if not (
                    await self._compact() or self._clear_results(half) or self._cut_results(half)
                ):
                    raise

    def _request(self) -> Request:
        self._turn += self._steers
        self._steers.clear()
        return Request(
            route=self._attempt.route,
            instructions=_instructions(self._attempt),
            messages=[*from_history(self._past), *self._turn],
            tools=self._tools.specs,
            thinking=self._attempt.thinking,
            output_schema=self._attempt.output_schema,
        )

    def _report(self, reader: Reader) -> None:
        for text in reader.texts.values():
            is_final = not (text.is_commentary or reader.calls)
            if whole := str(text):
                self._host.emit(
                    events.Message(text.item_id, whole, "final" if is_final else "commentary")
                )
        if reader.stop == "length":
            self._host.emit(events.Notice("the reply was cut off at the model's token limit"))

    def _excess(self) -> int:
        used = estimate_tokens(self._past) + tokens(self._turn)
        return used - int(self._attempt.plan.context_tokens * _USABLE_SHARE)

    async def _compact(self) -> bool:
        """Replace the earlier turns by a summary. False if there is nothing to replace."""
        if all(entry.role == "compaction" for entry in self._past):
            return False
        self._host.emit(events.Compaction("started"))
        summary = await summarize(self._model, self._attempt.route, self._past)
        self._past = [Entry("compaction", summary)]
        self._host.emit(events.Compaction("finished", summary))
        return True

    def _clear_results(self, excess: int) -> bool:
        if cleared := clear_old_results(self._turn, excess):
            message = f"to fit the context, the model no longer sees {cleared} older tool result(s)"
            self._host.emit(events.Notice(message))
        return bool(cleared)

    def _cut_results(self, room: int) -> bool:
        if cut := cut_newest_results(self._turn, room):
            message = f"to fit the context, the model sees only the start of {cut} tool result(s)"
            self._host.emit(events.Notice(message))
        return bool(cut)


def _instructions(attempt: Attempt) -> str:
    parts = [
        attempt.instructions or "You are a helpful assistant.",
        f"The workspace is {attempt.workspace}, and your access to it is {attempt.access}.",
    ]
    if attempt.output_schema is not None:
        schema = msgspec.json.encode(attempt.output_schema).decode()
        parts.append(f"Your final answer must be only JSON that matches this schema: {schema}")
    return "\n\n".join(parts)
