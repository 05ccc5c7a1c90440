"""A host's use of Temporal: it signals sessions' workflows, and polls for a worker."""

import logging
import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import anyio
from msgspec import Struct

from harness_host._background import Background
from harness_host._temporal._bridge import HostCalls, SdkThread
from harness_host._temporal._dispatch import NODE_SECONDS, Dispatcher
from harness_host._temporal._lookup import COMMIT_SECONDS
from harness_host._temporal._messages import Start, Wake
from harness_host._temporal._names import Names
from harness_host.config import TemporalSettings
from harness_host.store._interface import SessionStore
from harness_host.turns._tracker import Tracker
from harness_host.turns._wakeups import Wakeups
from harness_host.turns._worker import LEFT_SECONDS, Worker
from harness_protocol import HostError, Record, Tasks, open_tasks, run_in_thread
from harness_protocol.errors import ConfigError, StorageError

if TYPE_CHECKING:
    from harness_host._temporal._client import Connection

T = TypeVar("T")

IDLE_SECONDS = 60
MOST_EVENTS = 500
_SIGNAL_SECONDS = 1
_CLOSE_SECONDS = 3

log = logging.getLogger("harness_host")


class EngineStatus(Record, frozen=True, kw_only=True):
    """What a server that can be reached knows of this store. The first worker makes the schedule.

    `pollers` counts the workers that the server has seen in the last few minutes.
    """

    address: str
    namespace: str
    task_queue: str
    pollers: int
    schedule_id: str
    schedule: Literal["running", "paused", "missing"]


class _Storing(Struct):
    """The write of a submitted turn. Once it has `ended`, it has an `id` unless it failed."""

    ended: anyio.Event
    ended_at: float = 0
    id: str | None = None


class Engine:
    """Schedules a store's submitted turns on Temporal. It starts nothing until it is used."""

    def __init__(
        self,
        settings: TemporalSettings,
        lease_seconds: float,
        *,
        store: SessionStore,
        tracker: Tracker,
        wakeups: Wakeups,
        tasks: Tasks,
    ) -> None:
        self._settings, self._lease_seconds = settings, lease_seconds
        self._store, self._tracker, self._wakeups = store, tracker, wakeups
        self._pending = Background(tasks)
        self._thread: SdkThread | None = None
        self._connection: Connection | None = None
        self._connecting = anyio.Lock()
        self._refusal: HostError | None = None
        self._is_away = self._is_closed = False

    async def submit(
        self, session: str, store: Callable[[Callable[[str], None]], Awaitable[tuple[str, T]]]
    ) -> tuple[str, T]:
        """Have `store` store a turn, and signal meanwhile.

        `store` calls its argument with the new turn's id before it writes. Its result begins with
        that id, or with an earlier turn's if this is a repeat.

        Temporal causes an error only if we have never reached it, which is likely a mistake, and
        nothing is stored then. Otherwise a sweep makes up for a signal that fails.
        """
        await self._connect()
        node = await self._store.hosts.preferred_node(session)
        storing, signals = _Storing(anyio.Event()), []

        def signal(id: str) -> None:
            ahead = partial(self._signal_ahead, session, Wake(id, node), storing)
            signals.append(self._pending.spawn(ahead))

        try:
            storing.id, rest = await store(signal)
        finally:
            storing.ended_at = anyio.current_time()
            storing.ended.set()
        with anyio.move_on_after(0 if self._is_away else _SIGNAL_SECONDS):
            await signals[0].wait()
        return storing.id, rest

    def wake(self, session: str) -> None:
        """In the background, signal a session if it now has a turn that is ready."""

        async def signal_if_ready() -> None:
            with suppress(StorageError):  # A sweep will find the turn.
                for turn in await self._store.turns.ready(1, (), session):
                    wake = Wake(turn.id, await self._store.hosts.preferred_node(session))
                    _warn(turn.id, await self._signal(session, wake))

        with suppress(RuntimeError):  # asyncio is exiting, and has cancelled our task group.
            self._pending.spawn(signal_if_ready)

    async def work(self, worker: Worker) -> None:
        """Give a worker turns until the host begins to close. Only the start can fail."""
        # The SDK allows a connection only one worker for each queue.
        thread, connection = await self._open_connection()
        await thread.call(connection.create_schedule)
        self._connection = self._connection or connection

        from harness_host._temporal._pollers import Pollers

        dispatcher = Dispatcher(
            worker,
            connection.names,
            lambda session, wake: thread.call(connection.signal, session, wake),
            store=self._store,
            tracker=self._tracker,
            wakeups=self._wakeups,
        )
        pollers = Pollers(connection, self._store.node, dispatcher, calls := HostCalls())
        async with open_tasks() as tasks:
            tasks.spawn(calls.serve)
            tasks.spawn(dispatcher.watch_store)
            self._pending.spawn(partial(self._poll, thread, pollers.run))
            try:
                with worker.working():
                    tasks.spawn(dispatcher.announce)
                    await worker.wait_closing()
            finally:
                thread.call_soon(pollers.stop)

    async def status(self) -> EngineStatus:
        """Ask the server, and change nothing there. Raises `StorageError` or `ConfigError`."""
        thread, connection = await self._connect()
        return EngineStatus(
            address=self._settings.address,
            namespace=self._settings.namespace,
            task_queue=self._settings.task_queue,
            pollers=await thread.call(connection.count_pollers),
            schedule_id=connection.names.schedule,
            schedule=await thread.call(connection.schedule_state),
        )

    async def aclose(self) -> None:
        """Give the last signals and the pollers a moment, and then stop in any case."""
        with anyio.move_on_after(_CLOSE_SECONDS):
            await self._pending.drain()
        self._is_closed, self._connection = True, None  # The SDK closes it when it is freed.
        if self._thread is not None:
            await self._thread.aclose()

    async def _poll(self, thread: SdkThread, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await thread.call(run)
        except RuntimeError:
            if not self._is_closed:  # Otherwise we closed before the server let the pollers go.
                raise

    async def _signal_ahead(self, session: str, wake: Wake, storing: _Storing) -> None:
        """Signal for a turn that is being stored, and again if a worker may have missed it."""
        awaited_until = anyio.current_time() + COMMIT_SECONDS
        problem = await self._signal(session, wake)
        await storing.ended.wait()
        if storing.id is not None:
            if problem is None and (storing.id != wake.turn or storing.ended_at > awaited_until):
                problem = await self._signal(session, Wake(storing.id, wake.node))
            _warn(storing.id, problem)

    async def _signal(self, session: str, wake: Wake) -> str | None:
        """Returns the problem, if there is one."""
        problem = None
        try:
            thread, connection = await self._connect()
            await thread.call(connection.signal, session, wake)
        except HostError as error:
            problem = error.message
        except RuntimeError:
            problem = f"the host closed before Temporal at {self._settings.address} had answered"
        self._is_away = problem is not None
        return problem

    async def _connect(self) -> "tuple[SdkThread, Connection]":
        """The connection for signals. Callers that wait for one try all get that try's error."""
        earlier = self._refusal
        if self._connection is None:
            async with self._connecting:
                if self._refusal is not None and self._refusal is not earlier:
                    raise HostError.from_info(self._refusal.info)
                try:
                    self._connection = self._connection or (await self._open_connection())[1]
                except HostError as error:
                    self._refusal = error
                    raise
        assert self._thread is not None
        return self._thread, self._connection

    async def _open_connection(self) -> "tuple[SdkThread, Connection]":
        if find_spec("temporalio") is None:
            raise ConfigError(
                "engine.temporal needs temporalio; install harness-host with its temporal extra"
            )
        names = Names(self._settings.task_queue, await self._store.identity())
        await run_in_thread(import_module, f"{__package__}._pollers", abandon_on_cancel=True)
        from harness_host._temporal._client import Connection

        if self._is_closed:
            raise RuntimeError("the Host is closed")
        thread = self._thread = self._thread or SdkThread()
        start = Start(
            queues=names.queues,
            # A frozen worker can cost this time twice, which must fit into about one lease.
            heartbeat_seconds=max(2, 0.3 * self._lease_seconds),
            node_seconds=NODE_SECONDS,
            idle_seconds=IDLE_SECONDS,
            retry_seconds=LEFT_SECONDS,
            most_events=MOST_EVENTS,
        )
        id = f"{os.getpid()}@{self._store.node}"
        return thread, await thread.call(Connection.open, self._settings, names, start, id)


def _warn(id: str, problem: str | None) -> None:
    if problem is not None:
        log.warning("turn %s is stored, and will start late: %s", id, problem)
