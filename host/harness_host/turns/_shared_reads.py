"""Reads of the store that many callers share, so that a crowd costs the store what one caller does.

No task is started here. One of the callers makes the query, and if it is cancelled, another does.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import nullcontext
from types import TracebackType
from typing import Generic, TypeVar

import anyio

from harness_host.store._turn_records import StoredTurn
from harness_host.turns._wakeups import POLL_SECONDS
from harness_protocol import Waits

T = TypeVar("T")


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
    """The callers stand in the line of a lock. The first does the work while it holds that."""

    def __init__(self) -> None:
        self.line, self.callers = anyio.Lock(fast_acquire=True), 0
        self.outcome: tuple[T] | Exception | None = None
        self.traceback: TracebackType | None = None  # Or each caller's would be added to it.
        self.is_handed_out = anyio.Event()


class SharedCalls(Generic[T]):
    """Gives those who ask the same about a turn, while one of them is at it, that one's outcome.

    They get it one by one, each in a round of the event loop of its own, so that the turns which
    run here go on in between. The next call about that turn begins once all have it. By then they
    have come back for more, and can share that call too.
    """

    def __init__(self) -> None:
        self._open: dict[tuple[str, int], _Call[T]] = {}
        self._handing_out: dict[str, set[_Call[T]]] = {}
        self._waiting_to_begin = 0

    @property
    def is_handing_out(self) -> bool:
        return bool(self._handing_out or self._waiting_to_begin)

    async def call(self, id: str, work: Callable[[], Awaitable[T]], position: int = 0) -> T:
        """Do `work`, or join the call that is open for the same turn and `position` in its log."""
        if (call := self._open.get(key := (id, position))) is None:
            call = self._open[key] = _Call()
        call.callers += 1
        try:
            # A turn whose tool waits here must not keep the awaited one from running.
            with Waits.current().stepping_aside() if call.callers > 1 else nullcontext():
                await call.line.acquire()
            try:
                if call.outcome is None:
                    call.outcome = await self._outcome_of(id, work)
                    call.traceback = getattr(call.outcome, "__traceback__", None)
                    del self._open[key]
                    self._handing_out.setdefault(id, set()).add(call)
            finally:
                call.line.release()
        finally:
            self._leave(call, key)
        if isinstance(call.outcome, Exception):
            raise call.outcome.with_traceback(call.traceback)
        return call.outcome[0]

    async def _outcome_of(self, id: str, work: Callable[[], Awaitable[T]]) -> tuple[T] | Exception:
        self._waiting_to_begin += 1
        try:
            for earlier in list(self._handing_out.get(id, ())):
                await earlier.is_handed_out.wait()
        finally:
            self._waiting_to_begin -= 1
        try:
            return (await work(),)
        except Exception as error:
            return error

    def _leave(self, call: _Call[T], key: tuple[str, int]) -> None:
        call.callers -= 1
        if call.callers:
            return
        if call.outcome is None:
            del self._open[key]
            return
        call.is_handed_out.set()
        (calls := self._handing_out[key[0]]).remove(call)
        if not calls:
            del self._handing_out[key[0]]
