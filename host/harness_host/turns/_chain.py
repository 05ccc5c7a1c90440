"""A turn's attempts: the first model, then each fallback while that is safe."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

from harness_host._selection import Choice
from harness_host.turns._attempt import AttemptRun, Shared
from harness_host.turns._result import sum_up
from harness_host.turns._stopper import Stopper
from harness_protocol import AttemptSummary, Entry, TurnResult, events
from harness_protocol.errors import AbortedError, HostError
from harness_protocol.hooks import TurnContext

MODEL_FAILURES = ("auth", "rate_limit", "usage_limit", "overloaded")


class Chain:
    def __init__(self, shared: Shared, stopper: Stopper) -> None:
        self.attempts: list[AttemptRun] = []
        self._shared, self._stopper = shared, stopper
        self._steering = anyio.Lock(fast_acquire=True)
        self._steered = False

    async def run(
        self, models: Sequence[str], begin: Callable[[Choice], Awaitable[None]]
    ) -> TurnResult:
        """Try each model at most once. `begin` is awaited before the first attempt."""
        refused = reason = None
        for model in models:
            try:
                choice = self._select(model)
            except HostError as error:
                refused = AttemptSummary(
                    model=model, runtime=None, status="failed", error=error.info
                )
                break
            if any(attempt.choice.route.ref == choice.route.ref for attempt in self.attempts):
                continue
            if reason:
                self._fall_back(choice, reason)
            await self._try(choice, None if self.attempts else begin)
            if not (reason := self._reason_to_go_on()):
                break
        return sum_up(self.attempts, refused, self._shared.request)

    async def steer(self, text: str) -> bool:
        """Add a message to the running attempt. False if it cannot be seen there."""
        async with self._steering:
            attempt = self.attempts[-1]
            await attempt.underway.wait()
            if self._stopper.stopped or attempt.closed or not attempt.harness.contract.steering:
                return False
            try:
                if not await attempt.harness.steer(attempt.id, text):
                    return False
            except HostError:
                return False  # The turn itself reports what went wrong.
            self._steered, mirror = True, self._shared.mirror
            mirror.record(f"steer {len(mirror.entries)}", Entry("user", text))
            return True

    def _select(self, model: str) -> Choice:
        request, state = self._shared.request, self._shared.mirror.state
        return self._shared.services.selector.select(
            model,
            agent=request.agent,
            runtime=request.options.get("runtime"),
            channel=request.options.get("channel") or state.channel,
            access=request.access,
            recorded=state.runtime,
        )

    async def _try(self, choice: Choice, begin: Callable[[Choice], Awaitable[None]] | None) -> None:
        shared, stopper, runtime = self._shared, self._stopper, choice.harness.id
        attempt_id = f"{shared.turn_id}.{len(self.attempts) + 1}"
        self.attempts.append(
            attempt := AttemptRun(attempt_id, choice, self._context(choice), shared)
        )
        with stopper.stoppable(f"runtime {runtime}", attempt.cancel_calls):
            try:
                if begin is not None:
                    await begin(choice)
                for warning in choice.warnings:
                    shared.outlet.warn(warning)
                await attempt.run(await attempt.prepare())
            except HostError as error:
                attempt.fail(error)
        if attempt.result.status == "interrupted":
            stopper.stop(AbortedError(f"{runtime} interrupted the turn, though nobody asked"))
            if stopper.failure is not None:
                attempt.fail(stopper.failure)
        await attempt.close()
        if self._steering.locked():  # A steer that was taken belongs in this turn's transcript.
            with anyio.move_on_after(1):
                async with self._steering:
                    pass

    def _context(self, choice: Choice) -> TurnContext:
        request = self._shared.request
        return TurnContext(
            turn_id=self._shared.turn_id,
            session=self._shared.session,
            channel=choice.selection.channel,
            agent=request.agent.id,
            workspace=request.workspace,
            access=request.access,
            model=choice.route.ref,
            runtime=choice.harness.id,
        )

    def _reason_to_go_on(self) -> str | None:
        last = self.attempts[-1]
        # The next model would not see what was steered in.
        if not last.replay_safe or self._stopper.stopped or self._steered:
            return None
        if (error := last.result.error) is not None:
            return error.message or error.kind if error.kind in MODEL_FAILURES else None
        return (outcome := last.summary.outcome) and f"its answer was {outcome}"

    def _fall_back(self, choice: Choice, reason: str) -> None:
        last = self.attempts[-1]
        last.projection.messages.take_back()
        if last.thread is not None:
            last.thread.abandon()
        message = f"{last.choice.route.ref} failed ({reason}); trying {choice.route.ref}"
        self._shared.outlet.put(events.Notice(message, "fallback"))
