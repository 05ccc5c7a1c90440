"""What an operator asks of the database as a whole: how it is doing, and to forget a node."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from harness_host.store._postgres._database import Connection, Database
from harness_protocol import Record
from harness_protocol.errors import BusyError, StorageError

_PROBE = "probe"
_PROBE_SECONDS, _PROBES = 0.25, 20
_STEP_ROWS = 100


class Survey(Record, frozen=True):
    """The state of a database. `workers` has the node of each worker that is alive."""

    version: str
    format: int
    sessions: int
    workers: list[str]
    is_pooled: bool
    hears: bool


async def survey(url: str, lease_seconds: float) -> Survey:
    async with _opened(url, lease_seconds) as db, _opened(url, lease_seconds) as other:
        version, format, sessions, workers = await db.browse(_count)
        hears = not db.is_pooled and await _hears(db, other)
        return Survey(version.split()[0], format, sessions, workers, db.is_pooled, hears)


async def forget_node(url: str, lease_seconds: float, node: str) -> int | None:
    """Drop all records of a node's files. Returns how many sessions it had yet to erase.

    Returns None if the store knows no such node, and raises `BusyError` if it has a live host.
    """
    async with _opened(url, lease_seconds) as db:
        is_known, is_alive, unerased = await db.browse(_look_up, node)
        if is_alive:
            raise BusyError(
                f"node {node} has a host that is alive; if it has just died, try again once "
                "its lease has run out"
            )
        after: int | None = 0
        while after is not None:
            after = await db.write(_forget_sessions, node, after)
        while await db.write(_forget_erasures, node):
            pass
    return unerased if is_known else None


@asynccontextmanager
async def _opened(url: str, lease_seconds: float) -> AsyncIterator[Database]:
    db = Database(url, lease_seconds=lease_seconds)
    try:
        yield db
    finally:
        await db.aclose()


def _count(db: Connection) -> tuple[str, int, int, list[str]]:
    [row] = db.execute(
        """SELECT current_setting('server_version'), (SELECT max(format) FROM migrations),
                  (SELECT count(*) FROM sessions WHERE key IS NOT NULL),
                  ARRAY(SELECT node FROM live_hosts WHERE is_worker)"""
    )
    return row


async def _hears(listener: Database, sender: Database) -> bool:
    """Whether a notification gets from one connection to another."""
    with listener.notifications.expecting(_PROBE) as heard:
        async with anyio.create_task_group() as group:
            group.start_soon(listener.notifications.listen, lambda topic: None)
            group.start_soon(_probe, sender, group.cancel_scope)
            await heard.wait()
            group.cancel_scope.cancel()
    return heard.is_set()


async def _probe(sender: Database, waiting: anyio.CancelScope) -> None:
    """Send for some seconds, since the listener may not be there yet, and then end the wait."""
    with suppress(StorageError):  # The store's own check reports that.
        for _ in range(_PROBES):
            await sender.write(lambda db: db.topics.append(_PROBE))
            await anyio.sleep(_PROBE_SECONDS)
    waiting.cancel()


def _look_up(db: Connection, node: str) -> tuple[bool, bool, int]:
    [(has_sessions, is_alive, unerased)] = db.execute(
        """SELECT EXISTS (SELECT FROM visits WHERE node = %(node)s),
                  EXISTS (SELECT FROM live_hosts WHERE node = %(node)s),
                  (SELECT count(DISTINCT key_hash) FROM erasures WHERE node = %(node)s)""",
        {"node": node},
    )
    return has_sessions or bool(unerased), is_alive, unerased


def _forget_sessions(db: Connection, node: str, after: int) -> int | None:
    """Take the node out of some sessions. Returns the id of the last, or None if none is left."""
    rows = db.execute(
        """SELECT id FROM sessions WHERE id IN (
               SELECT session FROM visits WHERE session > %s AND node = %s ORDER BY session LIMIT %s
           ) ORDER BY id FOR NO KEY UPDATE""",
        [after, node, _STEP_ROWS],
    )
    ids = [id for (id,) in rows]
    db.execute("UPDATE sessions SET node = NULL WHERE id = ANY(%s) AND node = %s", [ids, node])
    for table in ("visits", "bindings", "left_threads"):
        db.execute(f"DELETE FROM {table} WHERE session = ANY(%s) AND node = %s", [ids, node])
    return max(ids, default=None)


def _forget_erasures(db: Connection, node: str) -> int:
    some = "SELECT key_hash FROM erasures WHERE node = %(node)s LIMIT %(most)s"
    query = f"DELETE FROM erasures WHERE node = %(node)s AND key_hash IN ({some})"
    return db.execute(query, {"node": node, "most": _STEP_ROWS}).rowcount
