"""A turn's observer hooks, run in order without holding the turn up."""

from collections import deque

from harness_host._background import Background
from harness_host.plugins._hooks import Hooks
from harness_protocol.hooks import HookName


class Backlog:
    def __init__(self, hooks: Hooks, background: Background) -> None:
        self._hooks, self._background = hooks, background
        self._due: deque[tuple[HookName, object]] = deque()

    def add(self, name: HookName, event: object) -> None:
        if self._hooks.has(name):
            self._due.append((name, event))
            if len(self._due) == 1:
                self._background.spawn(self._work)

    async def _work(self) -> None:
        while self._due:
            await self._hooks.observe(*self._due[0])
            self._due.popleft()
