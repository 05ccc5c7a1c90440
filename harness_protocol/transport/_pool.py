"""A harness's children: started once, shared, capped, and released when idle."""

import math
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from functools import partial
from typing import Generic, TypeVar

import anyio

from harness_protocol._contract.context import HarnessContext, HarnessSettings
from harness_protocol._kit.waits import Waits
from harness_protocol.errors import AbortedError, HostError
from harness_protocol.transport._connection import Connection

C = TypeVar("C", bound=Connection)

FREE_CRASHES = 2
FIRST_BACKOFF_SECONDS = 0.1
LONGEST_BACKOFF_SECONDS = 5.0


class _Slot(Generic[C]):
    """One child in the pool, with its count of borrowers. Cancelling `life` closes the child."""

    def __init__(self, key: Hashable, child: C) -> None:
        self.key, self.child = key, child
        self.started = anyio.Event()
        self.life = anyio.CancelScope()
        self.users = 0
        self.users_aside = 0
        self.waits: list[Waits] = []
        self.retired = False
        self.idle_since = anyio.current_time()

    @property
    def counts(self) -> bool:
        """Whether it counts against the cap. It does not if all its borrowers stepped aside."""
        return not self.users or self.users_aside < self.users

    @property
    def usable(self) -> bool:
        if self.retired or self.child.failure is not None:
            return False
        # The guardian reports the child's exit only after it has killed the descendants. Checking
        # the pipe keeps a turn from starting on a dead child in the meantime.
        return not (self.started.is_set() and self.child.pipe.is_deserted)


class Pool(Generic[C]):
    """Starts a harness's connections on demand, lends them out, and closes the idle ones.

    It holds at most `maxChildren`, besides those whose attempts have stepped aside (see `Waits`).
    Past that number it asks such attempts to give their children up, if they offer to.
    Connections with equal keys are interchangeable.
    """

    def __init__(self, context: HarnessContext, settings: HarnessSettings) -> None:
        self._tasks, self._settings = context.tasks, settings
        self._slots: list[_Slot[C]] = []
        self._changed = anyio.Event()
        self._crashes = 0
        self._crashed_at = 0.0
        self._closed = False

    def children(self, key: Hashable = None) -> list[C]:
        """The running children: all of them, or those of one key."""
        return [
            slot.child
            for slot in self._slots
            if slot.started.is_set() and slot.child.failure is None and key in (None, slot.key)
        ]

    @asynccontextmanager
    async def lease(
        self, key: Hashable, make: Callable[[], C], *, turns: float = 1, prefer: C | None = None
    ) -> AsyncIterator[C]:
        """Borrow a started child that has fewer than `turns` borrowers, making one if need be.

        At the cap this evicts the child that has been idle longest, or waits with a notice.
        Cancelling one borrower does not disturb a start that others wait for.
        """
        waits, has_warned = Waits.current(), False
        with waits.before_prompt():
            while (slot := self._find(key, turns, prefer) or self._add(key, make)) is None:
                if not has_warned and all(other.users for other in self._slots):
                    has_warned = True
                    waits.warn(
                        f"waiting for one of {self._settings.max_children} busy child processes; "
                        "raise the harness's maxChildren to run more turns at once"
                    )
                await self._changed.wait()
        slot.users += 1
        slot.waits.append(waits)
        slot.life.deadline = math.inf
        self._reclaim()
        try:
            with waits.before_prompt():
                await slot.started.wait()
            slot.child.check()
            with waits.watching(partial(self._count_aside, slot)):
                yield slot.child
        finally:
            slot.waits.remove(waits)
            self._release(slot)

    def spawn_first(self, key: Hashable, make: Callable[[], C]) -> None:
        """If the pool is empty, spawn a child at once, for a `lease` that is about to follow.

        The program starts up even while the caller blocks the loop, as with imports. If nobody
        borrows it, it ends with the pool. A failure to spawn is left for the borrower.
        """
        if not (self._closed or self._slots) and (slot := self._add(key, make)):
            with suppress(HostError):
                Context().run(slot.child.spawn)

    def borrowers(self, child: C) -> int:
        return sum(slot.users for slot in self._slots if slot.child is child)

    def retire(self, child: C) -> None:
        """Stop lending a child, and close it once its borrowers are done."""
        for slot in self._slots:
            if slot.child is child:
                slot.retired = True
                if not slot.users:
                    slot.life.cancel()

    async def aclose(self) -> None:
        """Close every child, all at once."""
        self._closed = True
        for slot in self._slots:
            slot.life.cancel()
        while self._slots:
            await self._changed.wait()

    def _find(self, key: Hashable, turns: float, prefer: C | None) -> _Slot[C] | None:
        if self._closed:
            raise AbortedError("the harness is closed")
        for slot in self._slots:
            if slot.key == key and not slot.retired and slot.child.origin.has_changed():
                self.retire(slot.child)
        free = (
            slot
            for slot in self._slots
            if slot.key == key and slot.usable and slot.users < turns
            if not slot.life.cancel_called
        )
        return min(free, key=lambda slot: slot.child is not prefer, default=None)

    def _add(self, key: Hashable, make: Callable[[], C]) -> _Slot[C] | None:
        if self._room() <= 0:
            idle = [slot for slot in self._slots if not slot.users]
            if idle and not any(slot.life.cancel_called for slot in idle):
                min(idle, key=lambda slot: (slot.usable, slot.idle_since)).life.cancel()
            return None
        self._slots.append(slot := _Slot(key, make()))
        # A child serves many turns, so it must not keep the context variables of the first.
        Context().run(self._tasks.spawn, self._keep, slot, self._backoff())
        return slot

    def _room(self) -> int:
        """How many more children may start. It is below zero after attempts have stepped back."""
        return self._settings.max_children - sum(slot.counts for slot in self._slots)

    def _count_aside(self, slot: _Slot[C], change: int) -> None:
        slot.users_aside += change
        self._reclaim()
        self._announce()

    def _reclaim(self) -> None:
        """If more children are in use than the cap allows, ask for the oldest that are on offer."""
        in_use = [slot for slot in self._slots if slot.users]
        if (excess := len(in_use) - self._settings.max_children) > 0:
            offered = [s for s in in_use if all(w.give_way or w.is_stopping for w in s.waits)]
            for waits in (waits for slot in offered[:excess] for waits in slot.waits):
                if waits.give_way is not None:
                    waits.give_way()

    def _release(self, slot: _Slot[C]) -> None:
        slot.users -= 1
        now = anyio.current_time()
        if slot.child.failure is None and slot.started.is_set():
            self._crashes = 0
        elif slot.child.failure is not None and not slot.retired:
            slot.retired = True
            self._crashes, self._crashed_at = self._crashes + 1, now
        if not slot.users:
            slot.idle_since = now
            is_kept = slot.usable and self._room() >= 0
            slot.life.deadline = now + (self._settings.idle_seconds if is_kept else 0)
        self._announce()

    def _backoff(self) -> float:
        """How long to wait before a start, so that a crash loop does not become a fork loop."""
        if self._crashes <= FREE_CRASHES:
            return 0
        pause = FIRST_BACKOFF_SECONDS * 2.0 ** min(self._crashes - FREE_CRASHES - 1, 16)
        return self._crashed_at + min(pause, LONGEST_BACKOFF_SECONDS) - anyio.current_time()

    async def _keep(self, slot: _Slot[C], backoff: float) -> None:
        try:
            with slot.life:
                if backoff > 0:
                    await anyio.sleep(backoff)
                await slot.child.start()
                slot.started.set()
                await anyio.sleep_forever()
        except HostError:
            pass  # Borrowers find the error in `child.failure`.
        finally:
            try:
                await slot.child.aclose()
            finally:
                slot.started.set()
                self._slots.remove(slot)
                self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
