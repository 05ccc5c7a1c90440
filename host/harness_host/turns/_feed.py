"""A turn's events on their way to its reader. Putting never waits, so no reader blocks a child."""

from collections.abc import Callable, Iterator

import anyio

from harness_protocol.errors import HostError, StalledError
from harness_protocol.events import AnyEvent, ReasoningDelta, TextDelta, ToolFinished, ToolOutput

MERGE_AFTER_EVENTS = 4096
MAX_UNREAD_EVENTS = 100_000
MAX_UNREAD_CHARACTERS = 64 << 20

Delta = TextDelta | ReasoningDelta | ToolOutput


class Feed:
    """Once the reader falls behind, the deltas of each item merge. Past a cap, `overflow` is told.

    The reader takes everything that waits as one `batch`, and calls `refill` when that is spent.
    """

    def __init__(self, overflow: Callable[[HostError], None]) -> None:
        self.batch: Iterator[AnyEvent] = iter(())
        self._overflow = overflow
        self._waiting: list[AnyEvent] = []
        self._merging: dict[tuple[type[Delta], str], bytearray] = {}
        self._characters = 0
        self._arrived: anyio.Event | None = None
        self._closed = False

    def put_delta(self, delta: Delta) -> None:
        if self._characters > MAX_UNREAD_CHARACTERS:
            self._overflow(_unread(f"{MAX_UNREAD_CHARACTERS >> 20} Mi characters"))
            return
        self._characters += len(delta.text)
        if len(self._waiting) < MERGE_AFTER_EVENTS:
            self._waiting.append(delta)
        else:
            merged = self._merging.setdefault((type(delta), delta.item_id), bytearray())
            merged += delta.text.encode(errors="replace")
        if self._arrived is not None:
            self._wake()

    def put(self, event: AnyEvent) -> None:
        if len(self._waiting) > MAX_UNREAD_EVENTS:
            self._overflow(_unread(f"{MAX_UNREAD_EVENTS} events"))
        if isinstance(event, ToolFinished):
            if self._characters > MAX_UNREAD_CHARACTERS:
                self._overflow(_unread(f"{MAX_UNREAD_CHARACTERS >> 20} Mi characters"))
            self._characters += len(event.output)
        self._end_merging()
        self._waiting.append(event)
        self._wake()

    def close(self) -> None:
        self._closed = True
        self._wake()

    async def refill(self) -> bool:
        """Wait for the next batch. False if there will be none."""
        while not self._waiting:
            if self._closed:
                return False
            self._arrived = self._arrived or anyio.Event()
            await self._arrived.wait()
        if self._merging:
            self._end_merging()
        self.batch, self._waiting, self._characters = iter(self._waiting), [], 0
        return True

    def _end_merging(self) -> None:
        for (kind, item_id), text in self._merging.items():
            self._waiting.append(kind(item_id, text.decode()))
        self._merging.clear()

    def _wake(self) -> None:
        if self._arrived is not None:
            self._arrived.set()
            self._arrived = None


def _unread(amount: str) -> StalledError:
    return StalledError(f"over {amount} of this turn wait unread; read its stream, or use run()")
