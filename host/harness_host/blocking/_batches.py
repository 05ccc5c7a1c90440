"""Reading an async iterator from another thread, with one crossing for many items."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Generic, Self, TypeVar

import anyio

from harness_host.blocking._portal import Portal

T = TypeVar("T")


class Batches(Generic[T]):
    """An iterator that fetches, each time it runs out, all that its source has ready.

    The source must lose nothing when it is cancelled. Nor then does this, on Ctrl-C.
    """

    def __init__(self, portal: Portal, source: AsyncIterator[T]) -> None:
        self._portal, self._source = portal, source
        self._ready = deque[T]()
        self._failure: Exception | None = None
        self._one_at_a_time: anyio.Lock | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while True:
            with suppress(IndexError):
                return self._ready.popleft()
            if not self._portal.call(self._fetch):
                raise StopIteration

    async def _fetch(self) -> bool:
        """Wait for an item, and take those that follow with no wait. False at the source's end."""
        self._one_at_a_time = self._one_at_a_time or anyio.Lock(fast_acquire=True)
        async with self._one_at_a_time:
            if self._ready:
                return True
            if self._failure is None:
                await self._take_ready()
            if self._ready or self._failure is None:
                return bool(self._ready)
            failure, self._failure = self._failure, None
            raise failure

    async def _take_ready(self) -> None:
        try:
            with anyio.CancelScope() as no_wait:
                async for item in self._source:
                    self._ready.append(item)
                    no_wait.cancel()
        except Exception as error:  # The reader gets it after the items that came before it.
            self._failure = error
