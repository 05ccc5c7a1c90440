"""The SQLite store's operations on turns. The interface's `Turns` says what each must do."""

import sys
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from harness_host.store import _event_rows
from harness_host.store._content import batches, is_small
from harness_host.store._interface import WORK, OnLease
from harness_host.store._records import SessionState
from harness_host.store._sqlite import _erasing, _log, _states, _writing
from harness_host.store._sqlite._connection import require_room
from harness_host.store._sqlite._content import pack
from harness_host.store._sqlite._database import Database
from harness_host.store._sqlite._hosts import SqliteHosts
from harness_host.store._sqlite._steps import Steps
from harness_host.store._sqlite._writing import Commit
from harness_host.store._turn_records import (
    Changes,
    Claim,
    Ending,
    Entries,
    LogPage,
    NewTurn,
    RecentTurn,
    Saved,
    StoredTurn,
)
from harness_protocol import TurnResult
from harness_protocol.errors import StorageError

_LOG_ROOM_BYTES = 6 << 20  # What the log grows to before SQLite copies it to the database.


class SqliteTurns:
    """Turns each operation into commits. Whatever is large is written ahead, in steps."""

    def __init__(
        self, path: Path, main: Database, browsing: Database, steps: Steps, hosts: SqliteHosts
    ) -> None:
        self._path, self._main, self._browsing = path, main, browsing
        self._steps, self._hosts = steps, hosts

    async def add(self, turn: NewTurn, entries: Entries) -> Claim:
        owner = self._hosts.join()
        if is_small(entries):
            return await self._main.write(_writing.add, turn, owner, pack(entries))
        claim = await self._main.write(_writing.add, turn, owner, {})
        await self._put_large_entries(claim, entries)
        return claim

    async def submit(
        self, turn: NewTurn, claim: Claim | None, entries: Entries, spec: bytes
    ) -> None:
        while True:
            if claim is None and not is_small(entries):
                claim = await self.add(turn, {})
            commit = await self.prepare(claim, Changes(entries=entries))
            if await self._main.write(_writing.submit, turn, claim, commit, spec):
                break
            claim = None  # The session was deleted meanwhile, so the turn begins a new one.
        self._hosts.notify(WORK)

    async def begin(
        self,
        turn: NewTurn,
        claim: Claim | None,
        changes: Changes,
        *,
        channel: str | None,
        model: str,
        runtime: str,
        attempt: str | None = None,
    ) -> tuple[Claim, SessionState] | None:
        owner, choice = self._hosts.join(), (channel, model, runtime, attempt)
        if claim is None and not (
            is_small(changes.entries) and _event_rows.is_small(changes.events)
        ):
            claim = await self.add(turn, {})
        commit = await self.prepare(claim, changes)
        begun = await self._main.write(_writing.begin, turn, claim, owner, commit, *choice)
        self._hosts.notify(turn.id)
        return begun

    async def write(self, claim: Claim, changes: Changes) -> None:
        await self._main.write(_writing.write, claim, await self.prepare(claim, changes))
        if changes.opened:  # Its worker has room for another turn while it waits.
            self._hosts.notify(claim.id, WORK)
        elif changes.events or changes.steers:
            self._hosts.notify(claim.id)

    async def end(self, claim: Claim, changes: Changes, ending: Ending) -> bool:
        commit = await self.prepare(claim, changes)
        is_current, leftover = await self._main.write(_writing.end, claim, commit, ending)
        self._hosts.notify(claim.id, WORK)
        await self.erase_secret(leftover)
        return is_current

    async def release(self, claim: Claim, changes: Changes, reason: str | None = None) -> None:
        await self._main.write(_writing.release, claim, await self.prepare(claim, changes), reason)
        self._hosts.notify(claim.id, WORK)

    async def take(
        self, id: str, *, if_ready: bool = False, on_lease: OnLease | None = None
    ) -> tuple[Claim, Saved | None] | None:
        owner, is_alive = self._hosts.join(), self._hosts.is_alive
        claim = await self._main.write(_states.take, id, owner, if_ready, is_alive)
        return None if claim is None else (claim, None)

    async def saved(self, claim: Claim) -> Saved:
        return await self._browsing.read(_states.saved, claim, self._hosts.is_alive)

    async def find(self, ids: Collection[str]) -> dict[str, StoredTurn]:
        return await self._main.read(_states.find, ids, self._hosts.is_alive)

    async def unended(
        self, key: str | None = None, *, limit: int | None = None
    ) -> list[StoredTurn]:
        count = sys.maxsize if limit is None else limit
        return await self._main.read(_states.unended, key, count, self._hosts.is_alive)

    async def recent(self, key: str, limit: int) -> list[RecentTurn]:
        return await self._browsing.read(_states.recent, key, limit)

    async def check_duplicate(self, turn: NewTurn) -> None:
        await self._main.read(_states.check_duplicate, turn)

    async def ready(
        self, limit: int, skip: Collection[str], session: str | None = None
    ) -> list[StoredTurn]:
        return await self._main.read(_states.ready, limit, skip, session, self._hosts.is_alive)

    async def log(self, id: str, after: int) -> LogPage | None:
        return await self._browsing.read(_log.read, id, after)

    async def result(self, id: str) -> TurnResult | None:
        return await self._browsing.read(_log.result, id)

    async def drop_deltas(self, ended_before: datetime) -> None:
        while place := await self._main.read(_log.next_with_deltas, ended_before):
            await self._steps.write(_log.drop_deltas, place, ended_before)

    async def claim_of(self, number: int) -> Claim | None:
        """The present claim on a turn that has not ended, whoever has it."""
        return await self._main.read(_states.claim_of, number)

    async def erase_secret(self, leftover: int | None) -> None:
        """Take a secret answer, whose row is gone, out of the write-ahead log too."""
        with suppress(StorageError):  # The leftover stays, for a later try.
            if leftover is not None and await self._steps.empty_log():
                await self._main.write(_erasing.forget, leftover)

    async def prepare(self, claim: Claim | None, changes: Changes) -> Commit:
        """Encode changes for one commit. Only with a claim may they be large."""
        if not is_small(changes.entries):
            assert claim is not None
            await self._put_large_entries(claim, changes.entries)
            changes = replace(changes, entries={})
        if _event_rows.is_small(changes.events):
            return Commit(
                changes, pack(changes.entries), _event_rows.pack(changes.events, changes.after)
            )
        assert claim is not None
        rows = await self._steps.compute(_event_rows.pack, changes.events, changes.after)
        size = sum(len(row.data) for row in rows)
        require_room(self._path, size + _LOG_ROOM_BYTES, "store a large event")
        for number, batch in enumerate(_event_rows.batches(rows)):
            await self._steps.write(_writing.stage, claim, changes.after, batch, not number)
        return Commit(changes, pack(changes.entries), None)

    async def _put_large_entries(self, claim: Claim, entries: Entries) -> None:
        failure = None
        for batch in batches(entries):
            rows = await self._steps.compute(pack, batch)
            try:
                # Each piece is a commit, so an entry that does not fit would leave the disk full.
                if size := sum(row.size for row in rows.values()):
                    require_room(self._path, size + _LOG_ROOM_BYTES, "store a large entry")
            except StorageError as error:
                failure = error  # The other entries may still fit.
                continue
            for row in rows.values():
                for part, data in row.pieces():
                    await self._steps.write(_writing.put_piece, claim, row.content, part, data)
            for content in await self._steps.write(_writing.replace_entries, claim, rows):
                while await self._steps.write(_writing.drop_piece, claim.number, content):
                    pass
        if failure is not None:
            raise failure
