"""Reads of the store that many callers share, so that a crowd costs the store what one caller does.

One of the callers makes the query, and if it is cancelled, another does.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from contextvars import Context
from types import TracebackType
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

from harness_host.store._turn_records import StoredTurn
from harness_host.turns._wakeups import POLL_SECONDS
from harness_protocol import Tasks, Waits

T = TypeVar("T")

# Sending a few events to so many readers takes about a third as long as the pause.
_AT_A_TIME, _PAUSE_SECONDS = 8, 0.002


class _Batch:
    def __init__(self) -> None:
        self.ids: set[str] = set()
        self.over = anyio.Event()
        self.found: Mapping[str, StoredTurn] | None = None
        self.has_failed = False


class Finder:
    """Finds turns by id. Those that are asked for during one query share the next.

    A caller never joins a query that has begun, so it sees all that was stored before it asked.
    """

    def __init__(
        self, find: Callable[[Collection[str]], Awaitable[Mapping[str, StoredTurn]]]
    ) -> None:
        self._find = find
        self._running: _Batch | None = None
        self._next: _Batch | None = None

    async def find(self, id: str) -> StoredTurn | None:
        while (batch := self._next) is not None:
            batch.ids.add(id)
            await batch.over.wait()
            if batch.found is not None:
                return batch.found.get(id)
            if batch.has_failed:
                break
        else:
            (batch := _Batch()).ids.add(id)
            try:
                return (await self._run(batch)).get(id)
            except Exception:
                if len(batch.ids) == 1:
                    raise
        # Another caller's turn may be to blame for the failure, as when its row is damaged.
        return (await self._find([id])).get(id)

    async def _run(self, batch: _Batch) -> Mapping[str, StoredTurn]:
        try:
            if self._running is not None:
                self._next = batch
                try:
                    with anyio.move_on_after(POLL_SECONDS):  # Its connection may be a dead one.
                        await self._running.over.wait()
                finally:
                    self._next = None
            self._running = batch
            batch.found = await self._find(batch.ids)
            return batch.found
        except Exception:
            batch.has_failed = True
            raise
        finally:
            if self._running is batch:
                self._running = None
            batch.over.set()


class _Call(Generic[T]):
    """One piece of work, and the callers that are `waiting` for it, oldest first."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[anyio.Event, None] = OrderedDict()
        self.outcome: tuple[T] | Exception | None = None
        self.traceback: TracebackType | None = None  # Or each caller's would be added to it.
        self.is_handed_out = anyio.Event()

    def wake(self, count: int) -> None:
        for _ in range(min(count, len(self.waiting))):
            self.waiting.popitem(last=False)[0].set()


class SharedCalls(Generic[T]):
    """Gives those who ask the same about a turn, while one of them is at it, that one's outcome.

    They get it a few at a time, with a pause in between while this host `runs_turns`. The next call
    about that turn begins once all have it. By then they have come back for more, and can share
    that call too. One who does not come back holds up nobody.
    """

    def __init__(self, tasks: Tasks, runs_turns: Callable[[], bool]) -> None:
        self._tasks, self._runs_turns = tasks, runs_turns
        self._open: dict[tuple[str, int], _Call[T]] = {}
        self._handing_out: dict[_Call[T], str] = {}
        self._waiting_to_begin = 0

    @property
    def is_handing_out(self) -> bool:
        return bool(self._handing_out or self._waiting_to_begin)

    async def call(self, id: str, work: Callable[[], Awaitable[T]], position: int = 0) -> T:
        """Do `work`, or join the call that is open for the same turn and `position` in its log."""
        if (call := self._open.get(key := (id, position))) is None:
            call = self._open[key] = _Call()
        else:
            await self._wait(call, key)
        if call.outcome is None:
            try:
                await self._wait_handed_out(id)
                call.outcome = (await work(),)
            except Exception as error:
                call.outcome, call.traceback = error, error.__traceback__
            finally:
                self._pass_on(call, key)
        if isinstance(call.outcome, Exception):
            raise call.outcome.with_traceback(call.traceback)
        return call.outcome[0]

    async def _wait(self, call: _Call[T], key: tuple[str, int]) -> None:
        """Wait for the outcome, or for our turn to do the work."""
        call.waiting[woken := anyio.Event()] = None
        try:
            # A turn whose tool waits here must not keep the awaited one from running.
            with Waits.current().stepping_aside():
                await woken.wait()
        except BaseException:
            call.waiting.pop(woken, None)
            if woken.is_set() and call.outcome is None:
                self._pass_on(call, key)
            raise

    async def _wait_handed_out(self, id: str) -> None:
        self._waiting_to_begin += 1
        try:
            for earlier in [call for call, turn in self._handing_out.items() if turn == id]:
                await earlier.is_handed_out.wait()
        finally:
            self._waiting_to_begin -= 1

    def _pass_on(self, call: _Call[T], key: tuple[str, int]) -> None:
        """Give the others the outcome, or give one of them the work."""
        if call.outcome is None and call.waiting:
            call.wake(1)
            return
        del self._open[key]
        if len(call.waiting) > _AT_A_TIME and not isinstance(call.outcome, Exception):
            with suppress(RuntimeError):  # The host's tasks have ended.
                Context().run(self._tasks.spawn, self._hand_out, call)
                self._handing_out[call] = key[0]
                return
        call.wake(len(call.waiting))

    async def _hand_out(self, call: _Call[T]) -> None:
        try:
            while call.waiting:
                call.wake(_AT_A_TIME)
                await anyio.lowlevel.checkpoint()  # The pause begins once they have run.
                if self._runs_turns():
                    await anyio.sleep(_PAUSE_SECONDS)
        finally:
            call.wake(len(call.waiting))
            call.is_handed_out.set()
            del self._handing_out[call]
