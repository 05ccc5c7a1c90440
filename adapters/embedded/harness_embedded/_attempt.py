"""One attempt: ask the model, run its calls, and ask again until it answers."""

import re
import uuid
from collections.abc import Awaitable, Callable, Sequence

from harness_embedded._apis import Reader, Request
from harness_embedded._compaction import summarize
from harness_embedded._continuation import start_of_turn
from harness_embedded._conversation import (
    Assistant,
    Message,
    User,
    documents,
    reasoning_tokens,
    replies,
    tokens,
)
from harness_embedded._endpoint import Endpoint
from harness_embedded._failures import Refusal
from harness_embedded._folders import Folders
from harness_embedded._history import provider_data
from harness_embedded._instructions import instructions, read_instructions
from harness_embedded._model import Model
from harness_embedded._outside import Outside
from harness_embedded._past import Past, Pasts
from harness_embedded._pool import ConnectionPool
from harness_embedded._settings import Settings
from harness_embedded._shell import open_shell
from harness_embedded._tools import Toolbox
from harness_embedded._trimming import Trimmer, drop_signatures, drop_thoughts
from harness_protocol import (
    Attempt,
    AttemptResult,
    Continuation,
    Entry,
    HarnessContext,
    HostLink,
    ToolSpec,
    events,
    run_in_thread,
)
from harness_protocol.errors import ContextOverflowError, HostError, ModelError
from harness_protocol.provider_errors import refused_part

# The rest is room for the instructions, the tools and the reply.
_USABLE_SHARE = 0.8
_GO_ON = "Go on from the results above."
# Some servers refuse, as an unknown field, the reasoning that they sent themselves.
_FIELD_OF_A_THOUGHT = re.compile(
    r"(?i)reasoning[_ ](content|details|input)|assistant\W+reasoning|property .reasoning\b"
)


class EmbeddedAttempt:
    """Runs one turn or compaction.

    The earlier turns are kept apart from this turn's messages, because a summary may replace them.
    """

    def __init__(
        self,
        attempt: Attempt,
        host: HostLink,
        pool: ConnectionPool,
        pasts: Pasts,
        settings: Settings,
        context: HarnessContext,
    ) -> None:
        self._attempt, self._host, self._pool, self._settings = attempt, host, pool, settings
        self._context, self._outside = context, _outside_for(attempt.plan.harness, context)
        self._tools: Toolbox | None = None
        self._from_files = ""
        self._pasts = pasts
        self._starts_afresh = self._has_reply = False
        self._sends_thoughts = True
        self._turn: list[Message] = [
            User(attempt.prompt, attempt.images + documents(attempt.files))
        ]
        self._steers: list[User] = []

    async def run(self) -> AttemptResult:
        return await self._settle(self._converse)

    async def compact(self) -> AttemptResult:
        return await self._settle(self._compact)

    def steer(self, text: str) -> None:
        """Add a message for the model's next step. Even after an answer, that step is taken."""
        self._steers.append(User(text))

    async def _settle(self, work: Callable[[], Awaitable[object]]) -> AttemptResult:
        route, session = self._attempt.route, self._attempt.session
        try:
            endpoint = Endpoint.of(route, is_tenants=self._attempt.credentials)
            async with self._pool.lease(route.provider, endpoint) as connection:
                self._model = Model(
                    self._attempt, self._host, connection, endpoint, self._settings, self._outside
                )
                self._binds_thoughts = endpoint.api.binds_thoughts(route.model)
                self._trimmer = Trimmer(
                    self._turn, self._model.warn, binds_thoughts=self._binds_thoughts
                )
                self._past = self._pasts.take(session, await self._host.history(), route)
                if self._attempt.continuation is not None:
                    self._take_up(self._attempt.continuation)
                await work()
                self._pasts.keep(session, self._past)
        except HostError as error:
            return error.as_result(replay_safe=self._is_replay_safe)
        return AttemptResult(replay_safe=self._is_replay_safe, model=self._model.answered_by)

    @property
    def _is_replay_safe(self) -> bool:
        return self._tools is None or not self._tools.has_acted

    async def _equip(self) -> Toolbox:
        """Read the instructions on disk, and make the tools. Raises `SelectionError`."""
        attempt, warnings = self._attempt, list[str]()

        def read() -> tuple[Folders, str]:
            folders = Folders(attempt, self._context)
            return folders, read_instructions(attempt, folders, warnings.append)

        folders, self._from_files = await run_in_thread(read, abandon_on_cancel=True)
        shell = await open_shell(attempt, folders, self._context.watchdog)
        for warning in warnings:
            self._model.warn(warning)
        return Toolbox(attempt, self._host, folders, shell, self._outside)

    def _take_up(self, continuation: Continuation) -> None:
        """Go on from a parked turn's own messages, which end with its calls and their results."""
        if (start := start_of_turn(self._past.entries, continuation)) is None:
            return  # The prompt tells it all.
        self._turn[:] = self._past.split_off(start)
        if continuation.prompt:
            self._turn.append(User(continuation.prompt))
        elif isinstance(last := self._turn[-1], Assistant) and not last.calls:
            self._turn.append(User(_GO_ON))  # A model would take a plan for the start of its reply.

    async def _converse(self) -> None:
        tools = self._tools = await self._equip()
        for _ in range(self._settings.max_steps):
            reader = await self._ask(tools.specs)
            self._has_reply = True
            self._trimmer.tell_of_documents()
            reply, is_paused = reader.reply, reader.stop == "paused"
            self._give_unique_ids(reply)
            if not self._sends_thoughts:
                drop_thoughts([reply])
            self._report(reader)
            if reply.calls:
                await tools.run(reply.calls)
            elif not (self._steers or is_paused):
                return
            if reply.calls or reply.text.strip() or is_paused:
                self._turn.append(reply)
        raise ModelError(
            f"the model had no answer after {self._settings.max_steps} steps; narrow the task, "
            "or raise plugins.entries.embedded.config.maxSteps"
        )

    async def _ask(self, tools: Sequence[ToolSpec]) -> Reader:
        # Earlier reasoning is worth least. It all goes at once, so the prompt cache breaks seldom.
        earlier = self._past.reasoning_tokens
        if earlier and self._excess() + earlier + reasoning_tokens(self._turn) > 0:
            self._drop_earlier_reasoning()
        if self._excess() > 0:
            await self._compact()
            self._trimmer.clear_old(self._excess())
        if self._excess() > 0:
            self._trimmer.cut_newest(self._attempt.plan.context_tokens // 2)
        while True:
            try:
                return await self._model.ask(self._request(tools))
            except Refusal as refusal:
                if not self._leave_out(refusal.said):
                    raise
            except ContextOverflowError:
                # The model's window is smaller than the budget that we were given.
                half = tokens(self._turn) // 2
                if not (
                    self._drop_earlier_reasoning()
                    or await self._compact()
                    or self._trimmer.clear_old(half)
                    or self._trimmer.cut_newest(half)
                    or self._trimmer.drop_images("the request was too big", newest_only=False)
                    or self._drop_documents("the request was too big")
                ):
                    raise

    def _leave_out(self, said: str) -> bool:
        """Remove what the provider has refused, if the turn can do without it."""
        blamed = refused_part(said)
        if not self._has_reply and isinstance(self._turn[-1], Assistant) and blamed != "media":
            # Some providers demand the reasoning behind each call since the user's last message,
            # and that of a parked turn may be lost, or be another model's.
            self._turn.append(User(_GO_ON))
            return True
        if blamed == "reasoning" and (self._drop_earlier_reasoning() or drop_thoughts(self._turn)):
            self._model.warn(f"the model goes on without its earlier reasoning: {said}")
            return True
        if _FIELD_OF_A_THOUGHT.search(said):
            self._sends_thoughts = False
            if self._drop_earlier_reasoning() | drop_thoughts(self._turn):
                return True
        # A request without the newest results passed, so their images are suspect in any case.
        if self._trimmer.drop_images(said, newest_only=blamed != "media"):
            return True
        # The host cannot take reasoning out, so here it would fail every later turn.
        if not self._has_reply and blamed is None and self._drop_earlier_reasoning():
            return True
        # Servers that take no PDF refuse one in many ways, and few of them name it.
        return (blamed == "media" or not self._has_reply) and self._drop_documents(said)

    def _drop_documents(self, reason: str) -> bool:
        if had_any := self._trimmer.drop_documents([*self._past.messages, *self._turn], reason):
            self._past.note_change()
        return had_any

    def _drop_earlier_reasoning(self) -> bool:
        if had_any := drop_thoughts(self._past.messages) | drop_signatures(self._past.messages):
            self._past.note_change()
            self._starts_afresh = True
        return had_any

    def _give_unique_ids(self, reply: Assistant) -> None:
        """Some servers give their calls no id, or number those of every reply from zero."""
        if reply.calls:
            taken = {call.id for old in replies(self._turn) for call in old.calls}
            for call in reply.calls:
                if not call.id or call.id in taken or call.id in self._past.call_ids:
                    call.id = uuid.uuid4().hex[:9]
                taken.add(call.id)

    def _request(self, tools: Sequence[ToolSpec]) -> Request:
        self._turn += self._steers
        self._steers.clear()
        return Request(
            route=self._attempt.route,
            instructions=instructions(self._attempt, self._from_files),
            messages=[*self._past.messages, *self._turn],
            tools=tools,
            thinking=self._attempt.thinking,
            output_schema=self._attempt.output_schema,
            settled=len(self._past.messages),
            encoded=self._past.encoded,
        )

    def _report(self, reader: Reader) -> None:
        reply = reader.reply
        # The transcript is no exact copy of what was sent, so a bound thought would be void in it.
        for event in provider_data(
            reply,
            self._attempt.route,
            with_thoughts=not self._binds_thoughts,
            starts_afresh=self._starts_afresh,
            refused_media=self._trimmer.refused_media,
        ):
            self._host.emit(event)
        goes_on = bool(reply.calls) or reader.stop == "paused"
        for text in reply.texts:
            is_final = not (goes_on or text.phase == "commentary")
            self._host.emit(
                events.Message(text.id, text.text, "final" if is_final else "commentary")
            )
        if reader.stop == "cut off":
            why = f"({reader.stop_detail})" if reader.stop_detail else "at the model's token limit"
            self._model.warn(f"the reply was cut off {why}")

    def _excess(self) -> int:
        used = self._past.tokens + tokens(self._turn)
        if self._from_files:
            used += tokens([User(self._from_files)])
        return used - int(self._attempt.plan.context_tokens * _USABLE_SHARE)

    async def _compact(self) -> bool:
        """Replace the earlier turns by a summary. False if there is nothing to replace."""
        if all(entry.role == "compaction" for entry in self._past.entries):
            return False
        self._host.emit(events.Compaction("started"))
        summary = await summarize(self._model, self._attempt.route, self._past.entries)
        self._past = Past([Entry("compaction", summary)], self._attempt.route)
        if self._binds_thoughts:
            drop_thoughts(self._turn)
        self._host.emit(events.Compaction("finished", summary))
        return True


def _outside_for(harness: str, context: HarnessContext) -> Outside:
    if context.playback is not None:
        from harness_embedded._replayed import ReplayedOutside

        return ReplayedOutside(harness, context.playback)
    if context.tap is not None:
        from harness_embedded._recorded import RecordedOutside

        return RecordedOutside(harness, context)
    return Outside()
