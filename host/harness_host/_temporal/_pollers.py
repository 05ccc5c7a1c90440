"""Polling Temporal's task queues for one worker, and passing the activities on to the host."""

import asyncio
import logging
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio import worker as sdk

from harness_host._temporal._bridge import HostCalls
from harness_host._temporal._client import SWEEP_SECONDS, Connection
from harness_host._temporal._dispatch import Dispatcher
from harness_host._temporal._messages import RUN_TURN, SETTLE, SWEEP, Outcome
from harness_host._temporal._names import control_queue, turn_queue
from harness_host._temporal._workflows import SessionWorkflow, SweepWorkflow
from harness_protocol._about import __version__
from harness_protocol.errors import HostError

T = TypeVar("T")

_BEATS_PER_TIMEOUT = 3
_RESTART_SECONDS = 1

log = logging.getLogger("harness_host")
# After a freeze, the SDK cancels activities that have ended meanwhile, which does no harm.
warnings.filterwarnings("ignore", "Cannot find activity to cancel", module="temporalio")


class Pollers:
    """The SDK's workers for the workflows, the node's turns, all turns and the control queue.

    An activity only waits for its turn, which is a task of the host. So when an activity is lost or
    cancelled, as in an outage or a drain, the turn goes on, and the workflow settles.
    """

    def __init__(
        self, connection: Connection, node: str | None, dispatcher: Dispatcher, host: HostCalls
    ) -> None:
        self._connection, self._node = connection, node
        self._dispatcher, self._host = dispatcher, host
        self._stopping = asyncio.Event()
        self._has_swept = self._is_away = False

    async def run(self) -> None:
        """Poll until `stop` is called or we are cancelled, and then shut the SDK's workers down."""
        watching = asyncio.create_task(self._keep_schedule())
        try:
            with ThreadPoolExecutor(2, "harness-host-workflows") as threads:
                await self._run_workers(self._new_workers(threads))
                while await self._reconnect():
                    await self._run_workers(self._new_workers(threads))
        finally:
            watching.cancel()

    def stop(self) -> None:
        self._stopping.set()

    async def _run_workers(self, workers: Sequence[sdk.Worker]) -> None:
        """Run until we stop, or the SDK gives up, as it does if it is refused for long."""
        runs = [asyncio.create_task(worker.run()) for worker in workers]
        stop = asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([stop, *runs], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stop.cancel()
            await asyncio.gather(*runs, *(w.shutdown() for w in workers), return_exceptions=True)

    async def _reconnect(self) -> bool:
        """False if we are to stop. A worker that has failed can keep its connection's queue."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _RESTART_SECONDS)
                return False
            with self._logging_outage():
                self._connection = await self._connection.again()
                return not self._stopping.is_set()

    def _new_workers(self, threads: ThreadPoolExecutor) -> list[sdk.Worker]:
        names, dispatcher = self._connection.names, self._dispatcher
        # Each open poll of a frozen worker loses a task, so there are as few as the SDK allows.
        workers = [
            self._new_worker(
                names.task_queue,
                workflows=[SessionWorkflow, SweepWorkflow],
                workflow_task_executor=threads,
                # The sandbox would import the whole host again for each workflow.
                workflow_runner=sdk.UnsandboxedWorkflowRunner(),
                workflow_task_poller_behavior=sdk.PollerBehaviorSimpleMaximum(2),
                sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
                max_concurrent_workflow_tasks=8,
            )
        ]
        slots = _Slots(partial(self._host.start, dispatcher.wait_store))
        control = [self._activity(SETTLE, dispatcher.settle, slots), self._sweep_activity(slots)]
        queue = control_queue(names.queues)
        workers.append(self._new_worker(queue, activities=control, tuner=slots.tuner()))
        for queue in (turn_queue(names.queues), turn_queue(names.queues, self._node)):
            slots = _Slots(partial(self._host.start, dispatcher.wait_room))
            turns = [self._activity(RUN_TURN, dispatcher.run_turn, slots)]
            workers.append(self._new_worker(queue, activities=turns, tuner=slots.tuner()))
        return workers

    def _new_worker(self, queue: str, **options: Any) -> sdk.Worker:
        return sdk.Worker(
            self._connection.client,
            task_queue=queue,
            build_id=__version__,  # By default, the SDK hashes every module that is loaded.
            activity_task_poller_behavior=sdk.PollerBehaviorSimpleMaximum(1),
            max_heartbeat_throttle_interval=timedelta(seconds=0.1),  # We pace them ourselves.
            **options,
        )

    def _activity(
        self, name: str, work: Callable[[str, list[str]], Awaitable[Outcome]], slots: "_Slots"
    ) -> Callable[[list[str]], Awaitable[Outcome]]:
        @activity.defn(name=name)
        async def run(turns: list[str]) -> Outcome:
            call = self._host.start(work, activity.info().workflow_id or "", turns)
            slots.note_arrival()
            return await _heartbeating(call) or Outcome("held")

        return run

    def _sweep_activity(self, slots: "_Slots") -> Callable[[], Awaitable[None]]:
        @activity.defn(name=SWEEP)
        async def sweep() -> None:
            self._has_swept = True
            slots.note_arrival()
            await _heartbeating(self._host.start(self._dispatcher.sweep))

        return sweep

    async def _keep_schedule(self) -> None:
        """Make the schedule again if it has gone. This also notices outages, unlike the polls."""
        while True:
            self._has_swept = False
            await asyncio.sleep(2 * SWEEP_SECONDS)
            with self._logging_outage():
                if not self._has_swept:
                    await self._connection.create_schedule()

    @contextmanager
    def _logging_outage(self) -> Iterator[None]:
        try:
            yield
            self._is_away = False
        except HostError as error:
            if not self._is_away:
                log.warning("the worker gets no new turns, and keeps trying: %s", error)
            self._is_away = True


class _Slots(sdk.CustomSlotSupplier):
    """Lets a queue be polled only once its last task has arrived, and `wait_able` has returned.

    A slot stands for one poll, not for a turn. A turn stops counting while it waits for a person,
    and an open poll of one queue must not keep the other from being polled.
    """

    def __init__(self, wait_able: Callable[[], Awaitable[None]]) -> None:
        self._wait_able, self._loop = wait_able, asyncio.get_running_loop()
        self._polling: sdk.SlotPermit | None = None
        self._is_free = asyncio.Event()
        self._is_free.set()

    def tuner(self) -> sdk.WorkerTuner:
        unused = sdk.FixedSizeSlotSupplier(2)
        return sdk.WorkerTuner.create_composite(
            activity_supplier=self,
            workflow_supplier=unused,
            local_activity_supplier=unused,
            nexus_supplier=unused,
        )

    async def reserve_slot(self, ctx: sdk.SlotReserveContext) -> sdk.SlotPermit:
        await self._is_free.wait()
        await self._wait_able()
        self._is_free.clear()
        self._polling = sdk.SlotPermit()
        return self._polling

    def note_arrival(self) -> None:
        self._polling = None
        self._is_free.set()

    def try_reserve_slot(self, ctx: sdk.SlotReserveContext) -> None:
        return None

    def mark_slot_used(self, ctx: sdk.SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: sdk.SlotReleaseContext) -> None:
        with suppress(RuntimeError):  # The SDK calls this from any thread, even after our end.
            self._loop.call_soon_threadsafe(self._release, ctx.permit)

    def _release(self, permit: sdk.SlotPermit) -> None:
        if permit is self._polling:  # The poll brought no task.
            self.note_arrival()


async def _heartbeating(call: "asyncio.Future[T]") -> T | None:
    """Wait for a call while sending heartbeats. None if the activity is cancelled."""
    timeout = activity.info().heartbeat_timeout
    assert timeout is not None
    try:
        while True:
            await asyncio.wait([call], timeout=timeout.total_seconds() / _BEATS_PER_TIMEOUT)
            if call.done():
                return call.result()
            activity.heartbeat()
    except asyncio.CancelledError:
        call.cancel()
        return None
