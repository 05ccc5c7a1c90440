"""Keeping something of a session in memory from one turn to the next, within bounds."""

import sys
from collections.abc import Iterable
from contextvars import Context
from typing import Generic, NamedTuple, TypeVar

import anyio

from harness_protocol._data.content import Entry
from harness_protocol._kit.tasks import Tasks

T = TypeVar("T")

IDLE_SECONDS = 600  # This also bounds the life of text that another process has deleted.
_BYTES_PER_ENTRY = 200


class _Slot(NamedTuple, Generic[T]):
    value: T
    size: int
    expires_at: float


class Kept(Generic[T]):
    """One value for each session, up to `most_bytes` in all. The oldest make room for the newest.

    A turn takes its session's value out, so that no other can see it while it changes. A value is
    dropped after `IDLE_SECONDS`, or when the `tasks` end.
    """

    def __init__(self, most_bytes: int, tasks: Tasks) -> None:
        self._most_bytes, self._bytes, self._tasks = most_bytes, 0, tasks
        self._slots: dict[str, _Slot[T]] = {}  # The oldest is first.
        self._is_watched = False

    def take(self, session: str) -> T | None:
        if (slot := self._slots.pop(session, None)) is None:
            return None
        self._bytes -= slot.size
        return slot.value

    def put(self, session: str, value: T, size: int) -> None:
        """A value that is larger than the whole bound is not kept, and displaces no other."""
        self.take(session)
        if size > self._most_bytes:
            return
        self._slots[session] = _Slot(value, size, anyio.current_time() + IDLE_SECONDS)
        self._bytes += size
        while self._bytes > self._most_bytes:
            self.take(next(iter(self._slots)))
        if not self._is_watched:
            self._is_watched = True
            # It outlives the turn, so it must not keep that turn's context variables.
            Context().run(self._tasks.spawn, self._expire)

    async def _expire(self) -> None:
        try:
            while self._slots:
                oldest = next(iter(self._slots))
                if (at := self._slots[oldest].expires_at) > anyio.current_time():
                    await anyio.sleep_until(at)
                else:
                    self.take(oldest)
        finally:
            self._slots, self._bytes, self._is_watched = {}, 0, False


def bytes_of(entries: Iterable[Entry]) -> int:
    """About how much memory the entries take."""
    size = 0
    for entry in entries:
        size += _BYTES_PER_ENTRY + sys.getsizeof(entry.text)
        if entry.media or entry.call or entry.steps or entry.provider_data:
            size += sum(len(media.data) for media in entry.media)
            size += sys.getsizeof(str((entry.call, entry.steps, entry.provider_data)))
    return size
