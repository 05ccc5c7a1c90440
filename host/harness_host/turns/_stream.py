"""A turn's events, on their way to whoever reads its stream."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

import anyio
from msgspec.structs import replace

from harness_protocol import TurnResult
from harness_protocol.errors import HostError, StalledError
from harness_protocol.events import (
    AnyEvent,
    ReasoningDelta,
    TextDelta,
    ToolFinished,
    ToolOutput,
    TurnEnded,
)

MERGE_AFTER_EVENTS = 4096
MAX_UNREAD_EVENTS = 100_000
MAX_UNREAD_CHARACTERS = 64 << 20

Delta = TextDelta | ReasoningDelta | ToolOutput


class Stream:
    """Holds a turn's events until its one reader takes them.

    Adding an event never waits, so a slow reader cannot hold up a child that other sessions use.
    When the reader falls behind, the deltas of each item are merged. When even that is too much,
    `on_overflow` is given the error that the turn should end with.

    The reader iterates over `batch`, and calls `refill` when that is used up. `shows_messages`
    says that a person may see a message as soon as it is added, so a retry would repeat it.
    """

    def __init__(self, on_overflow: Callable[[HostError], None]) -> None:
        self._on_overflow = on_overflow
        self.shows_messages = True
        self.batch: Iterator[AnyEvent] = iter(())
        self._waiting: list[AnyEvent] = []
        self._merging: dict[tuple[type[Delta], str], tuple[Delta, bytearray]] = {}
        self._characters = 0
        self._arrived: anyio.Event | None = None
        self._ended = False

    def put_delta(self, delta: Delta, /) -> None:
        if self._characters > MAX_UNREAD_CHARACTERS:
            self._on_overflow(_unread(f"{MAX_UNREAD_CHARACTERS >> 20} Mi characters"))
            return
        self._characters += len(delta.text)
        if len(self._waiting) < MERGE_AFTER_EVENTS:
            self._waiting.append(delta)
        else:
            _, merged = self._merging.setdefault((type(delta), delta.item_id), (delta, bytearray()))
            merged += delta.text.encode(errors="replace")
        if self._arrived is not None:
            self._wake()

    def put_texts(self, item_id: str, texts: Sequence[str]) -> None:
        """Like `put_delta` with a `TextDelta` for each text."""
        deltas = map(TextDelta, repeat(item_id), texts)
        characters = self._characters + sum(map(len, texts))
        if (
            len(self._waiting) + len(texts) > MERGE_AFTER_EVENTS
            or characters > MAX_UNREAD_CHARACTERS
        ):
            for delta in deltas:
                self.put_delta(delta)
        else:
            self._waiting += deltas
            self._characters = characters
            self._wake()

    def put(self, event: AnyEvent, /) -> None:
        if len(self._waiting) > MAX_UNREAD_EVENTS:
            self._on_overflow(_unread(f"{MAX_UNREAD_EVENTS} events"))
        if type(event) is ToolFinished:
            if self._characters > MAX_UNREAD_CHARACTERS:
                self._on_overflow(_unread(f"{MAX_UNREAD_CHARACTERS >> 20} Mi characters"))
            # One result must never be enough to overflow: the reader has had no chance to take it.
            self._characters += min(len(event.output), MAX_UNREAD_CHARACTERS // 2)
        if self._merging:
            self._end_merging()
        self._waiting.append(event)
        self._wake()

    def end(self, result: TurnResult) -> None:
        """Add the last event."""
        self._ended = True
        self.put(TurnEnded(result))

    async def refill(self) -> bool:
        """Wait for events, and move all of them into `batch`. False if there will be no more."""
        while not self._waiting:
            if self._ended:
                return False
            self._arrived = self._arrived or anyio.Event()
            await self._arrived.wait()
        if self._merging:
            self._end_merging()
        self.batch, self._waiting, self._characters = iter(self._waiting), [], 0
        return True

    def _end_merging(self) -> None:
        for first, text in self._merging.values():
            self._waiting.append(replace(first, text=text.decode()))
        self._merging.clear()

    def _wake(self) -> None:
        if self._arrived is not None:
            self._arrived.set()
            self._arrived = None


def _unread(amount: str) -> StalledError:
    return StalledError(f"over {amount} of this turn wait unread; read its stream, or use run()")
