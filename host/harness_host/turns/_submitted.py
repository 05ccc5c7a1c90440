"""A worker's run of a submitted turn, which may end, be parked or go back in line."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace

from harness_host._handlers import Handlers
from harness_host._spec import TurnSettings, TurnSpec
from harness_host.selection._selector import Choice
from harness_host.store._turn_records import NewTurn
from harness_host.turns._life import State
from harness_host.turns._resumption import Grants, Resumption, take_steers
from harness_host.turns._runner import Runner
from harness_host.turns._saved import SavedTurn, media_of
from harness_host.turns._usage import add_usage, total_usage
from harness_protocol import TokenUsage, TurnResult
from harness_protocol.deadlines import STORE_LOCK_SECONDS
from harness_protocol.errors import StorageError
from harness_protocol.events import Notice

_RESTARTED = "the turn's worker stopped before the turn had acted, so the turn starts again"


class SubmittedRunner(Runner):
    """Runs a turn that this host has claimed from the store, from wherever it was left.

    A turn that has requests goes on from their answers. Any other starts from its message. To the
    rest of the host, a run that lets go of its turn looks like one that was interrupted.
    """

    def __init__(self, turn: SavedTurn, spec: TurnSpec, handlers: Handlers, **parts: Any) -> None:
        stored = turn.stored
        new = NewTurn(id=stored.id, session=stored.session, is_submitted=True, terms=stored.terms)
        super().__init__(spec, handlers, stream=False, turn=new, **parts)
        self._turn, self._progress = turn, turn.progress
        self._transcript.entries = list(turn.saved.entries)
        self.events.written, self.events.has_started = stored.last_seq, turn.open_items.has_started
        self.writer.open(turn.claim)
        self.writer.has_acted = stored.has_acted
        self.requests.has_running_calls = self._has_running_calls
        self._grants = Grants(turn.progress.grants, self._secrets, self._store_progress)
        self._approvals.grants, self._approvals.count = self._grants, turn.open_items.requests
        self._is_closing = False
        if turn.progress.runs:  # A thread knows an attempt by its id, so none may be used twice.
            self._attempt_prefix = f"{self.id}.{turn.progress.runs + 1}"
        if turn.saved.requests:
            self._resumption = Resumption(
                turn=turn,
                writer=self.writer,
                transcript=self._transcript,
                events=self.events,
                approvals=self._approvals,
                grants=self._grants,
            )

    async def steer(self, text: str, on_taken: Callable[[], None] | None = None) -> bool:
        def note() -> None:
            self._progress = replace(self._progress, was_steered=True)
            self.writer.put(progress=self._encoded_progress())
            if on_taken is not None:
                on_taken()

        return await super().steer(text, note)

    def drain(self) -> None:
        self.requests.park_if_idle()

    def close(self) -> None:
        self._is_closing = not self.stopper.stopped
        self.writer.patient_until = anyio.current_time() + STORE_LOCK_SECONDS
        if self.requests.is_waiting:
            self.requests.park()
        self.stopper.stop()

    async def _execute(self, admit: Callable[[], Awaitable[bool]]) -> TurnResult:
        self._tidy_up()
        if not (unanswered := [r for r in self._turn.saved.requests if r.answer is None]):
            return await super()._execute(admit)
        with self.stopper.stoppable("the host"):
            for request in (each for each in unanswered if not each.is_deferred):
                handler = partial(self._approvals.call_handler, request)
                if (reply := await self.requests.put_again(request, handler)) is not None:
                    await self._store.inbox.answer(request.id, reply)
            self.stopper.park()  # If all are answered now, the turn is straight back in line.
        return TurnResult(status="interrupted")

    def _tidy_up(self) -> None:
        """End what the last run left open, apart from the calls that wait for their answers."""
        turn, entries = self._turn, self._transcript.entries
        for position, entry in enumerate(entries):
            if entry.phase == "final":
                self._transcript.put(position, replace(entry, phase="commentary"))
        for event in turn.open_items.close(entries, keep=turn.saved.requests):
            self.events.put(event)

    async def _prepare_message(self, settings: TurnSettings) -> TurnSettings:
        self.requests.park_seconds = settings.agent.park_seconds
        if self._resumption is not None:
            return settings
        take_steers(self._turn, self._transcript, self.writer)
        texts = (entry.text for entry in self._transcript.entries if entry.role == "user")
        return replace(
            settings, spec=replace(settings.spec, prompt="\n\n".join(filter(None, texts)))
        )

    async def _begin(self, settings: TurnSettings, choice: Choice) -> None:
        before, is_first = self._turn.progress, not self.has_reached(State.RUNNING)
        is_restart = self._turn.stored.has_begun and self._resumption is None
        self._progress = replace(
            self._progress,
            runs=before.runs + 1,
            restarts=before.restarts + is_restart,
            model=choice.route.ref,
            workspace=settings.workspace,
            access=settings.access,
        )
        self.writer.put(within=math.inf, progress=self._encoded_progress())
        await super()._begin(settings, choice)
        if is_first and is_restart:
            self.events.put(Notice(_RESTARTED, "retry"))
        if is_first and (is_restart or before.was_steered):
            self._give_up_threads()

    def _give_up_threads(self) -> None:
        """Have the threads that this turn has written to rebuilt from the transcript.

        After a restart, they would get the message twice. After a steer, they may lack that.
        """
        transcript = self._transcript
        for runtime, bound in transcript.session.bindings.items():
            if bound.covered == transcript.number:
                transcript.set_binding(runtime, replace(bound, unsure=True))
        self._progress = replace(self._progress, was_steered=False)
        progress, bindings = self._encoded_progress(), dict(transcript.bindings)
        self.writer.put(within=math.inf, progress=progress, bindings=bindings)

    async def _settle(self, result: TurnResult) -> TurnResult:
        if self._lets_go(result):
            return await self._let_go(result)
        earlier = self._transcript.entries[: len(self._turn.saved.entries)]
        for event in self._turn.open_items.close(earlier):
            self.events.put(event)
        has_acted = self._turn.stored.has_acted or (self._has_resumed and self.writer.has_acted)
        result = replace(
            result,
            media=(*(media_of(earlier) if self._resumption else ()), *result.media),
            model=result.model or self._progress.model,
            usage=total_usage(self._usage()),
            replay_safe=result.replay_safe and not has_acted,
        )
        return await super()._settle(result)

    def _lets_go(self, result: TurnResult) -> bool:
        """Whether the turn is to stay for a later worker, and not to end."""
        if self.stopper.is_parking:
            return True
        failure = self.stopper.failure.info if self.stopper.failure else result.error
        was_locked_out = failure is not None and failure.kind == "storage" and self._store.is_locked
        return (self._is_closing or was_locked_out) and not (self._was_sent or self._has_resumed)

    async def _let_go(self, result: TurnResult) -> TurnResult:
        self._begin_settling()
        self._clock.stop()
        seq = self.events.written + len(self.events.unwritten(is_final=True))
        self._progress = replace(self._progress, usage=self._usage(), seq=seq)
        # If no prompt went out after all, the turn has done no more than it had before.
        has_acted = self._turn.stored.has_acted
        if self._was_sent or self._has_resumed:
            has_acted = self.writer.has_acted
        with suppress(StorageError):  # What was stored before will do, as after a crash.
            await self.writer.release(
                bindings=self._transcript.bindings,
                acted=has_acted,
                progress=self._encoded_progress(),
            )
        return replace(result, status="interrupted", error=None)

    def _usage(self) -> dict[str, TokenUsage]:
        return add_usage(self._turn.progress.usage, super()._usage())

    def _is_heard(self, result: TurnResult) -> bool:
        return self._resumption is not None or super()._is_heard(result)

    @property
    def _has_resumed(self) -> bool:
        return self._resumption is not None and self._resumption.has_begun

    def _has_running_calls(self) -> bool:
        attempts = self._fallback.attempts if self._fallback else ()
        return any(attempt.projection.has_running_calls for attempt in attempts)

    def _encoded_progress(self) -> bytes:
        return msgspec.json.encode(replace(self._progress, grants=self._grants.to_keep))

    async def _store_progress(self) -> None:
        await self.writer.flush(progress=self._encoded_progress())
