"""Work that runs apart from any caller, and whose failure has no caller to be raised to."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from harness_protocol import Secrets, Tasks
from harness_protocol.deadlines import HOST_STOP_SECONDS

T = TypeVar("T")

log = logging.getLogger("harness_host")


class Timers:
    """Calls functions at given times, all from one task, which starts with the first.

    Most of a turn's timers never go off, and a task for each would cost much to start and cancel.
    """

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._times: dict[Callable[[], object], float] = {}
        self._sleep: anyio.CancelScope | None = None

    def set(self, call: Callable[[], object], at: float) -> None:
        """Have `call` called once, at this time and no longer at any that was set before."""
        self._times[call] = at
        if self._sleep is None:
            self._sleep = anyio.CancelScope(deadline=at)
            # It serves many turns, so it must not keep the context variables of the first.
            Context().run(self._tasks.spawn, self._run, self._sleep)
        elif at < self._sleep.deadline:
            self._sleep.deadline = at

    def clear(self, call: Callable[[], object]) -> float:
        """Do not call `call` after all. Returns the time that it had, or infinity."""
        return self._times.pop(call, math.inf)

    async def _run(self, sleep: anyio.CancelScope) -> None:
        while True:
            with sleep:
                await anyio.sleep_forever()
            now = anyio.current_time()
            for call in [call for call, at in self._times.items() if at <= now]:
                try:
                    if self.clear(call) < math.inf:
                        call()
                except Exception:
                    log.exception("a timer failed: %r", call)
            next_at = min(self._times.values(), default=math.inf)
            sleep = self._sleep = anyio.CancelScope(deadline=next_at)


class Background:
    """Tasks that no caller waits for, but that a closing host lets finish."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks, self.timers = tasks, Timers(tasks)
        self._running: set[anyio.TaskHandle[None]] = set()

    def spawn(self, work: Callable[[], Awaitable[None]]) -> anyio.TaskHandle[None]:
        async def run() -> None:
            try:
                await work()
            finally:
                self._running.discard(task)

        self._running.add(task := self._tasks.spawn(run))
        return task

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await work that must not stop halfway. If the caller is cancelled, it goes on.

        A shield would not do, since asyncio's own cancellation goes through one.
        """
        outcome: list[T] = []
        failure: Exception = RuntimeError("the Host is closed")

        async def keep_outcome() -> None:
            nonlocal failure
            try:
                outcome.append(await work())
            except Exception as error:
                failure = error

        await self.spawn(keep_outcome).wait()
        if not outcome:
            raise failure
        return outcome[0]

    async def drain(self) -> None:
        """Wait until no task is left, including those that start in the meantime."""
        while self._running:
            await self._running.pop().wait()


def way_into_this_loop() -> Callable[[Callable[[], object]], None]:
    """A function with which any thread can have the current loop call something, with no wait."""
    loop: Any = anyio.lowlevel.current_token().native_token
    is_asyncio = hasattr(loop, "call_soon_threadsafe")
    schedule = loop.call_soon_threadsafe if is_asyncio else loop.run_sync_soon

    def call_soon(callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has ended, and with it whoever waited.
            schedule(callback)

    return call_soon


async def run_bounded(what: str, work: Callable[[], Awaitable[None]], secrets: Secrets) -> None:
    """Run one step of a clean-up. If it fails or hangs, log that, so that the other steps go on."""
    try:
        with anyio.fail_after(HOST_STOP_SECONDS):
            await work()
    except Exception as error:
        log.error("%s failed: %s", what, secrets.redact(repr(error)))
