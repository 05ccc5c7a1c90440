"""Cutting a turn short: by an interrupt, by its time limit, or by an error."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from harness_host._background import Timers
from harness_protocol.errors import CrashedError, HostError, TurnTimeoutError


class Stopper:
    """The one way in which a turn is stopped. It cancels whatever the turn is doing.

    `failure` is the error that the turn should end with, and stays None for a plain interrupt. If
    that error stands for an exception that is not ours, `cause` is that exception. `is_parking`
    says that the turn was stopped only so that a worker can take it up again later.
    """

    def __init__(self) -> None:
        self.stopped = self.is_parking = False
        self.failure: HostError | None = None
        self.cause: Exception | None = None
        self._cancel: Callable[[], None] | None = None

    def stop(self, failure: HostError | None = None) -> None:
        """Stop the turn. If it is stopped more than once, the first reason counts."""
        if not self.stopped:
            self.stopped, self.failure = True, failure
            if self._cancel is not None:
                self._cancel()

    def park(self) -> None:
        self.is_parking |= not self.stopped
        self.stop()

    @contextmanager
    def stoppable(self, who: str, on_stop: Callable[[], None] | None = None) -> Iterator[None]:
        """A block that `stop` cancels. An exception in it stops the turn, as `who`'s fault."""

        def cancel() -> None:
            scope.cancel()
            if on_stop is not None:
                on_stop()

        try:
            with anyio.CancelScope() as scope:
                self._cancel = cancel
                if self.stopped:
                    cancel()
                yield
        except Exception as error:
            self.stop(self.blame(who, error))
        finally:
            self._cancel = None

    def blame(self, who: str, error: Exception) -> HostError:
        """The exception as a `HostError`. Any other exception counts as a crash of `who`."""
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, HostError):
            return error
        self.cause = error
        return CrashedError(f"{who} raised {error!r}")


class Clock:
    """A turn's time limit. It stands still while the turn waits for a person."""

    def __init__(self, timers: Timers, stopper: Stopper) -> None:
        self._timers, self._stopper = timers, stopper
        self._waits = 0
        self._limit = self._left = math.inf

    def start(self, seconds: float) -> None:
        """Stop the turn once the time is up, unless `stop` comes first."""
        self._limit = self._left = seconds
        self._go_on()

    def stop(self) -> None:
        self._left = math.inf
        self._timers.clear(self._expire)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._waits:
            self._left = self._timers.clear(self._expire) - anyio.current_time()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self._go_on()

    def _go_on(self) -> None:
        if not self._waits and self._left < math.inf:
            self._timers.set(self._expire, anyio.current_time() + self._left)

    def _expire(self) -> None:
        error = TurnTimeoutError(f"the turn took over {self._limit:g} s; raise its timeout")
        self._stopper.stop(error)
