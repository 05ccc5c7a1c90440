"""A turn's observer hooks, run in order without holding the turn up."""

from collections import deque

import anyio

from harness_host.plugins._hooks import Hooks
from harness_protocol import Tasks
from harness_protocol.hooks import HookName


class Backlog:
    """While it has work, an event in `busy` lets the closing host wait for it."""

    def __init__(self, hooks: Hooks, tasks: Tasks, busy: set[anyio.Event]) -> None:
        self._hooks, self._tasks, self._busy = hooks, tasks, busy
        self._due: deque[tuple[HookName, object]] = deque()

    def add(self, name: HookName, event: object) -> None:
        if self._hooks.has(name):
            self._due.append((name, event))
            if len(self._due) == 1:
                self._busy.add(done := anyio.Event())
                self._tasks.spawn(self._work, done)

    async def _work(self, done: anyio.Event) -> None:
        try:
            while self._due:
                await self._hooks.observe(*self._due[0])
                self._due.popleft()
        finally:
            self._busy.remove(done)
            done.set()
