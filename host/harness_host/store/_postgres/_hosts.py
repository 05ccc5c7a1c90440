"""The hosts that share a PostgreSQL store: which are alive, and how they wake each other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import anyio

from harness_host.store._lost_lease import lost_lease
from harness_host.store._node import node_id
from harness_host.store._postgres._database import Database, insisting_since
from harness_host.store._postgres._heartbeat import Heartbeat
from harness_host.store._postgres._text import hashed
from harness_protocol import run_in_thread
from harness_protocol.transport import Watchdog

_MOST_ENTRIES = 4


class PostgresHosts:
    """A host is alive while its lease lasts. One that only reads takes none."""

    def __init__(self, db: Database, state_dir: Path, watchdog: Watchdog | None) -> None:
        self._db, self._state_dir = db, state_dir
        self.heartbeat = Heartbeat(db, lambda: self.node, watchdog)

    @cached_property
    def node(self) -> str:
        return node_id(self._state_dir)

    @property
    def losses(self) -> int:
        return self.heartbeat.losses

    @property
    def is_in_touch(self) -> bool:
        return self.heartbeat.is_in_touch

    async def join(self) -> str:
        """Count as alive from now on, and return our id. That is a new one after a lost lease.

        A block of `insisting` never gets a later id than it began with, but `ClaimLostError`. Its
        turn would otherwise begin under the new id, without the session's lease.
        """
        for _ in range(_MOST_ENTRIES):
            self._db.require_usable()
            id = self.heartbeat.id
            if self.heartbeat.lost_at >= insisting_since.get():
                raise lost_lease(self._db.location)
            if id is not None:
                return id
            await anyio.sleep(max(0, self.heartbeat.may_enter_at - Watchdog.now()))
            try:
                self.heartbeat.confirm(*await self._db.write(self.heartbeat.enter))
            finally:
                if self._db.server.was_reached:  # We may have a row, even if we were cancelled.
                    self.heartbeat.beat_soon()
        raise self._db.server.error("it answers too slowly; raise store.leaseSeconds")

    async def listen(self, hear: Callable[[str], None]) -> None:
        await self._db.notifications.listen(hear)

    @contextmanager
    def working(self) -> Iterator[None]:
        self.heartbeat.workers += 1
        self.heartbeat.beat_soon()
        try:
            yield
        finally:
            self.heartbeat.workers -= 1
            self.heartbeat.beat_soon()

    async def has_worker(self) -> bool:
        return bool(self.heartbeat.workers or await self.worker_nodes())

    async def worker_nodes(self) -> set[str]:
        query = "SELECT node FROM live_hosts WHERE is_worker AND id <> %s"
        values = [self._stopped_id]
        rows = await self._db.read(lambda db: db.execute(query, values).fetchall())
        return {node for (node,) in rows}

    async def preferred_node(self, key: str) -> str | None:
        query = """SELECT node FROM sessions WHERE key_hash = %s
                   AND node IN (SELECT node FROM live_hosts WHERE is_worker AND id <> %s)"""
        values = [hashed(key), self._stopped_id]
        row = await self._db.read(lambda db: db.execute(query, values).fetchone())
        return row[0] if row else None

    @property
    def _stopped_id(self) -> str:
        """Our own row can be a moment behind, and must not count once we have stopped working."""
        return "" if self.heartbeat.workers else self.heartbeat.id or ""

    async def aclose(self) -> None:
        """Give up the lease, and with it every claim and session."""
        with anyio.CancelScope(shield=True):
            await run_in_thread(self.heartbeat.close)
