"""One turn's part of the transcript, and its session's bindings, on their way to the store."""

from contextlib import suppress

import anyio
from msgspec.structs import replace

from harness_host._selection import Selection
from harness_host.store import History, SessionState, Store, StoredBinding
from harness_protocol import Entry, Secrets, Tasks, TurnResult
from harness_protocol.errors import StorageError

# An entry is written at once, but those that follow within this time share one commit.
_COMMIT_GAP_SECONDS = 0.02


class Mirror:
    """Keeps a turn's entries, and writes them redacted after `hold` or `begin`."""

    def __init__(self, secrets: Secrets, tasks: Tasks) -> None:
        self._secrets, self._tasks = secrets, tasks
        self.entries: list[Entry] = []
        self.state = SessionState()
        self.number = 0
        self._store: Store | None = None
        self._positions: dict[str, int] = {}
        self._unwritten: dict[int, Entry] = {}
        self._bindings: dict[str, StoredBinding] = {}
        self._writing = False

    def record(self, key: str, entry: Entry) -> None:
        """Add an entry, or replace the one with the same key. Never waits."""
        position = self._positions.setdefault(key, len(self.entries))
        self.entries[position : position + 1] = [entry]
        self._unwritten[position] = entry
        if self._store is not None and not self._writing:
            self._writing = True
            # The end of the turn usually follows its answer at once, and can take it along.
            self._tasks.spawn(self._write_behind, entry.phase == "final")

    async def hold(self, store: Store, key: str, turn_id: str) -> None:
        """Store the message of a turn that has to wait, once."""
        if self.entries and self._store is None:
            with anyio.CancelScope(shield=True):
                self.number = await store.add_turn(key, turn_id, self._for_store(self._unwritten))
            self._store = store

    async def begin(self, store: Store, key: str, turn_id: str, chosen: Selection) -> None:
        entries = self._for_store(self._unwritten)
        with anyio.CancelScope(shield=True):  # Even a turn that is stopped now keeps its message.
            self.number, self.state = await store.begin_turn(
                key, turn_id, self.number, chosen.channel, chosen.model, chosen.runtime, entries
            )
        self._store, self._unwritten = store, {}

    async def history(self, *, after: int, tokens: int, summaries_of: str | None) -> History:
        if self._store is None or after >= self.state.last_turn:
            return History()
        return await self._store.history(
            self.number, after=after, tokens=tokens, summaries_of=summaries_of
        )

    def binding(self, runtime: str) -> StoredBinding | None:
        return self._bindings.get(runtime, self.state.bindings.get(runtime))

    def set_binding(self, runtime: str, binding: StoredBinding) -> None:
        """Change a binding with the next `store_bindings` or `end`."""
        self._bindings[runtime] = binding

    async def store_bindings(self) -> None:
        if self._store is not None:
            await self._store.put_bindings(self.number, dict(self._bindings))

    async def end(self, result: TurnResult, *, heard: bool) -> None:
        """Store the result with all that is unwritten, in one transaction."""
        if (store := self._store) is not None:
            self._store = None
            # The entries hold the content already.
            bare = replace(result, text="", media=(), output=None)
            entries = self._for_store(self._unwritten)
            await store.end_turn(self.number, entries, self._bindings, bare, heard=heard)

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
            while self._store is not None and (batch := dict(self._unwritten)):
                await self._store.put_entries(self.number, self._for_store(batch))
                if self._store is not None:
                    self._unwritten = {
                        at: entry
                        for at, entry in self._unwritten.items()
                        if entry is not batch.get(at)
                    }
                    await anyio.sleep(_COMMIT_GAP_SECONDS)
        self._writing = False
