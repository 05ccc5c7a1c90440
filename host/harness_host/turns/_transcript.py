"""What one turn reads from the store and writes to it."""

from contextlib import suppress

import anyio
from msgspec.structs import replace

from harness_host.selection._selector import Selection
from harness_host.store import History, SessionState, Store, StoredBinding
from harness_protocol import Entry, Secrets, Tasks, TurnResult
from harness_protocol.errors import StorageError

# An entry is written at once, but those that follow within this time share one commit.
_COMMIT_GAP_SECONDS = 0.02


class Transcript:
    """One turn's part of its session's transcript, and the bindings that the turn changes.

    Entries are kept in memory. Once the turn has a row in the store, they are also written there in
    the background, with secrets masked. A one-off turn has no session, and stores nothing.

    `number` identifies that row, and is 0 until it exists. `session` is the session as it was just
    before this turn.
    """

    def __init__(
        self, turn_id: str, session_key: str | None, store: Store, secrets: Secrets, tasks: Tasks
    ) -> None:
        self._turn_id, self._session_key, self._store = turn_id, session_key, store
        self._secrets, self._tasks = secrets, tasks
        self.entries: list[Entry] = []
        self.session = SessionState()
        self.number = 0
        self._is_open = False  # The turn has a row, and its end has not been written.
        self._positions: dict[str, int] = {}
        self._unwritten: dict[int, Entry] = {}
        self._bindings: dict[str, StoredBinding] = {}
        self._writing = False

    def record(self, key: str, entry: Entry) -> None:
        """Add an entry, or replace the one that was recorded with the same key. Never waits."""
        position = self._positions.setdefault(key, len(self.entries))
        self.entries[position : position + 1] = [entry]
        self._unwritten[position] = entry
        if self._is_open and not self._writing:
            self._writing = True
            # The end of the turn usually follows its answer at once, and can share its commit.
            self._tasks.spawn(self._write_behind, entry.phase == "final")

    async def load_session(self) -> None:
        if self._session_key is not None:
            self.session = await self._store.session_state(self._session_key)

    async def store_waiting(self) -> None:
        """Store the message of a turn that has not begun, unless that has been done."""
        if self._session_key is not None and self.entries and not self._is_open:
            entries = self._for_store(self._unwritten)
            with anyio.CancelScope(shield=True):
                self.number = await self._store.add_turn(self._session_key, self._turn_id, entries)
            self._is_open = True

    async def begin(self, chosen: Selection) -> None:
        """Store the turn as its session's latest. The caller holds the session's lease."""
        if self._session_key is None:
            return
        entries = self._for_store(self._unwritten)
        with anyio.CancelScope(shield=True):  # Even a turn that is stopped now keeps its message.
            self.number, self.session = await self._store.begin_turn(
                self._session_key,
                self._turn_id,
                self.number,
                chosen.channel,
                chosen.model,
                chosen.runtime,
                entries,
            )
        self._is_open, self._unwritten = True, {}

    async def history(self, *, after: int, tokens: int, summaries_of: str | None) -> History:
        """The entries between the turn with the number `after` and this one, as far as they fit."""
        if not self._is_open or after >= self.session.last_turn:
            return History()
        return await self._store.history(
            self.number, after=after, tokens=tokens, summaries_of=summaries_of
        )

    def binding(self, runtime: str) -> StoredBinding | None:
        return self._bindings.get(runtime, self.session.bindings.get(runtime))

    def set_binding(self, runtime: str, binding: StoredBinding) -> None:
        """Change a binding. It reaches the store with the next `store_bindings` or `end`."""
        self._bindings[runtime] = binding

    async def store_bindings(self) -> None:
        if self._is_open:
            await self._store.put_bindings(self.number, dict(self._bindings))

    async def end(self, result: TurnResult, *, heard: bool) -> None:
        """Store the result, with all that is still unwritten, in one transaction.

        A turn that no model can have `heard` is left out of the history of later turns.
        """
        if self._is_open:
            self._is_open = False
            bare = replace(result, text="", media=(), output=None)  # The entries hold these.
            entries = self._for_store(self._unwritten)
            await self._store.end_turn(self.number, entries, self._bindings, bare, heard=heard)

    def redacted_entries(self) -> tuple[Entry, ...]:
        return tuple(map(self._redacted_entry, self.entries))

    def _for_store(self, entries: dict[int, Entry]) -> dict[int, Entry]:
        return {position: self._redacted_entry(entry) for position, entry in entries.items()}

    def _redacted_entry(self, entry: Entry) -> Entry:
        redact, call = self._secrets.redact, entry.call
        return replace(
            entry,
            text=redact(entry.text),
            call=call and replace(call, arguments=self._secrets.redact_json(call.arguments)),
            steps=tuple(replace(step, text=redact(step.text)) for step in entry.steps),
        )

    async def _write_behind(self, wait_first: bool) -> None:
        if wait_first:
            await anyio.sleep(_COMMIT_GAP_SECONDS)
        # After a failure the entries stay unwritten: `end` tries again, and reports it.
        with suppress(StorageError):
            while self._is_open and (batch := dict(self._unwritten)):
                await self._store.put_entries(self.number, self._for_store(batch))
                if self._is_open:
                    self._unwritten = {
                        at: entry
                        for at, entry in self._unwritten.items()
                        if entry is not batch.get(at)
                    }
                    await anyio.sleep(_COMMIT_GAP_SECONDS)
        self._writing = False
