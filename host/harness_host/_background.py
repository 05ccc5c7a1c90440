"""Work that no caller waits for, but a closing host does."""

from collections.abc import Awaitable, Callable

import anyio

from harness_protocol import Tasks


class Background:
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

    async def drain(self) -> None:
        while self._running:
            await self._running.pop().wait()
