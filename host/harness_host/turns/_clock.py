"""A turn's time limit, which stands still while the turn waits for a person."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from harness_protocol.errors import HostError, TurnTimeoutError


class Clock:
    def __init__(self) -> None:
        self._alarm = anyio.CancelScope()
        self._waits = 0
        self._left = math.inf

    async def run(self, seconds: float, expire: Callable[[HostError], None]) -> None:
        """Call `expire` once the time is up, unless `stop` comes first."""
        self._left = seconds
        if not self._waits:
            self._alarm.deadline = anyio.current_time() + seconds
        with self._alarm:
            await anyio.sleep_forever()
        if self._left < math.inf:
            expire(TurnTimeoutError(f"the turn took over {seconds:g} s; raise its timeout"))

    def stop(self) -> None:
        self._left = math.inf
        self._alarm.cancel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._waits and self._alarm.deadline < math.inf:
            self._left = self._alarm.deadline - anyio.current_time()
            self._alarm.deadline = math.inf
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._alarm.deadline = anyio.current_time() + self._left
