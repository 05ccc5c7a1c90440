"""Model fallback: a turn's attempts, and the one result that they add up to."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from harness_host.selection._selector import Choice
from harness_host.turns._attempt import AttemptRunner
from harness_host.turns._control import Stopper
from harness_host.turns._event_log import EventLog
from harness_host.turns._transcript import Transcript
from harness_host.turns._usage import add_usage, total_usage
from harness_protocol import (
    AttemptSummary,
    Entry,
    ErrorInfo,
    Tasks,
    TokenUsage,
    TurnResult,
    is_silent,
)
from harness_protocol.deadlines import CALL_STOP_SECONDS
from harness_protocol.errors import AbortedError, HostError, InvalidOutputError
from harness_protocol.events import Notice

if TYPE_CHECKING:
    from harness_host.tools._output import OutputSchema

Begin = Callable[[Choice], Awaitable[None]]

# The failures that another model, or another provider, may not have.
_MODEL_FAILURES = ("auth", "rate_limit", "usage_limit", "overloaded")
# The failures that a part of the conversation can cause.
_REFUSALS = ("model", "context_overflow", "overloaded")


class Fallback:
    """Tries a turn's models in order, until one answers or trying another would be unsafe.

    `select` and `new_attempt` are the `Runner`'s methods of those names. The first chooses the
    runtime for a model. The second is given the attempt's number, from 1, and that choice.
    """

    def __init__(
        self,
        *,
        select: Callable[[str], Choice],
        new_attempt: Callable[[int, Choice], AttemptRunner],
        output: "OutputSchema | None",
        stopper: Stopper,
        events: EventLog,
        transcript: Transcript,
        tasks: Tasks,
    ) -> None:
        self._tasks = tasks
        self._select, self._new_attempt, self._output = select, new_attempt, output
        self._stopper, self._events, self._transcript = stopper, events, transcript
        self.attempts: list[AttemptRunner] = []
        self._steering = anyio.Lock(fast_acquire=True)
        self._steer_answered = anyio.Event()
        self._steer_answered.set()
        self._steered = False

    @property
    def usage(self) -> dict[str, TokenUsage]:
        """What the attempts have used, by model."""
        return add_usage(*({a.summary.model: a.projection.usage} for a in self.attempts))

    async def run(self, models: Sequence[str], begin: Begin) -> TurnResult:
        """Try each model in turn. `begin` is awaited at the start of each attempt."""
        reason = None
        for model in models:
            try:
                choice = self._select(model)
            except HostError as error:
                return self._sum_up(
                    AttemptSummary(model=model, runtime=None, status="failed", error=error.info)
                )
            if any(attempt.choice.route.ref == choice.route.ref for attempt in self.attempts):
                continue
            if reason:
                self._give_up_last_attempt(choice, reason)
            await self._try(choice, begin)
            last = self.attempts[-1]
            if last.began and last.result.error and last.result.error.kind in _REFUSALS:
                await self._recover(last, begin)
            if not (reason := self._reason_to_fall_back()):
                break
        if self._stopper.is_parking:  # The turn goes on later, so it has no answer yet.
            self.attempts[-1].projection.messages.demote()
            return self._sum_up()
        return await self._with_output(self._with_answer(self._sum_up()))

    async def steer(self, text: str, on_taken: Callable[[], None] | None = None) -> bool:
        """Add a user's message to the running attempt. False if the model will not see it there.

        `on_taken` is called as the message enters the transcript.
        """
        outcome: list[bool | Exception] = [False]

        async def send(attempt: AttemptRunner, answered: anyio.Event) -> None:
            try:
                outcome[0] = await self._send_steer(attempt, text)
                if outcome[0] and on_taken is not None:
                    on_taken()
            except Exception as error:
                outcome[0] = error
            finally:
                answered.set()

        async with self._steering:
            attempt = self.attempts[-1]
            await attempt.underway.wait()
            await self._steer_answered.wait()
            # This has a task of its own. The harness may take the message although our caller is
            # cancelled, and the transcript must then have it too.
            self._steer_answered = anyio.Event()
            self._tasks.spawn(send, attempt, self._steer_answered)
            await self._steer_answered.wait()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    async def _send_steer(self, attempt: AttemptRunner, text: str) -> bool:
        if self._stopper.stopped or attempt.closed or not attempt.harness.contract.steering:
            return False
        try:
            if not await attempt.harness.steer(attempt.id, text):
                return False
        except HostError:
            return False  # The turn itself reports what went wrong.
        self._steered = True
        self._transcript.record(f"steer {len(self._transcript.entries)}", Entry("user", text))
        return True

    async def _try(self, choice: Choice, begin: Begin) -> None:
        stopper, runtime = self._stopper, choice.harness.id
        self.attempts.append(attempt := self._new_attempt(len(self.attempts) + 1, choice))
        with stopper.stoppable(f"runtime {runtime}", attempt.cancel_calls):
            try:
                await begin(choice)
                for warning in choice.warnings:
                    self._events.warn(warning)
                await attempt.run()
            except HostError as error:
                attempt.fail(error)
        if attempt.result.status == "interrupted":
            # Only the first reason to stop counts, so this one does only if we gave none.
            stopper.stop(AbortedError(f"{runtime} interrupted the turn, though nobody asked"))
            if stopper.failure is not None:
                attempt.fail(stopper.failure)
        await attempt.close()
        # If the harness has just accepted a steer, that message belongs in this turn's transcript.
        if not self._steer_answered.is_set():
            with anyio.move_on_after(CALL_STOP_SECONDS):
                await self._steer_answered.wait()

    async def _recover(self, refused: AttemptRunner, begin: Begin) -> None:
        from harness_host.turns._recovery import recover

        async def retry() -> AttemptRunner | None:
            last = self.attempts[-1]
            if not self._may_retry or last.result.error is None:
                return None
            last.projection.messages.take_back()
            message = (
                f"{last.choice.route.ref} refused the conversation ({last.result.error.message}); "
                "trying again with it rebuilt from the transcript"
            )
            self._events.put(Notice(message, "retry"))
            await self._try(last.choice, begin)
            return self.attempts[-1]

        await recover(refused, self._transcript, retry)

    @property
    def _may_retry(self) -> bool:
        # After a steer we stay, because the next attempt would not be given the steered message.
        return self.attempts[-1].replay_safe and not (self._stopper.stopped or self._steered)

    def _reason_to_fall_back(self) -> str | None:
        last = self.attempts[-1]
        if not self._may_retry:
            return None
        if (error := last.result.error) is not None:
            return error.message or error.kind if error.kind in _MODEL_FAILURES else None
        return (outcome := last.summary.outcome) and f"its answer was {outcome}"

    def _give_up_last_attempt(self, following: Choice, reason: str) -> None:
        last = self.attempts[-1]
        last.projection.messages.take_back()
        last.thread.abandon()
        message = f"{last.choice.route.ref} failed ({reason}); trying {following.route.ref}"
        self._events.put(Notice(message, "fallback"))

    def _sum_up(self, *refused: AttemptSummary) -> TurnResult:
        """The result, without an answer. `refused` is a last model for which selection failed."""
        summaries = (*(attempt.summary for attempt in self.attempts), *refused)
        last = summaries[-1]
        return TurnResult(
            status=last.status,
            outcome=last.outcome,
            model=last.model,
            runtime=last.runtime,
            attempts=summaries,
            error=last.error,
            usage=total_usage(self.usage),
        )

    def _with_answer(self, result: TurnResult) -> TurnResult:
        """Deliver the last attempt's answer, and add it to the result."""
        last = self.attempts[-1]
        text, media = last.projection.messages.finish(), tuple(last.projection.media)
        return replace(
            result,
            text="" if is_silent(text) else text,
            media=media,
            silent=is_silent(text, has_media=bool(media)) and result.status == "completed",
            runtime_version=last.harness.version,
            thread=last.thread.state if last.began else None,
            replay_safe=last.replay_safe,
        )

    async def _with_output(self, result: TurnResult) -> TurnResult:
        if self._output is None or result.status != "completed":
            return result
        try:
            return replace(result, output=await self._output.read(result.text))
        except InvalidOutputError as error:
            return as_failed(result, error.info)


def as_failed(result: TurnResult, error: ErrorInfo) -> TurnResult:
    """Turn a result into a failure. It keeps whatever the model said."""
    return replace(result, status="failed", error=error, outcome=None, silent=False)
