"""Write transactions, which `Database` runs again whenever it cannot tell how one has ended."""

import uuid
from collections.abc import Callable
from typing import NamedTuple, TypeVar, TypeVarTuple

import anyio

from harness_host.store._postgres._database import Connection, Database
from harness_protocol import run_in_thread

T = TypeVar("T")
Args = TypeVarTuple("Args")

# If an earlier try is still in progress on the server, this waits for its end.
_SIGN = """INSERT INTO receipts (writer, serial) VALUES (%s, %s) ON CONFLICT (writer) DO UPDATE
           SET serial = excluded.serial, written_at = excluded.written_at
           WHERE receipts.serial < excluded.serial RETURNING true"""


class _Receipt(NamedTuple):
    """Writes that follow one another share a row of `receipts`, and so the table stays small."""

    writer: uuid.UUID
    serial: int


class Writes:
    """Runs each query in a pipeline, so that only reading a result costs a round trip."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unused: list[_Receipt] = []
        self._one_step = anyio.Lock()

    async def repeatable(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        """Run a query that does no harm if it is committed twice."""

        def run(db: Connection) -> T:
            with db.pipeline():
                return query(db, *args)

        return await self._database.write(run)

    async def once(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        """Commit a query exactly once, and return what it gave that time.

        A receipt is part of the commit. If the reply gets lost, the next try finds the receipt.
        """
        receipt = self._unused.pop() if self._unused else _Receipt(uuid.uuid4(), 0)
        outcomes: list[T] = []

        def run(db: Connection) -> T:
            signed = db.execute(_SIGN, receipt)
            if not outcomes or signed.fetchone():
                outcomes.append(query(db, *args))
            return outcomes[-1]

        outcome = await self.repeatable(run)
        # After a failure, the server may still hold the row for a connection that is gone.
        self._unused.append(receipt._replace(serial=receipt.serial + 1))
        return outcome

    async def step(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        """Commit a step of long work. One runs at a time, which leaves other connections free."""
        async with self._one_step:
            return await self.once(query, *args)

    async def compute(self, work: Callable[[*Args], T], *args: *Args) -> T:
        """Do a step that needs no connection."""
        async with self._one_step:
            return await run_in_thread(work, *args)


def drop_old_receipts(db: Connection) -> None:
    """A write is not tried again a day later."""
    db.execute(
        """DELETE FROM receipts WHERE writer IN (
               SELECT writer FROM receipts WHERE written_at < now() - interval '1 day'
               FOR UPDATE SKIP LOCKED
           )"""
    )
