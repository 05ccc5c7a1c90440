"""Write transactions, which `Database` runs again whenever it cannot tell how one has ended."""

import uuid
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import anyio

from harness_host.store._postgres._database import Connection, Database
from harness_protocol import run_in_thread

T = TypeVar("T")
Args = TypeVarTuple("Args")

_STEPS_AT_ONCE = 2
# If an earlier try is still in progress on the server, this waits for its end.
_SIGN = """INSERT INTO receipts (writer, serial) VALUES (%s, %s) ON CONFLICT (writer) DO UPDATE
           SET serial = excluded.serial, written_at = excluded.written_at
           WHERE receipts.serial < excluded.serial RETURNING true"""


class _Receipt(NamedTuple):
    """Writes that follow one another share a row of `receipts`, and so the table stays small."""

    writer: uuid.UUID
    serial: int


class _Lane:
    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)


class Writes:
    """Runs each query in a pipeline, so that only reading a result costs a round trip.

    A write's `lane` names what it will lock, such as a session's key. The writes of one lane wait
    for each other here, or those of one locked session would take up all the connections.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unused: list[_Receipt] = []
        self._lanes = WeakValueDictionary[Hashable, _Lane]()
        self._steps = anyio.CapacityLimiter(_STEPS_AT_ONCE)

    async def repeatable(
        self, lane: Hashable, query: Callable[[Connection, *Args], T], *args: *Args
    ) -> T:
        """Run a query that does no harm if it is committed twice."""
        async with self._entered(lane):
            return await self._run(query, *args)

    async def once(
        self, lane: Hashable, query: Callable[[Connection, *Args], T], *args: *Args
    ) -> T:
        """Commit a query exactly once, and return what it gave that time."""
        async with self._entered(lane):
            return await self._run_once(query, *args)

    async def step(
        self, lane: Hashable, query: Callable[[Connection, *Args], T], *args: *Args
    ) -> T:
        """Like `once`, for a step of long work. Such steps leave some connections to the turns."""
        async with self._entered(lane), self._steps:
            return await self._run_once(query, *args)

    async def compute(self, work: Callable[[*Args], T], *args: *Args) -> T:
        """Do a step that needs no connection."""
        return await run_in_thread(work, *args, limiter=self._steps)

    async def _run(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        def run(db: Connection) -> T:
            with db.pipeline():
                return query(db, *args)

        return await self._database.write(run)

    async def _run_once(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        """A receipt is part of the commit. If the reply gets lost, the next try finds that."""
        receipt = self._unused.pop() if self._unused else _Receipt(uuid.uuid4(), 0)
        outcomes: list[T] = []

        def run(db: Connection) -> T:
            signed = db.execute(_SIGN, receipt)
            if not outcomes or signed.fetchone():
                outcomes.append(query(db, *args))
            return outcomes[-1]

        outcome = await self._run(run)
        # After a failure, the server may still hold the row for a connection that is gone.
        self._unused.append(receipt._replace(serial=receipt.serial + 1))
        return outcome

    @asynccontextmanager
    async def _entered(self, name: Hashable) -> AsyncIterator[None]:
        lane = self._lanes.setdefault(name, _Lane())
        # In an outage, each write ahead of us takes long to fail, and we must not wait for all.
        with anyio.move_on_after(self._database.lease_seconds) as wait:
            await lane.lock.acquire()
        try:
            yield
        finally:
            if not wait.cancelled_caught:
                lane.lock.release()


def drop_old_receipts(db: Connection) -> None:
    """A write is not tried again a day later."""
    db.execute(
        """DELETE FROM receipts WHERE writer IN (
               SELECT writer FROM receipts WHERE written_at < now() - interval '1 day'
               FOR UPDATE SKIP LOCKED
           )"""
    )
