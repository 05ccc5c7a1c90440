"""Keeping something of a session in memory from one turn to the next, within a bound."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from harness_protocol._data.content import Entry

T = TypeVar("T")

_BYTES_PER_ENTRY = 250


class Kept(Generic[T]):
    """One value for each session, up to `most_bytes` in all. The oldest make room for the newest.

    A turn takes its session's value out, so that no other can see it while it changes.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._values: dict[str, tuple[T, int]] = {}

    def take(self, session: str) -> T | None:
        if session not in self._values:
            return None
        value, size = self._values.pop(session)
        self._bytes -= size
        return value

    def put(self, session: str, value: T, size: int) -> None:
        """A value that is larger than the whole bound is not kept, and displaces no other."""
        self.take(session)
        if size > self._most_bytes:
            return
        self._values[session] = value, size
        self._bytes += size
        while self._bytes > self._most_bytes:
            self.take(next(iter(self._values)))


def bytes_of(entries: Iterable[Entry]) -> int:
    """About how much memory the entries take."""
    size = 0
    for entry in entries:
        size += _BYTES_PER_ENTRY + len(entry.text)
        if entry.media or entry.call or entry.steps or entry.provider_data:
            size += sum(len(media.data) for media in entry.media)
            size += len(str((entry.call, entry.steps, entry.provider_data)))
    return size
