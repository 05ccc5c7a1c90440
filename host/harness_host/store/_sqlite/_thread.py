"""The thread in which one connection's queries run."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from harness_host._background import way_into_this_loop

T = TypeVar("T")

_Job = tuple[Callable[[], Any], Future[Any], Callable[[], None]]


class QueryThread:
    """Runs functions one at a time, in the order of asking. The thread starts with the first.

    `run_in_thread` takes four rounds of the event loop for each call, and longer than most queries
    take. This takes two, and goes from one waiting call to the next without the loop.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._stop: weakref.finalize[Any, QueryThread] | None = None

    @property
    def is_running(self) -> bool:
        return self._stop is not None

    async def run(self, work: Callable[[], T]) -> T:
        """Cancelling withdraws work that has not begun, and waits for work that has."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._stop is None:
            name = "harness-host store"
            threading.Thread(target=_serve, args=[self._jobs], name=name, daemon=True).start()
            self._stop = weakref.finalize(self, self._jobs.put, None)
            self._stop.atexit = False  # A host that is closed at exit still needs the thread.
        outcome, done = Future[T](), anyio.Event()
        self._jobs.put((work, outcome, partial(way_into_this_loop(), done.set)))
        try:
            await done.wait()
        finally:
            if not (done.is_set() or outcome.cancel()):
                with anyio.CancelScope(shield=True):
                    await done.wait()
        return outcome.result()

    def stop(self) -> None:
        """Let the thread end after the work that it has. Call `run` no more."""
        if self._stop is not None:
            self._stop()


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    while (job := jobs.get()) is not None:
        _do(*job)
        del job  # It refers to our owner, which could otherwise never be collected.


def _do(work: Callable[[], T], outcome: Future[T], wake: Callable[[], None]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        wake()
