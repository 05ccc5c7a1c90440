"""Calls between the host's event loop, which may be trio's, and the thread of Temporal's SDK."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any, NoReturn, TypeVar, TypeVarTuple

import anyio

from harness_host._background import way_into_this_loop
from harness_host.turns._wakeups import Alarm
from harness_protocol import run_in_thread

T = TypeVar("T")
Args = TypeVarTuple("Args")

_STOP_SECONDS = 0.5


class SdkThread:
    """A thread with an asyncio loop. It is a daemon, so it never keeps the program from exiting."""

    def __init__(self) -> None:
        self._loop, self._call_soon = asyncio.new_event_loop(), way_into_this_loop()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="harness-host-temporal", daemon=True)
        self._thread.start()

    async def call(self, work: Callable[[*Args], Coroutine[Any, Any, T]], *args: *Args) -> T:
        """Run a function on the thread. Cancelling cancels it, and does not wait for its end."""
        if self._is_closed:
            raise RuntimeError("the Host is closed")
        done = anyio.Event()
        # With the caller's context, libraries on the thread would take its loop for the caller's.
        future = Context().run(asyncio.run_coroutine_threadsafe, work(*args), self._loop)
        future.add_done_callback(lambda _: self._call_soon(done.set))
        try:
            await done.wait()
        finally:
            future.cancel()
        if future.cancelled():
            raise RuntimeError("the Host is closed")
        return future.result()

    def call_soon(self, callback: Callable[[], object]) -> None:
        if not self._is_closed:
            self._loop.call_soon_threadsafe(callback)

    async def aclose(self) -> None:
        """Cancel whatever still runs, and end the thread, within a bound."""
        self._is_closed = True
        self._loop.call_soon_threadsafe(self._loop.stop)
        await run_in_thread(self._thread.join, 5 * _STOP_SECONDS)

    def _run(self) -> None:
        self._loop.run_forever()
        if not self._let_tasks_end():
            for _ in range(2):  # The SDK takes a first cancellation as a request to shut down.
                for task in asyncio.all_tasks(self._loop):
                    task.cancel()
                self._let_tasks_end()
            # A worker that has not shut down may still call this loop from its native threads, and
            # would retry a closed one without end. The loop is closed when it is freed.
            return
        self._loop.close()

    def _let_tasks_end(self) -> bool:
        if tasks := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=_STOP_SECONDS))
        return all(task.done() for task in tasks)


class HostCalls:
    """Runs functions on the host's loop for the SDK's thread, while a task there runs `serve`.

    anyio's own ways in make the calling thread wait. A host whose loop was busy would then send no
    heartbeats.
    """

    def __init__(self) -> None:
        self._call_soon, self._alarm = way_into_this_loop(), Alarm()
        self._calls: deque[Callable[[], Coroutine[Any, Any, None]]] = deque()

    async def serve(self) -> NoReturn:
        async with anyio.create_task_group() as group:
            while True:
                while self._calls:
                    group.start_soon(self._calls.popleft())
                await self._alarm.wait()
        raise AssertionError("only a cancellation ends the group")

    def start(self, work: Callable[[*Args], Awaitable[T]], *args: *Args) -> "asyncio.Future[T]":
        """Call this on the SDK's thread. Cancelling the future cancels the function."""
        future: Future[T] = Future()
        self._calls.append(partial(self._run, future, partial(work, *args)))
        self._call_soon(self._alarm.set)
        return asyncio.wrap_future(future)

    async def _run(self, future: Future[T], work: Callable[[], Awaitable[T]]) -> None:
        def pass_on_cancel(_: object) -> None:
            if future.cancelled():
                self._call_soon(scope.cancel)

        with anyio.CancelScope() as scope:
            future.add_done_callback(pass_on_cancel)
            try:
                finish = partial(future.set_result, await work())
            except Exception as error:
                finish = partial(future.set_exception, error)
            if future.set_running_or_notify_cancel():
                finish()
