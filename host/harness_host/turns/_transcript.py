"""What one turn reads from the store and writes to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import anyio
from msgspec.structs import replace

from harness_host.selection._selector import Selection
from harness_host.store import History, Omission, SessionState, Store, StoredBinding
from harness_protocol import Entry, Secrets, Tasks, TurnResult
from harness_protocol.errors import StorageError

# An entry is written at once, but those that follow within this time share one commit.
_COMMIT_GAP_SECONDS = 0.02
# Tool calls can come faster than they are stored. This limits what a kill of the host then loses.
_MOST_UNWRITTEN = 200


class Transcript:
    """One turn's part of its session's transcript, and the bindings that the turn changes.

    Entries are kept in memory. Once the turn has a row in the store, they are also written there in
    the background, with secrets masked. A one-off turn has no session, and stores nothing.

    `number` identifies that row, and is 0 until it exists. `session` is the session as it was just
    before this turn. `was_cleared` says that another process reset or deleted it during the turn.
    `omissions` begins as the session's, and is stored with the result.

    Even a turn that is stopped stores what it has, so writes are shielded from cancellation. But
    once `is_stopped` returns True, they wait only briefly for another program's lock.
    """

    def __init__(
        self,
        turn_id: str,
        session_key: str | None,
        store: Store,
        secrets: Secrets,
        tasks: Tasks,
        is_stopped: Callable[[], bool],
    ) -> None:
        self._turn_id, self._session_key, self._store = turn_id, session_key, store
        self._secrets, self._tasks, self._is_stopped = secrets, tasks, is_stopped
        self.entries: list[Entry] = []
        self.session = SessionState()
        self.omissions: tuple[Omission, ...] = ()
        self.number = 0
        self.was_cleared = False
        self._is_open = False  # The turn has a row, and its end has not been written.
        self._positions: dict[str, int] = {}
        self._unwritten: dict[int, Entry] = {}
        self._bindings: dict[str, StoredBinding] = {}
        self._writing = False
        self._burst_ends_at = -math.inf
        self._stored_as_denied: set[int] = set()
        self._in_order = anyio.Lock(fast_acquire=True)  # Or an old entry could replace a newer one.

    def record(self, key: str, entry: Entry) -> None:
        """Add an entry, or replace the one that was recorded with the same key. Never waits."""
        position = self._positions.setdefault(key, len(self.entries))
        self.entries[position : position + 1] = [entry]
        self._unwritten[position] = entry
        if self._is_open and not self._writing:
            self._writing = True
            # The end of the turn usually follows its answer at once, and can share its commit.
            self._tasks.spawn(self._write_behind, entry.phase == "final")

    async def commit(self) -> None:
        """Wait until every entry recorded so far is on disk. Raises `StorageError`.

        In a burst of tool calls only the first waits, and the others are written behind, for as
        long as the store keeps up. But a call that is stored as not run always waits, since that
        record is about to become false.
        """
        may_go_on = (
            anyio.current_time() < self._burst_ends_at
            and len(self._unwritten) <= _MOST_UNWRITTEN
            and self._unwritten.keys().isdisjoint(self._stored_as_denied)
        )
        if self._is_open and not may_go_on:
            with self._store.insisting(self._is_stopped):
                async with self._in_order:
                    await self._write_unwritten()
        self._burst_ends_at = anyio.current_time() + _COMMIT_GAP_SECONDS

    async def load_session(self) -> None:
        if self._session_key is not None:
            self.session = await self._store.session_state(self._session_key)

    async def store_waiting(self) -> None:
        """Store the message of a turn that has not begun, unless that has been done."""
        if self._session_key is not None and self.entries and not self._is_open:
            message = self._for_store({0: self.entries[0]})
            with self._store.insisting(self._is_stopped):
                self.number = await self._store.add_turn(self._session_key, self._turn_id, message)
            self._is_open, self._unwritten = True, {}

    async def begin(self, chosen: Selection) -> None:
        """Store the turn as its session's latest. The caller holds the session's lease."""
        if self._session_key is None:
            return
        message = self._for_store(dict(enumerate(self.entries)))
        with self._store.insisting(self._is_stopped):
            self.number, self.session = await self._store.begin_turn(
                self._session_key,
                self._turn_id,
                self.number,
                chosen.channel,
                chosen.model,
                chosen.runtime,
                message,
            )
        self.omissions = self.session.omissions
        self._is_open, self._unwritten = True, {}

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
        if not self._is_open or after >= self.session.last_turn:
            return History()
        return await self._store.history(
            self.number,
            after=after,
            tokens=tokens,
            summaries_of=summaries_of,
            omissions=omissions,
            data_of=data_of,
        )

    async def first_failure(self, kind: str) -> int | None:
        """The number of the first turn that failed with this kind since the last completed one."""
        return await self._store.first_failure(self.number, kind) if self._is_open else None

    def binding(self, runtime: str) -> StoredBinding | None:
        return self._bindings.get(runtime, self.session.bindings.get(runtime))

    def set_binding(self, runtime: str, binding: StoredBinding) -> None:
        """Change a binding. It reaches the store with the next `store_bindings` or `end`."""
        self._bindings[runtime] = binding

    async def store_bindings(self) -> None:
        if self._is_open:
            bindings = dict(self._bindings)
            with self._store.insisting(self._is_stopped):
                await self._store.put_bindings(self.number, bindings, key=self._session_key)

    async def end(self, result: TurnResult, *, heard: bool) -> None:
        """Store the result, with all that is still unwritten.

        A turn that no model can have `heard` is left out of the history of later turns.
        """
        if self._is_open:
            self._is_open = False
            with self._store.insisting(self._is_stopped):
                await self.write_end(result, heard=heard)

    async def write_end(self, result: TurnResult, *, heard: bool) -> None:
        """What `end` writes. This can be cancelled, and can be called again if `end` failed."""
        bare = replace(result, text="", media=(), output=None)  # The entries hold these.
        async with self._in_order:
            self.was_cleared = not await self._store.end_turn(
                self.number,
                self._for_store(self._unwritten),
                self._bindings,
                bare,
                heard=heard,
                key=self._session_key,
                omissions=self.omissions,
            )

    def mask_unwritten(self) -> None:
        """Mask secrets now in what will be written after the turn has let go of its own."""
        self._unwritten = self._for_store(self._unwritten)

    def redacted_entries(self) -> tuple[Entry, ...]:
        """The turn's entries as plugins see them."""
        return tuple(self._redacted_entry(replace(e, provider_data=None)) for e in self.entries)

    def _for_store(self, entries: Mapping[int, Entry]) -> dict[int, Entry]:
        return {position: self._redacted_entry(entry) for position, entry in entries.items()}

    def _redacted_entry(self, entry: Entry) -> Entry:
        redact, call = self._secrets.redact, entry.call
        return replace(
            entry,
            text=redact(entry.text),
            call=call and replace(call, arguments=self._secrets.redact_json(call.arguments)),
            steps=tuple(replace(step, text=redact(step.text)) for step in entry.steps),
            provider_data=entry.provider_data and self._secrets.redact_json(entry.provider_data),
        )

    async def _write_unwritten(self) -> None:
        if entries := dict(self._unwritten):
            self._stored_as_denied |= {at for at in entries if entries[at].status == "denied"}
            await self._store.put_entries(self.number, self._for_store(entries))
            for position, entry in entries.items():
                if self._unwritten.get(position) is entry:
                    del self._unwritten[position]

    async def _write_behind(self, wait_first: bool) -> None:
        if wait_first:
            await anyio.sleep(_COMMIT_GAP_SECONDS)
        # After a failure the entries stay unwritten: `end` tries again, and reports it.
        with suppress(StorageError):
            while self._is_open and self._unwritten:
                async with self._in_order:
                    await self._write_unwritten()
                if self._is_open:
                    await anyio.sleep(_COMMIT_GAP_SECONDS)
        self._writing = False
