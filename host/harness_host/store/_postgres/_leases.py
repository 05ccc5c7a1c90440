"""Leases, which give a session to one host at a time.

Each host that wants a session has a row in `leases`, and the rows are served in order. A row counts
only while its host is alive.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from harness_host.store._interface import OnLease
from harness_host.store._postgres._database import Connection, Database
from harness_host.store._postgres._heartbeat import SESSION_TOPIC, Heartbeat
from harness_host.store._postgres._hosts import PostgresHosts
from harness_host.store._postgres._sessions import ask_for_state, state_in
from harness_host.store._postgres._text import hashed
from harness_host.store._records import SessionState

_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.01, 0.25
# A release reaches the server just after its turn's end, and a caller can be quicker than that.
_RELEASE_SECONDS = 0.2

# Whether a row is void. Our own releases count at once, before the heartbeat has stored them.
_IS_VOID = """(
    host NOT IN (SELECT id FROM live_hosts)
    OR host = %(id)s AND token <= %(last)s AND token <> ALL (%(kept)s::bigint[])
)"""
_LOCK = "SELECT pg_advisory_xact_lock(%(lock)s)"
_CLEAR = f"DELETE FROM leases WHERE key_hash = %(hash)s AND {_IS_VOID}"
_JOIN_LINE = """
INSERT INTO leases (host, token, key_hash)
SELECT id, %(token)s, %(hash)s FROM hosts WHERE id = %(id)s AND expires_at > clock_timestamp()
    AND NOT EXISTS (SELECT FROM leases WHERE host = %(id)s AND token = %(token)s)
FOR KEY SHARE
"""
_TAKE = """
UPDATE leases SET is_held = true
WHERE host = %(id)s AND token = %(token)s
    AND place = (SELECT min(place) FROM leases WHERE key_hash = %(hash)s)
"""
_HOLDER = f"""
SELECT node FROM leases JOIN hosts ON id = host
WHERE key_hash = %(hash)s AND is_held AND NOT {_IS_VOID}
"""


class PostgresLease:
    """A place in a session's line, and then its lease."""

    def __init__(self, db: Database, heartbeat: Heartbeat, key: str) -> None:
        self._db, self._heartbeat, self.token = db, heartbeat, heartbeat.new_token()
        self.key, self.key_hash = key, hashed(key)
        self.session: SessionState | None = None
        self.topic = SESSION_TOPIC + self.key_hash.hex()

    def release(self) -> None:
        self._heartbeat.drop_token(self.token)
        self._db.notifications.deliver([self.topic])


class PostgresLeases:
    """The leases of all sessions. A release returns at once, and the heartbeat stores it."""

    def __init__(self, db: Database, hosts: PostgresHosts) -> None:
        self._db, self._hosts, self._heartbeat = db, hosts, hosts.heartbeat

    def new(self, key: str) -> PostgresLease:
        """A lease that has yet to be asked for. It must be released even if it is never taken."""
        return PostgresLease(self._db, self._heartbeat, key)

    async def acquire(self, key: str, on_wait: Callable[[], Awaitable[None]]) -> PostgresLease:
        self._db.require_usable()
        lease = self.new(key)
        pause, busy_at = _FIRST_POLL_SECONDS, None
        try:
            while True:
                with self._db.notifications.expecting(lease.topic) as released:
                    id = await self._hosts.join()
                    is_taken = await self._db.write(self._try, id, lease)
                    if is_taken and id == self._heartbeat.id:
                        return lease
                    busy_at = busy_at or anyio.current_time() + _RELEASE_SECONDS
                    if anyio.current_time() >= busy_at:
                        await on_wait()
                    with anyio.move_on_after(pause):
                        await released.wait()
                pause = min(2 * pause, _POLL_SECONDS)
        except BaseException:
            lease.release()
            raise

    async def is_held(self, key: str) -> bool:
        return await self._db.read(self.is_held_in, key)

    async def is_held_here(self, key: str) -> bool:
        return await self._db.read(self._holder, key) == (self._hosts.node,)

    def is_held_in(self, connection: Connection, key: str) -> bool:
        return self._holder(connection, key) is not None

    def _holder(self, connection: Connection, key: str) -> tuple[Any, ...] | None:
        """The row with the node of the host that has the lease."""
        ours = self._ours(self._heartbeat.id or "", hashed(key))
        return connection.execute(_HOLDER, ours).fetchone()

    def ask(self, connection: Connection, id: str, lease: PostgresLease) -> Callable[[], bool]:
        """Join the line as the host `id`. The function returned waits to see whether we lead it."""
        lock = int.from_bytes(lease.key_hash[:8], signed=True)
        values = {**self._ours(id, lease.key_hash), "token": lease.token, "lock": lock}
        # Under the lock, places are committed in the order in which they are given out.
        _, cleared, _, taken = [
            connection.execute(statement, values)
            for statement in (_LOCK, _CLEAR, _JOIN_LINE, _TAKE)
        ]
        state = ask_for_state(connection, lease.key, self._hosts.node)

        def is_taken() -> bool:
            lease.session = state_in(state)
            if cleared.rowcount and not taken.rowcount:  # Someone else is first in line now.
                connection.topics.append(lease.topic)
            return bool(taken.rowcount)

        return is_taken

    def _try(self, connection: Connection, id: str, lease: PostgresLease) -> bool:
        with connection.pipeline():
            is_taken = self.ask(connection, id, lease)
        return is_taken()

    def _ours(self, id: str, key_hash: bytes) -> dict[str, Any]:
        return {"id": id, "hash": key_hash, **self._heartbeat.tokens._asdict()}


class LeaseTry:
    """One try for a lease, as a part of another transaction, which may be run more than once.

    Each run calls `start_over`, perhaps `ask`, and `read_reply`. `close` gives up the lease, or its
    place in line, unless it was handed on.
    """

    def __init__(self, leases: PostgresLeases) -> None:
        self._leases = leases
        self._lease: PostgresLease | None = None
        self._reply: Callable[[], bool] | None = None
        self._is_taken = False

    def start_over(self) -> None:
        self._reply, self._is_taken = None, False

    def ask(self, connection: Connection, host: str, key: str) -> None:
        self._lease = self._lease or self._leases.new(key)
        self._reply = self._leases.ask(connection, host, self._lease)

    def read_reply(self) -> None:
        self._is_taken = self._reply is not None and self._reply()

    def hand_to(self, taker: OnLease) -> None:
        if self._lease is not None and self._is_taken:
            taker(self._lease)
            self._lease = None

    def close(self) -> None:
        if self._lease is not None:
            self._lease.release()
