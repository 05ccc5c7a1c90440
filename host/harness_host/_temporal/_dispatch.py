"""What a worker does for Temporal's activities. All of it runs on the host's event loop."""

import os
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

import anyio

from harness_host._temporal._lookup import Lookup, Offer
from harness_host._temporal._messages import Outcome, Wake
from harness_host._temporal._names import Names
from harness_host.store._interface import WORK, SessionStore
from harness_host.store._turn_records import StoredTurn
from harness_host.store._turn_states import must_end
from harness_host.turns._tracker import Tracker
from harness_host.turns._wakeups import Wakeups
from harness_host.turns._worker import IDLE_POLL_SECONDS, Job, Worker
from harness_protocol.errors import StorageError

NODE_SECONDS = 2
"""How long a turn waits for its node before any worker may have it."""
_LOOK_SECONDS = 0.1
_MOST_SWEPT = 100_000
# In a long backlog most ready turns have had their signal, and more would only slow the server.
_MOST_REMINDERS = 500
_REMINDED_SECONDS = 30
_SIGNALS_AT_ONCE = 8


class Dispatcher:
    """Gives the next turn of a workflow's session to a `Worker`.

    Cancelling a method leaves a turn that it has started running.
    """

    def __init__(
        self,
        worker: Worker,
        names: Names,
        signal: Callable[[str, Wake], Awaitable[None]],
        *,
        store: SessionStore,
        tracker: Tracker,
        wakeups: Wakeups,
    ) -> None:
        self._worker, self._lookup, self._signal = worker, Lookup(store.turns, names), signal
        self._store, self._tracker, self._wakeups = store, tracker, wakeups
        self._id = os.urandom(8).hex()
        self._arriving, self._has_failed = 0, False
        self._activities: set[anyio.CancelScope] = set()
        self._reminded: dict[tuple[str, int], float] = {}

    async def watch_store(self) -> NoReturn:
        """Give up our activities when the store falls silent.

        Their heartbeats would otherwise keep other workers from the turns that we cannot serve.
        """
        while True:
            await anyio.sleep(_LOOK_SECONDS)
            if not self._store.hosts.is_in_touch:
                for scope in self._activities:
                    scope.cancel()

    async def wait_store(self) -> None:
        """Wait until the store works."""
        while not self._can_use_store:
            await anyio.sleep(IDLE_POLL_SECONDS if self._has_failed else _LOOK_SECONDS)
            if self._has_failed:
                with suppress(StorageError):
                    await self._store.check_writable()
                    self._has_failed = False

    async def wait_room(self) -> None:
        """Wait until there is room for a turn, beyond those that have been offered already."""
        while True:
            await self._wait_until(lambda: self._worker.room > self._arriving)
            if self._can_use_store:
                return
            await self.wait_store()

    async def run_turn(self, workflow: str, turns: list[str]) -> Outcome:
        """Run the session's next turn, if it has one that is ready."""
        offer = self._lookup.offer(workflow, turns)
        with self._while_in_touch() as scope, self._reporting():
            # The turn of the latest signal is nearly always the next, and trying it saves a query.
            if self._worker.room > self._arriving:
                await (job := self._worker.start(turns[0])).tried.wait()
                if job.was_ready or job.has_failed:
                    return await self._after(job, offer)
            with self._counting_arrival():
                if (turn := await self._lookup.next_turn(offer)) is None or turn.is_owned:
                    return Outcome("held" if turn else "idle")
                # Both of our queues can have had a poll open for the last place.
                with anyio.move_on_after(NODE_SECONDS):
                    await self._wait_until(lambda: self._worker.room > 0)
                if self._worker.room <= 0:
                    return Outcome("full")
                job = self._worker.start(turn.id)
            return await self._after(job, offer)
        return Outcome("held" if scope.cancelled_caught else "failed")

    async def settle(self, workflow: str, turns: list[str]) -> Outcome:
        """Wait until no live host has the session's turn, and apply the rule for a dead worker.

        The turn may be one whose activity was lost, or one from `run`, `stream` or `start`.
        """
        offer = self._lookup.offer(workflow, turns)
        with self._while_in_touch() as scope, self._reporting():
            while (turn := await self._lookup.next_turn(offer)) is not None:
                if not (turn.is_owned or must_end(turn)):
                    break
                # The tracker ends a turn that may not go on, and that takes no room.
                await self._tracker.wait(turn.id, lambda turn: not turn.is_owned)
            if turn is None:
                return Outcome("idle")
            node = await self._store.hosts.preferred_node(turn.session)
            # Going back through a queue could lose more time, to a frozen worker's open poll.
            if node in (None, self._store.node) and self._worker.room > self._arriving:
                return await self._after(self._worker.start(turn.id), offer)
            return Outcome("ready", turn.id, node)
        return Outcome("held" if scope.cancelled_caught else "failed")

    async def sweep(self) -> None:
        """Signal the sessions whose turns are ready, in case their own signals were never sent."""
        with self._while_in_touch(), self._reporting():
            now = anyio.current_time()
            self._reminded = {key: until for key, until in self._reminded.items() if until > now}
            ready = await self._store.turns.ready(_MOST_SWEPT, ())
            due = [turn for turn in ready if (turn.id, turn.fence) not in self._reminded]
            await self._for_each(random.sample(due, min(len(due), _MOST_REMINDERS)), self._remind)

    async def announce(self) -> None:
        """Ask for the turns that other workers have left, which this new one may be able to run."""

        async def ask_for(turn: StoredTurn) -> None:
            await self._signal(turn.session, Wake(turn.id, self._store.node))

        await self.wait_store()  # Only then do the others know of our node.
        with self._reporting():
            ready = await self._store.turns.ready(_MOST_SWEPT, ())
            await self._for_each([turn for turn in ready if turn.reason], ask_for)
        await self.sweep()

    async def _remind(self, turn: StoredTurn) -> None:
        node = await self._store.hosts.preferred_node(turn.session)
        await self._signal(turn.session, Wake(turn.id, node, is_reminder=True))
        self._reminded[turn.id, turn.fence] = anyio.current_time() + _REMINDED_SECONDS

    async def _for_each(
        self, turns: Sequence[StoredTurn], send: Callable[[StoredTurn], Awaitable[None]]
    ) -> None:
        async def send_some() -> None:
            with self._reporting():
                for turn in remaining:
                    await send(turn)

        remaining = iter(turns)
        async with anyio.create_task_group() as group:
            for _ in turns[:_SIGNALS_AT_ONCE]:
                group.start_soon(send_some)

    async def _after(self, job: Job, offer: Offer) -> Outcome:
        """Wait until the worker has ended a turn or let go of it, and say what comes next."""
        await job.done.wait()
        if job.has_failed:
            self._has_failed = True
            return Outcome("failed")
        if job.is_left:
            nodes = list(await self._store.hosts.worker_nodes())
            random.shuffle(nodes)  # Or the first that can would get all such turns.
            return Outcome("left", node=self._store.node, worker=self._id, nodes=nodes)
        if (turn := await self._lookup.next_turn(offer)) is None or turn.is_owned:
            return Outcome("held" if turn else "idle")
        node = (
            self._store.node if job.runner else await self._store.hosts.preferred_node(turn.session)
        )
        return Outcome("ready", turn.id, node)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._wakeups.alarm(WORK) as alarm:
            while not condition():
                await alarm.wait(IDLE_POLL_SECONDS)

    @property
    def _can_use_store(self) -> bool:
        return self._store.hosts.is_in_touch and not self._has_failed

    @contextmanager
    def _while_in_touch(self) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope() as scope:
            self._activities.add(scope)
            try:
                yield scope
            finally:
                self._activities.remove(scope)

    @contextmanager
    def _counting_arrival(self) -> Iterator[None]:
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1
            self._wakeups.wake(WORK)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Log a failure and go on. Its text must not reach Temporal."""
        try:
            yield
        except Exception as error:
            self._has_failed = True
            self._worker.report(error)
