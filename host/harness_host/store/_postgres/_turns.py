"""The PostgreSQL store's operations on turns. The interface's `Turns` says what each must do."""

import sys
from collections.abc import Callable, Collection
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import TypeVar, TypeVarTuple

from msgspec.structs import replace

from harness_host.store import _event_rows
from harness_host.store._content import batches, in_steps, is_small, pack
from harness_host.store._interface import OnLease
from harness_host.store._postgres import _entries, _log, _states, _writing
from harness_host.store._postgres._claims import Me, hold
from harness_host.store._postgres._database import Connection, Database
from harness_host.store._postgres._hosts import PostgresHosts
from harness_host.store._postgres._leases import LeaseTry, PostgresLeases
from harness_host.store._postgres._writes import Writes, drop_old_receipts
from harness_host.store._postgres._writing import Choice, Commit
from harness_host.store._records import SessionState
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
    UnsureClaimError,
)
from harness_protocol import TurnResult
from harness_protocol.errors import StorageError

T = TypeVar("T")
Args = TypeVarTuple("Args")

_STEP_ROWS = 1024


class PostgresTurns:
    """Turns each operation into transactions. Whatever is large is written ahead, in steps."""

    def __init__(
        self, database: Database, writes: Writes, hosts: PostgresHosts, leases: PostgresLeases
    ) -> None:
        self._database, self._writes, self._hosts, self._leases = database, writes, hosts, leases
        # A later claim on a turn gets a higher fence, or releasing the unsure one could release it.
        self._unsure_fences: dict[str, int] = {}

    async def add(self, turn: NewTurn, entries: Entries) -> Claim:
        me = await self.me()
        if is_small(entries):
            return await self._writes.once(turn.session, _writing.add, turn, me, pack(entries))
        claim = await self._writes.once(turn.session, _writing.add, turn, me, {})
        await self._put_large_entries(claim, me, entries)
        return claim

    async def submit(
        self, turn: NewTurn, claim: Claim | None, entries: Entries, spec: bytes
    ) -> None:
        changes = Changes(entries=entries)
        while claim or not is_small(entries):
            claim, me = claim or await self.add(turn, {}), await self.me()
            commit = await self.prepare(claim, me, changes)
            if await self._writes.once(turn.session, _writing.submit, claim, me, commit, spec):
                return
            claim = None  # The session was deleted meanwhile, so the turn begins a new one.
        await self._writes.once(
            turn.session, _writing.submit_new, turn, Commit(changes, pack(entries), ()), spec
        )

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
        if not (claim or (is_small(changes.entries) and _event_rows.is_small(changes.events))):
            claim = await self.add(turn, {})
        me, choice = await self.me(), Choice(channel, model, runtime, attempt)
        commit = await self.prepare(claim or turn.first_claim, me, changes)
        return await self._writes.once(
            turn.session, _writing.begin, turn, claim, me, commit, choice
        )

    async def write(self, claim: Claim, changes: Changes) -> None:
        commit = await self.prepare(claim, me := await self.me(), changes)
        await self._writes.repeatable(claim.session, _writing.write, claim, me, commit)

    async def end(self, claim: Claim, changes: Changes, ending: Ending) -> bool:
        commit = await self.prepare(claim, me := await self.me(), changes)
        return await self._writes.once(claim.session, _writing.end, claim, me, commit, ending)

    async def release(self, claim: Claim, changes: Changes, reason: str | None = None) -> None:
        commit = await self.prepare(claim, me := await self.me(), changes)
        await self._writes.once(claim.session, _writing.release, claim, me, commit, reason)

    async def take(
        self, id: str, *, if_ready: bool = False, on_lease: OnLease | None = None
    ) -> tuple[Claim, Saved | None] | None:
        def take(db: Connection, me: Me) -> tuple[Claim, Saved | None] | None:
            above = claims[-1].fence - 1 if claims else self._unsure_fences.get(id, 0)
            lease.start_over()
            ask = partial(lease.ask, db, me.host) if on_lease else lambda key: None
            if taken := _writing.take(db, id, me, above, if_ready, ask):
                claims.append(taken[0])
                self._unsure_fences[id] = taken[0].fence
            lease.read_reply()
            return taken

        claims: list[Claim] = []
        with closing(LeaseTry(self._leases)) as lease:
            try:
                taken = await self._writes.once(id, take, await self.me())
            except StorageError as error:
                # A try is only repeated if it was not committed, so only the last can be.
                if claims:
                    raise UnsureClaimError(error.message, claims[-1]) from None
                raise
            if on_lease is not None:
                lease.hand_to(on_lease)
        if taken:
            self._unsure_fences.pop(id, None)
        return taken

    async def saved(self, claim: Claim) -> Saved:
        return await self._database.browse(_states.saved, claim, await self.me())

    async def find(self, ids: Collection[str]) -> dict[str, StoredTurn]:
        return await self._database.read(_states.find, ids)

    async def unended(
        self, key: str | None = None, *, limit: int | None = None
    ) -> list[StoredTurn]:
        return await self._database.read(_states.unended, key, limit)

    async def recent(self, key: str, limit: int) -> list[RecentTurn]:
        return await self._database.browse(_states.recent, key, limit)

    async def check_duplicate(self, turn: NewTurn) -> None:
        if turn.idempotency is not None:
            await self._database.read(_states.check_duplicate, turn)

    async def ready(
        self, limit: int, skip: Collection[str], session: str | None = None
    ) -> list[StoredTurn]:
        return await self._database.read(_states.ready, limit, list(skip), session)

    async def log(self, id: str, after: int) -> LogPage | None:
        return await self._database.browse(_log.read, id, min(after, sys.maxsize))

    async def result(self, id: str) -> TurnResult | None:
        return await self._database.browse(_log.result, id)

    async def drop_deltas(self, ended_before: datetime) -> None:
        while await self._writes.step(None, _log.drop_deltas, ended_before):
            pass
        await self._writes.repeatable(None, drop_old_receipts)

    async def me(self) -> Me:
        return Me(await self._hosts.join(), self._hosts.node)

    async def prepare(self, claim: Claim, me: Me, changes: Changes) -> Commit:
        """Encode changes for one commit. If they are large, the turn must be stored already."""
        if not is_small(changes.entries):
            await self._put_large_entries(claim, me, changes.entries)
            changes = replace(changes, entries={})
        events, after = changes.events, changes.after
        if _event_rows.is_small(events):
            small = list(_log.pieces(_event_rows.pack(events, after)))
            return Commit(changes, pack(changes.entries), small)
        rows = _log.pieces(await self._writes.compute(_event_rows.pack, events, after))
        for number, batch in enumerate(in_steps(rows, lambda row: len(row.data), _STEP_ROWS)):
            await self._writes.step(
                claim.session, _writing.stage, claim, me, after, batch, not number
            )
        return Commit(changes, pack(changes.entries), None)

    async def _put_large_entries(self, claim: Claim, me: Me, entries: Entries) -> None:
        async def step(query: Callable[[Connection, int, *Args], T], *args: *Args) -> T | None:
            def run(db: Connection) -> T | None:
                row = hold(db, claim, me)
                return query(db, row.place, *args) if row else None

            return await self._writes.step(claim.session, run)

        for batch in batches(entries):
            rows = await self._writes.compute(pack, batch)
            for position, row in rows.items():
                for number, (part, data) in enumerate(row.pieces()):
                    await step(_entries.put_piece, (position, row.content, part, number, data))
            await step(_entries.insert, rows)
            while await step(_entries.drop_unused_pieces, list(rows)):
                pass
