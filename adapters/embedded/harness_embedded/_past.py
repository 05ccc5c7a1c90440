"""The earlier turns of a conversation, which a session's next turn need not convert again."""

from collections.abc import Sequence

from harness_embedded._apis import Encoded
from harness_embedded._continuation import split_messages
from harness_embedded._conversation import Message, reasoning_tokens
from harness_embedded._history import HistoryReader
from harness_protocol import Entry, Route, Tasks, estimate_tokens
from harness_protocol._kit.kept import Kept, bytes_of

MOST_BYTES = 32 << 20
_COPIES = 4  # An entry, its message and the message's JSON take about this many times its size.


class Past:
    """The `entries` of the earlier turns, and the `messages` that one model is given for them.

    `tokens` counts the entries, and `reasoning_tokens` what the replies carry for the provider.
    `encoded` has the JSON of the messages that were sent. Whoever changes a message must call
    `note_change`.
    """

    def __init__(self, entries: Sequence[Entry], route: Route) -> None:
        self._model, self._reader = (route.api, route.ref), HistoryReader(route)
        self.entries: list[Entry] = []
        self.messages: list[Message] = []
        self.tokens = self.reasoning_tokens = self.size = 0
        self.encoded, self.is_changed = Encoded(), False
        self._add(entries)

    @property
    def call_ids(self) -> set[str]:
        return self._reader.call_ids

    def grow_to(self, entries: Sequence[Entry], route: Route) -> bool:
        """Become what a new `Past` of these entries would be. False if that takes a new one."""
        known = len(self.entries)
        can_grow = (
            (route.api, route.ref) == self._model
            and list(entries[:known]) == self.entries
            and self._reader.can_go_on(entries[known:])
        )
        if can_grow:
            self._add(entries[known:])
        return can_grow

    def split_off(self, start: int) -> list[Message]:
        """Remove the entries from a user's at `start` on, and return their messages."""
        self.note_change()
        del self.entries[start:]
        self.messages, rest = split_messages(self.messages, self.entries)
        self.tokens = estimate_tokens(self.entries)
        self.reasoning_tokens = reasoning_tokens(self.messages)
        return rest

    def note_change(self) -> None:
        self.encoded, self.is_changed = Encoded(), True
        self.reasoning_tokens = reasoning_tokens(self.messages)

    def _add(self, entries: Sequence[Entry]) -> None:
        messages = self._reader.read(entries)
        self.entries += entries
        self.messages += messages
        self.tokens += estimate_tokens(entries)
        self.reasoning_tokens += reasoning_tokens(messages)
        self.size += _COPIES * bytes_of(entries)


class Pasts:
    """Keeps each session's `Past` for its next turn, which uses it if its history begins alike.

    The host gives the history in every turn, so a kept one can be of no use, but never stale.
    """

    def __init__(self, tasks: Tasks) -> None:
        self._kept = Kept[Past](MOST_BYTES, tasks)

    def take(self, session: str | None, entries: Sequence[Entry], route: Route) -> Past:
        kept = None if session is None else self._kept.take(session)
        if kept is not None and kept.grow_to(entries, route):
            return kept
        return Past(entries, route)

    def keep(self, session: str | None, past: Past) -> None:
        if session is not None and past.entries and not past.is_changed:
            self._kept.put(session, past, past.size)

    def forget(self, session: str) -> None:
        self._kept.take(session)
