"""Work that runs apart from any caller, and whose failure has no caller to be raised to."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from harness_protocol import Secrets, Tasks
from harness_protocol.deadlines import HOST_STOP_SECONDS

T = TypeVar("T")

log = logging.getLogger("harness_host")


class Background:
    """Tasks that no caller waits for, but that a closing host lets finish."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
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


async def run_bounded(what: str, work: Callable[[], Awaitable[None]], secrets: Secrets) -> None:
    """Run one step of a clean-up. If it fails or hangs, log that, so that the other steps go on."""
    try:
        with anyio.fail_after(HOST_STOP_SECONDS):
            await work()
    except Exception as error:
        log.error("%s failed: %s", what, secrets.redact(repr(error)))
