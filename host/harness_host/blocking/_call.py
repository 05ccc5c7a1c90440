"""One piece of async work, as the thread that waits for it sees it."""

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

import anyio

T = TypeVar("T")

_SIGNAL_LOOK_SECONDS = 0.2


class Call(Generic[T]):
    """Runs `work` on an event loop, for another thread that takes its result and can cancel it.

    A `Future` would not do. Cancelling one does not wait for the work to clean up, and a signal
    handler that closes the host could find its lock held by the code that the signal interrupted.
    """

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._outcomes = SimpleQueue[tuple[T] | BaseException]()
        self._ended = SimpleQueue[None]()
        self._cancel: Callable[[], object] | None = None
        self._is_stopped = False

    async def run(self) -> None:
        outcome: tuple[T] | BaseException = RuntimeError("the Host is closed")
        try:
            with anyio.CancelScope() as scope:
                loop = asyncio.get_running_loop()
                self._cancel = partial(loop.call_soon_threadsafe, scope.cancel)
                if not self._is_stopped:
                    outcome = (await self._work(),)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and _is_cancelled():
                raise
            outcome = error
        finally:
            self._cancel = None
            self._ended.put(None)
            self._outcomes.put(outcome)

    def give(self, value: T) -> None:
        """Hand over a result while the work goes on."""
        self._outcomes.put((value,))

    def result(self) -> T:
        """Wait for the result, or raise the work's exception."""
        if isinstance(outcome := _take(self._outcomes), BaseException):
            raise outcome
        return outcome[0]

    def stop(self) -> None:
        """Cancel the work if it has not ended, and wait until it has cleaned up."""
        self._is_stopped = True  # First, so that work which has not begun never does.
        if (cancel := self._cancel) is not None:
            with suppress(RuntimeError):  # The work has just ended, and its loop too.
                cancel()
            _take(self._ended)


def _is_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def _take(queue: SimpleQueue[T]) -> T:
    # A wait does not notice `interrupt_main`, or a signal that the kernel gave to another thread.
    is_main = threading.current_thread() is threading.main_thread()
    while True:
        with suppress(Empty):
            return queue.get(timeout=_SIGNAL_LOOK_SECONDS if is_main else None)
