"""The workflows: one for each session, and one that the schedule starts for each sweep.

A running workflow is rebuilt by replaying its history through this code. So a change in which
activities and timers it starts, or in their order, must go behind `workflow.patched`. The recorded
histories in tests/temporal/ fail to replay otherwise.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError, TimeoutType
from temporalio.exceptions import TimeoutError as ActivityTimeout

from harness_host._temporal._messages import RUN_TURN, SETTLE, SWEEP, Outcome, Start, Wake
from harness_host._temporal._names import control_queue, turn_queue

_ONCE = RetryPolicy(maximum_attempts=1)
_NO_LIMIT = timedelta(days=3650)  # Temporal wants a limit, but a turn has its own.
# Signals add to the history while an activity is queued, and only a new run sheds them.
_QUEUED_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 4
# A turn that has been deleted no longer leads to its session, and a signal can come late.
_KEPT_TURNS = 4


@workflow.defn(name="harness-host.session")
class SessionWorkflow:
    """Has workers run a session's turns, one after another, and ends once it has been idle.

    It does not know which turns there are. Each activity asks the store for the next, runs that,
    and says whether another is ready.
    """

    @workflow.init
    def __init__(self, start: Start) -> None:
        self._start = start
        self._turns: list[str] = []
        self._node: str | None = None
        self._is_due = self._has_news = False
        self._failures = 0
        for wake in start.due:
            self.wake(wake)

    @workflow.signal
    def wake(self, wake: Wake) -> None:
        others = [turn for turn in self._turns if turn != wake.turn]
        self._turns, self._node = [wake.turn, *others][:_KEPT_TURNS], wake.node
        self._is_due = True
        self._has_news |= not wake.is_reminder

    @workflow.run
    async def run(self, start: Start) -> None:
        # Nothing is awaited between the last look at `_is_due` and either way out. If a signal
        # reaches the server meanwhile, it refuses to end the run, and has this step done again.
        while await _wait_until(lambda: self._is_due, start.idle_seconds):
            info = workflow.info()
            is_long = info.get_current_history_length() > start.most_events
            if is_long or info.is_continue_as_new_suggested():
                due = [Wake(turn, self._node) for turn in reversed(self._turns)]
                workflow.continue_as_new(replace(start, due=due))
            await self._follow(await self._dispatch())

    async def _dispatch(self) -> Outcome:
        """Offer the next turn to its node, and then to all. Settle if its activity is lost."""
        outcome = Outcome("full")
        self._has_news = False
        if self._node is not None:
            outcome = await self._offer(self._node)
        if outcome.state == "full":
            outcome = await self._offer(None)
        if outcome.state == "left":
            outcome = await self._search(outcome.nodes)
        if outcome.state == "held":
            queue = control_queue(self._start.queues)
            outcome = await self._execute(SETTLE, queue, _QUEUED_SECONDS)
        return outcome

    async def _search(self, nodes: list[str]) -> Outcome:
        """Offer a turn that a worker has left to each node, since chance might never find the one.

        The workers of a node take its tasks in rotation. So a node is given up once one of them has
        left the turn twice. One that is full stays in the round.
        """
        untried = deque(nodes)
        refused: set[str | None] = set()
        until = workflow.time() + self._start.retry_seconds
        while untried and workflow.time() < until and not self._has_news:
            outcome = await self._offer(node := untried.popleft())
            if outcome.state not in ("full", "left"):
                return outcome
            if outcome.state == "full" or outcome.worker not in refused:
                refused.add(outcome.worker)
                untried.append(node)
        if (seconds := until - workflow.time()) > 0:
            await _wait_until(lambda: self._has_news, seconds)
        return Outcome("left")

    async def _follow(self, outcome: Outcome) -> None:
        """Note what is to be done next."""
        self._failures = self._failures + 1 if outcome.state == "failed" else 0
        if outcome.state == "ready" and outcome.turn is not None:
            self.wake(Wake(outcome.turn, outcome.node, is_reminder=True))
        elif outcome.state != "idle":
            self._is_due = True
        if outcome.state in ("held", "full", "failed"):
            self._node = None  # Its worker may be the one at fault.
        if self._failures:
            await workflow.sleep(min(self._failures / 2, _LONGEST_PAUSE_SECONDS))

    async def _offer(self, node: str | None) -> Outcome:
        seconds = _QUEUED_SECONDS if node is None else self._start.node_seconds
        return await self._execute(RUN_TURN, turn_queue(self._start.queues, node), seconds)

    async def _execute(self, activity: str, queue: str, queued_seconds: float) -> Outcome:
        self._is_due = False  # The activity will see whatever has been signalled so far.
        try:
            outcome: Outcome = await workflow.execute_activity(
                activity,
                self._turns,
                result_type=Outcome,
                task_queue=queue,
                schedule_to_start_timeout=timedelta(seconds=queued_seconds),
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=timedelta(seconds=self._start.heartbeat_seconds),
                retry_policy=_ONCE,
            )
        except ActivityError as error:
            if isinstance(error.cause, CancelledError):  # An operator has cancelled the workflow.
                raise
            if not isinstance(error.cause, ActivityTimeout):
                return Outcome("failed")
            # A missed heartbeat does not prove a death. Only the lease in the store does.
            return Outcome("full" if error.cause.type is TimeoutType.SCHEDULE_TO_START else "held")
        return outcome


@workflow.defn(name="harness-host.sweep")
class SweepWorkflow:
    """Has one worker signal the sessions whose turns are ready, in case nobody else has."""

    @workflow.run
    async def run(self, start: Start) -> None:
        with suppress(ActivityError):  # The next sweep comes soon.
            await workflow.execute_activity(
                SWEEP,
                task_queue=control_queue(start.queues),
                start_to_close_timeout=timedelta(minutes=1),
                heartbeat_timeout=timedelta(seconds=start.heartbeat_seconds),
                retry_policy=_ONCE,
            )


async def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    if not condition():
        with suppress(TimeoutError):
            await workflow.wait_condition(condition, timeout=seconds)
    return condition()
