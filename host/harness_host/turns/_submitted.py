"""A worker's run of a submitted turn, which may end, be parked or go back in line."""

import math
import time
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
from harness_host.store._turn_records import ClaimLostError, NewTurn, Request
from harness_host.telemetry._measuring import record_queue_wait
from harness_host.turns._confinement import check_model
from harness_host.turns._grants import Grants
from harness_host.turns._life import State
from harness_host.turns._resumption import Resumption, take_steers
from harness_host.turns._runner import Runner
from harness_host.turns._saved import SavedTurn, media_of
from harness_host.turns._usage import add_usage, total_usage
from harness_protocol import Entry, TokenUsage, TurnResult
from harness_protocol.deadlines import STORE_LOCK_SECONDS
from harness_protocol.errors import StorageError
from harness_protocol.events import Notice

_RESTARTED = "the turn's worker stopped before the turn had acted, so the turn starts again"


class SubmittedRunner(Runner):
    """Runs a turn that this host has claimed from the store, from wherever it was left.

    A turn that has requests goes on from their answers. Any other starts from its message. The run
    ends the turn, except in these cases, in which it lets go of it for a later worker:

    - The turn was parked.
    - It has answers that we did not get to act on. If a failure kept us from that, `obstacle` says
      which.
    - The host is closing, and we have done nothing yet.

    To the rest of the host, a run that lets go looks like a turn that was interrupted.
    """

    def __init__(self, turn: SavedTurn, spec: TurnSpec, handlers: Handlers, **parts: Any) -> None:
        stored, requests = turn.stored, turn.saved.requests
        new = NewTurn(id=stored.id, session=stored.session, is_submitted=True, terms=stored.terms)
        self._submission = submission = turn.submission
        super().__init__(
            spec, handlers, stream=False, turn=new, parent_span=submission.trace, **parts
        )
        self._turn, self._progress = turn, turn.progress
        self.obstacle: str | None = None
        self._is_closing = False
        self._transcript.entries = list(turn.saved.entries)
        self.events.written, self.events.has_started = stored.last_seq, turn.open_items.has_started
        self.writer.open(turn.claim)
        self.requests.running_calls = lambda: [
            call for attempt in self._attempts for call in attempt.projection.running_calls
        ]
        self._grants = Grants(turn.progress.grants, self._secrets, self._store_grants)
        self._approvals.grants, self._approvals.count = self._grants, turn.open_items.requests
        self._unanswered = [request for request in requests if request.answer is None]
        if turn.progress.runs:  # A thread knows an attempt by its id, so none may be used twice.
            self._attempt_prefix = f"{self.id}.{turn.progress.runs + 1}"
        if requests:
            untold = turn.progress.untold or min(request.position for request in requests)
            self._progress = replace(self._progress, untold=untold)
            self._resumption = Resumption(
                turn=turn,
                untaken=list(requests),
                untold=untold,
                writer=self.writer,
                transcript=self._transcript,
                events=self.events,
                approvals=self._approvals,
                grants=self._grants,
                on_told=partial(self._note_progress, untold=None),
            )

    @property
    def is_aside(self) -> bool:
        """Whether the turn waits for a person, or for another turn."""
        return bool(self.requests.open) or any(attempt.is_aside for attempt in self._attempts)

    async def steer(self, text: str, on_taken: Callable[[], None] | None = None) -> bool:
        def note() -> None:
            # A runtime may hold a steer back, so only the transcript is sure to have it.
            self._note_progress(must_rebuild=True)
            if on_taken is not None:
                on_taken()

        if not self._unanswered or self.stopper.stopped:
            return await super().steer(text, note)
        self._transcript.put(len(self._transcript.entries), Entry("user", text))
        note()
        return True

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
        if not self._unanswered:
            return await super()._execute(admit)
        with self.stopper.stoppable("the host"):
            for request in self._unanswered:
                await self._ask_again(request)
            self.stopper.park()  # If all are answered now, the turn is straight back in line.
        return TurnResult(status="interrupted")

    async def _ask_again(self, request: Request) -> None:
        """Put a request to our handler, if the handler that had it went with its worker."""
        if not request.is_deferred:
            handler = partial(self._approvals.call_handler, request)
            if (reply := await self.requests.put_again(request, handler)) is not None:
                await self._store.inbox.answer(request.id, reply)

    def _tidy_up(self) -> None:
        """End what the last run left open, apart from the calls that wait for their answers."""
        turn, entries = self._turn, self._transcript.entries
        for position, entry in enumerate(entries):
            if entry.phase == "final":
                self._transcript.put(position, replace(entry, phase="commentary"))
        for event in turn.open_items.close(entries, keep=turn.saved.requests):
            self.events.put(event)

    def _record_queue_wait(self) -> None:
        submitted_at = self._submission.submitted_at
        if submitted_at is not None and not self._turn.stored.has_begun:
            record_queue_wait(time.time() - submitted_at, is_submitted=True)

    async def _prepare_message(self, settings: TurnSettings) -> TurnSettings:
        self.requests.park_seconds = settings.agent.park_seconds
        if self._resumption is not None:
            return settings
        if settings.spec.remote is not None:
            check_model(settings.spec, self._config, settings.agent)
        take_steers(self._turn, self._transcript, self.writer)
        texts = (entry.text for entry in self._transcript.entries if entry.role == "user")
        prompt = "\n\n".join(filter(None, texts))
        return replace(settings, spec=replace(settings.spec, prompt=prompt))

    async def _begin(self, settings: TurnSettings, choice: Choice) -> None:
        before, is_first = self._turn.progress, not self.has_reached(State.RUNNING)
        is_restart = self._turn.stored.has_begun and self._resumption is None
        self._note_progress(
            runs=before.runs + 1,
            restarts=before.restarts + is_restart,
            agent=settings.agent.id,
            model=choice.route.ref,
            runtime=choice.harness.id,
            workspace=settings.on(choice.harness.id).workspace,
            access=settings.access,
            diff=None,
        )
        await super()._begin(settings, choice)
        if is_first and is_restart:
            self.events.put(Notice(_RESTARTED, "retry"))
        # After a restart, a thread that the turn has written to would get its message twice.
        if is_first and (is_restart or before.must_rebuild):
            for runtime, bound in self._transcript.session.bindings.items():
                if bound.covered == self._transcript.number:
                    self._transcript.set_binding(runtime, replace(bound, unsure=True))
            self.writer.put(within=math.inf, bindings=dict(self._transcript.bindings))
            self._note_progress(must_rebuild=False)

    def _hold_secrets(self, answers: list[str]) -> None:
        super()._hold_secrets(answers)
        if self.holds_secret:
            # The next worker could not mask the secret. So we keep the turn if we can. Otherwise it
            # goes on from the transcript, from which its model cannot repeat the secret.
            self.requests.park_seconds = None
            self._note_progress(must_rebuild=True)

    async def _settle(self, result: TurnResult) -> TurnResult:
        failure = self.stopper.failure.info if self.stopper.failure else result.error
        if self._resumption is not None and self._resumption.untaken and failure is not None:
            if isinstance(self.stopper.failure, ClaimLostError):
                return await self._let_go(result)  # We are as fit as any worker to take it again.
            cause = self._secrets.redact(failure.message)
            self.obstacle = self._resumption.lacks or f"failed to go on with it: {cause}"
        if self.stopper.is_parking or self.obstacle or (self._is_closing and self._can_wait):
            return await self._let_go(result)
        take_steers(self._turn, self._transcript, self.writer)
        earlier = self._transcript.entries[: len(self._turn.saved.entries)]
        for event in self._turn.open_items.close(earlier):
            self.events.put(event)
        result = replace(
            result,
            media=(*(media_of(earlier) if self._resumption else ()), *result.media),
            model=result.model or self._progress.model,
            usage=total_usage(self._usage()),
            replay_safe=result.replay_safe and not self._had_acted,
        )
        return await super()._settle(result)

    async def _let_go(self, result: TurnResult) -> TurnResult:
        self._begin_settling()
        self._clock.stop()
        diff = await self._diff()
        seq = self.events.written + len(self.events.unwritten(is_final=True))
        self._note_progress(usage=self._usage(), seq=seq, diff=diff and self._secrets.redact(diff))
        # "May have acted" is stored ahead of the prompt, which may not have gone out after all.
        acted = self._had_acted or (self._was_sent and self.writer.has_acted)
        self.writer.put(within=math.inf, bindings=self._transcript.bindings, acted=acted)
        with suppress(StorageError):  # What was stored before will do, as after a crash.
            await self.writer.release(self.obstacle)
        return replace(result, status="interrupted", error=None)

    @property
    def _can_wait(self) -> bool:
        """Whether a later worker can take the turn up as if we had never had it."""
        return bool(self._resumption.untaken) if self._resumption else not self._was_sent

    @property
    def _had_acted(self) -> bool:
        """Whether the turn may have acted before this run's prompt."""
        ran_a_tool = self._resumption is not None and self._resumption.has_run_a_tool
        return self._turn.stored.has_acted or ran_a_tool

    async def _diff(self) -> str | None:
        """The patches of all the turn's runs, in order. Others may have changed files between."""
        own, earlier = await super()._diff(), self._turn.progress.diff
        if not self.has_reached(State.RUNNING):
            return earlier
        if earlier is None and not self._turn.stored.has_acted:
            return own
        return None if own is None or earlier is None else earlier + own

    def _calls_made(self) -> int:
        if self._resumption is None:
            return super()._calls_made()
        return super()._calls_made() - self._resumption.calls_put_off()

    def _usage(self) -> dict[str, TokenUsage]:
        return add_usage(self._turn.progress.usage, super()._usage())

    def _is_heard(self, result: TurnResult) -> bool:
        return self._resumption is not None or super()._is_heard(result)

    def _note_progress(self, **changes: Any) -> None:
        """Change what the next worker will know. That is stored with the next commit."""
        self._progress = replace(self._progress, grants=tuple(self._grants.unused), **changes)
        self.writer.put(within=math.inf, progress=msgspec.json.encode(self._progress))

    async def _store_grants(self) -> None:
        self._note_progress()
        await self.writer.flush()
