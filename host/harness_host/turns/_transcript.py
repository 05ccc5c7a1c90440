"""One turn's part of its session's transcript."""

from collections.abc import Sequence

from msgspec.structs import replace

from harness_host._media import MAX_MEDIA_BYTES
from harness_host.selection._selector import Selection
from harness_host.store import History, Omission, SessionState, StoredBinding
from harness_host.store._interface import SessionStore
from harness_host.turns._masking import masked
from harness_host.turns._writer import TurnWriter
from harness_protocol import Branch, Entry, Media, Secrets

MOST_EARLIER_FILES = 100  # Every later prompt names each, so more could fill the context for good.


class Transcript:
    """A turn's entries, the history before them, and the bindings that the turn changes.

    Entries are kept in memory, and given to the `TurnWriter`. `session` is the session as it was
    just before this turn. `omissions` begins as the session's, and is stored with the result.
    """

    def __init__(self, store: SessionStore, writer: TurnWriter, secrets: Secrets) -> None:
        self._store, self._writer, self._secrets = store, writer, secrets
        self.entries: list[Entry] = []
        self.session = SessionState()
        self.omissions: tuple[Omission, ...] = ()
        self.bindings: dict[str, StoredBinding] = {}
        self._positions: dict[str, int] = {}
        self._own = 0  # How many of this turn's entries count as history.

    @property
    def number(self) -> int:
        """The turn's place in its conversation, which is 0 until the turn is stored."""
        return self._writer.claim.number if self._writer.claim else 0

    def record(self, key: str, entry: Entry) -> None:
        """Add an entry, or replace the one that was recorded with the same key. Never waits."""
        self.put(self._positions.setdefault(key, len(self.entries)), entry)

    def put(self, position: int, entry: Entry) -> None:
        self.entries[position : position + 1] = [entry]
        self._writer.put_entry(position, entry)

    def count_as_history(self) -> None:
        """Make the entries so far a part of the history, for a turn that goes on after parking."""
        self._own = len(self.entries)
        self.session = replace(self.session, turns=self.session.turns + 1, last_turn=self.number)

    async def load_session(self, known: SessionState | None) -> None:
        if self._writer.turn is not None:
            self.session = known or await self._store.session_state(self._writer.turn.session)

    async def begin(self, chosen: Selection) -> None:
        """Store the turn as its session's latest. The caller holds the session's lease."""
        self.session = await self._writer.begin(chosen, self.entries)
        self.omissions = self.session.omissions

    async def history(
        self,
        *,
        after: int,
        tokens: int,
        summaries_of: str | None,
        omissions: Sequence[Omission],
        data_of: str,
    ) -> History:
        """The entries between the turn with the number `after` and this one, as far as they fit."""
        if not self._writer.is_open or after >= self.session.last_turn:
            return History()
        return await self._store.history(
            self.number,
            after=after,
            tokens=tokens,
            summaries_of=summaries_of,
            omissions=omissions,
            data_of=data_of,
            own=self._own,
        )

    async def earlier_files(self) -> tuple[Media, ...]:
        """The files of the conversation's earlier messages, newest first, as far as they fit."""
        if not (self._writer.is_open and self.session.has_files):
            return ()
        files = await self._store.earlier_files(self.number, MAX_MEDIA_BYTES)
        return tuple(dict.fromkeys(files))[:MOST_EARLIER_FILES]

    async def first_failure(self, kind: str) -> int | None:
        """The number of the first turn that failed with this kind since the last completed one."""
        return await self._store.first_failure(self.number, kind) if self._writer.is_open else None

    @property
    def is_alone(self) -> bool:
        """Whether this turn is still open, and began when every other of its session had ended."""
        return self._writer.is_open and self.session.is_alone

    def binding(self, runtime: str) -> StoredBinding | None:
        return self.bindings.get(runtime, self.session.bindings.get(runtime))

    def take_branch(self, runtime: str) -> Branch | None:
        """Where the runtime can branch after a fork or a rewind. Only one attempt is told."""
        branches = dict(self.session.branches)
        if (branch := branches.pop(runtime, None)) is not None:
            self.session = replace(self.session, branches=branches)
        return branch

    def set_binding(self, runtime: str, binding: StoredBinding) -> None:
        """Change a binding. It is stored with the next `TurnWriter.bind`, or at the end."""
        self.bindings[runtime] = binding

    def redacted_entries(self) -> tuple[Entry, ...]:
        """The turn's entries as plugins see them."""
        return tuple(masked(replace(e, provider_data=None), self._secrets) for e in self.entries)
