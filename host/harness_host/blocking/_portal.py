"""The thread whose event loop runs an async host, and the way into it from other threads."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from harness_host._api.host import Host
from harness_host.blocking import _forks
from harness_host.blocking._call import Call
from harness_protocol.deadlines import CALL_STOP_SECONDS, HOST_STOP_SECONDS

T = TypeVar("T")

_LOOK_SECONDS = 0.002


class Portal:
    """Keeps an async host open on a thread of its own, from its first use until it is closed.

    The thread is a daemon, so that it never keeps the interpreter from exiting. An exit handler
    closes the host instead.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self._thread = threading.Thread(target=self._run, name="harness-host", daemon=True)
        self._pid: int | None = None
        self._ready = threading.Event()
        self._portal: BlockingPortal | None = None
        self._failure: BaseException | None = None
        self._starting: set[Call[Any]] = set()

    @property
    def is_inherited(self) -> bool:
        """Whether the host was opened before a fork. The thread did not come along."""
        return self._pid is not None and self._pid != os.getpid()

    def open(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                "this turn's handle is from before a fork; get a new one with host.turn(id)"
            )
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "an async function or a hook cannot call the blocking Host that runs it, since "
                "both would wait for ever; call it from a tool or a handler that is not async"
            )
        if not self._ready.is_set():
            with _forks.holding_back():
                if self._pid is None:
                    self._start_thread()
                self._ready.wait()
        if self._failure is not None:
            raise RuntimeError(f"the Host has failed: {self._failure!r}") from self._failure

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run async work to its end. Ctrl-C cancels it, and is raised once it has cleaned up."""
        with self._running(Call(work)) as call:
            return call.result()

    @contextmanager
    def enter(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Keep a task inside an `async with` block for as long as the caller is in this one."""

        async def hold() -> T:
            async with manager as value:
                call.give(value)
                await self.host._closed.wait()
            return value

        with self._running(call := Call(hold)):
            yield call.result()

    def close(self, drain: float | timedelta = 0) -> None:
        with self._running(Call(partial(self.host.aclose, drain))) as call:
            try:
                call.result()
            except KeyboardInterrupt:  # Closing cannot be cancelled, but it can be hurried.
                self.call(self.host.aclose)
                raise
        if self.host._closed.is_set():  # It is not yet, if a tool or a handler is the caller.
            self._thread.join()

    @contextmanager
    def _running(self, call: Call[T]) -> Iterator[Call[T]]:
        self.open()
        try:
            self._start(call)
            yield call
        finally:
            if not self.is_inherited:  # The caller may have forked inside its block.
                call.stop()

    def _start(self, call: Call[Any]) -> None:
        try:
            self._starting.add(call)
            if (portal := self._portal) is not None:
                portal.start_task_soon(call.run)
                return
        finally:
            self._starting.discard(call)
        # A closed host still gives a stream's last events and its result, and refuses all else.
        threading.Thread(target=anyio.run, args=(call.run,), daemon=True).start()

    def _start_thread(self) -> None:
        self._pid = os.getpid()  # First, since Ctrl-C may come while `start` waits for the thread.
        atexit.register(self._close_at_exit)
        try:
            self._thread.start()
        except RuntimeError:
            self._pid = None
            raise

    def _run(self) -> None:
        try:
            anyio.run(self._serve)
        except BaseException as error:
            self._failure = error
        finally:
            self._portal = None
            self._ready.set()
            atexit.unregister(self._close_at_exit)

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        with _forks.pausing(self._loop), anyio.CancelScope() as last_calls:
            async with self.host, BlockingPortal() as self._portal:
                self._ready.set()
                await self.host._closed.wait()
                self._portal = None
                last_calls.deadline = anyio.current_time() + CALL_STOP_SECONDS
                while self._starting:  # A call that is sent to a loop as it stops never returns.
                    await anyio.sleep(_LOOK_SECONDS)

    def _close_at_exit(self) -> None:
        """Close within a bound, even if the user's async code is blocking the loop."""
        if self._portal is not None and not self.is_inherited:
            with suppress(RuntimeError):  # It has just closed.
                asyncio.run_coroutine_threadsafe(self.host.aclose(), self._loop)
            self._thread.join(2 * HOST_STOP_SECONDS)
