"""Waking the tasks that wait for a change in the store."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio

from harness_host.store._interface import Hosts
from harness_protocol import Tasks
from harness_protocol.errors import StorageError

POLL_SECONDS = 0.25
"""How often a waiting task looks for itself, since a wake-up can get lost."""


class Alarm:
    """Wakes one task. If it is `set` while that task is busy, the next `wait` returns at once."""

    def __init__(self) -> None:
        self._event = anyio.Event()

    @property
    def is_set(self) -> bool:
        return self._event.is_set()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float | None = None) -> None:
        with anyio.move_on_after(seconds):
            await self._event.wait()
        if self._event.is_set():
            self._event = anyio.Event()


class Wakeups:
    """Passes the store's topics on to alarms. It starts to listen when the first one is made."""

    def __init__(self, hosts: Hosts, tasks: Tasks) -> None:
        self._hosts, self._tasks = hosts, tasks
        self._alarms: dict[str, set[Alarm]] = {}
        self._is_listening = False

    @contextmanager
    def alarm(self, topic: str) -> Iterator[Alarm]:
        """An alarm for a topic. Make it before the first look, or a change could slip between."""
        if not self._is_listening:
            self._is_listening = True
            self._tasks.spawn(self._listen)
        (alarms := self._alarms.setdefault(topic, set())).add(alarm := Alarm())
        try:
            yield alarm
        finally:
            alarms.remove(alarm)
            if not alarms:
                del self._alarms[topic]

    def wake(self, topic: str) -> None:
        for alarm in self._alarms.get(topic, ()):
            alarm.set()

    def wake_all(self) -> None:
        for topic in self._alarms:
            self.wake(topic)

    async def _listen(self) -> None:
        with suppress(StorageError, OSError):  # Without it, every wait still ends, a little later.
            await self._hosts.listen(self.wake)
