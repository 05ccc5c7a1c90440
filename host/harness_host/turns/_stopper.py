"""The one way in which a turn is cut short: by an interrupt, a time limit or an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from harness_protocol.errors import CrashedError, HostError


class Stopper:
    """`failure` stays None for a plain interrupt. `cause` is the foreign exception behind it."""

    def __init__(self) -> None:
        self.stopped = False
        self.failure: HostError | None = None
        self.cause: Exception | None = None
        self._cancel: Callable[[], None] | None = None

    def stop(self, failure: HostError | None = None) -> None:
        """The first reason counts."""
        if not self.stopped:
            self.stopped, self.failure = True, failure
            if self._cancel is not None:
                self._cancel()

    @contextmanager
    def stoppable(self, who: str, on_stop: Callable[[], None] | None = None) -> Iterator[None]:
        """A stretch that `stop` cancels. An exception in it stops the turn, and is `who`'s."""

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
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, HostError):
            return error
        self.cause = error
        return CrashedError(f"{who} raised {error!r}")
