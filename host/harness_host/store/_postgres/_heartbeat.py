"""A host's lease, and the thread that renews it."""

import logging
import math
import os
import threading
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import psycopg

from harness_host.store._interface import WORK
from harness_host.store._postgres._database import Connection, Database
from harness_host.store._postgres._server import cause_of
from harness_protocol.errors import StorageError
from harness_protocol.transport import Watchdog

log = logging.getLogger("harness_host")

SESSION_TOPIC = "session-"
"""With the hash of a key in hex, the topic which says that the session's lease may be free."""

_STALLED = "this process was frozen, or the server was slow"
_RETRY_SECONDS = 0.1
_LATE_SECONDS = 1.5
_SWEEP_SECONDS = 60
_CLOSE_SECONDS = 2
_KILL_SECONDS = 0.6  # The watchdog takes up to half a second.

# A renewal that arrived late can have kept our former id alive, which would hold up its sessions.
_ENTER = """
WITH left_behind AS (DELETE FROM harness_host.hosts WHERE id = %(former)s)
INSERT INTO harness_host.hosts (id, node, is_worker, expires_at)
VALUES (%(id)s, %(node)s, %(is_worker)s, clock_timestamp() + make_interval(secs => %(seconds)s))
ON CONFLICT (id) DO UPDATE SET is_worker = excluded.is_worker, expires_at = excluded.expires_at
"""
_RENEW = """
UPDATE harness_host.hosts
SET is_worker = %(is_worker)s, expires_at = clock_timestamp() + make_interval(secs => %(seconds)s)
WHERE id = %(id)s AND expires_at > clock_timestamp()
"""
# This waits for no disk. If a crash undoes it, the next beat does it again.
_RELEASE = """
SET LOCAL synchronous_commit = off;
WITH released AS (
    DELETE FROM harness_host.leases WHERE (host, token) IN (
        SELECT host, token FROM harness_host.leases
        WHERE host = %(id)s AND token <= %(last)s AND token <> ALL (%(kept)s::bigint[])
        FOR UPDATE SKIP LOCKED
    )
    RETURNING key_hash
)
SELECT DISTINCT encode(key_hash, 'hex') FROM released JOIN harness_host.leases AS other
USING (key_hash) WHERE other.host <> %(id)s
"""
_LEAVE = "DELETE FROM harness_host.hosts WHERE id = %(id)s"
_SWEEP = """
DELETE FROM harness_host.hosts WHERE id IN (
    SELECT id FROM harness_host.hosts WHERE expires_at < clock_timestamp() FOR UPDATE SKIP LOCKED
)
"""


class Tokens(NamedTuple):
    """The session leases that a host wants. It has let go of every other token up to the `last`."""

    last: int
    kept: list[int]


class Heartbeat:
    """Keeps a host's row alive, from a thread, so that a busy event loop does not look dead.

    The server decides when a lease has expired, by its own clock. We count it as lost a little
    sooner, by ours, which leaves the watchdog time to kill the children before anyone takes over.
    A lost lease is never taken up again. The host enters under a new id instead.

    Each beat also deletes the session leases that the host no longer wants. So a release needs no
    waiting, and cannot get lost.
    """

    def __init__(self, db: Database, node: Callable[[], str], watchdog: Watchdog | None) -> None:
        self._db, self._node, self._watchdog = db, node, watchdog
        self._pause = min(1, db.lease_seconds / 6)
        self._margin = min(max(db.lease_seconds * 0.15, _KILL_SECONDS), 2)
        self.workers = 0
        self.lost_at = self.may_enter_at = self._renewed_at = -math.inf
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._id, self._former_id, self._losses = _new_id(), "", 0
        self._deadline: float | None = None  # None until the server has the id.
        self._last_token = 0
        self._tokens: set[int] = set()
        self._thread: threading.Thread | None = None
        self._wanted = threading.Event()
        self._is_closed = False
        self._problem = _STALLED

    @property
    def id(self) -> str | None:
        """Our id, while we have a lease."""
        with self._lock:
            self._check_clock()
            return None if self._deadline is None or self._is_closed else self._id

    @property
    def losses(self) -> int:
        if self._pid == os.getpid():  # A fork must not have the parent's children killed.
            with self._lock:
                self._check_clock()
        return self._losses

    @property
    def is_in_touch(self) -> bool:
        is_on_time = Watchdog.now() < self._renewed_at + self._pause + _LATE_SECONDS
        return is_on_time and self.id is not None

    @property
    def tokens(self) -> Tokens:
        with self._lock:
            return Tokens(self._last_token, list(self._tokens))

    def new_token(self) -> int:
        with self._lock:
            self._last_token += 1
            self._tokens.add(self._last_token)
            return self._last_token

    def drop_token(self, token: int) -> None:
        if self._pid == os.getpid():
            with self._lock:
                self._tokens.discard(token)
            self._wanted.set()

    def enter(self, connection: Connection) -> tuple[str, float]:
        """Store our row. Once that is committed, pass what this returns to `confirm`."""
        id, sent_at = self._id, Watchdog.now()
        connection.run_alone(_ENTER, self._row(id))
        return id, sent_at

    def confirm(self, id: str, sent_at: float) -> None:
        """The server has given us a lease, which began no sooner than `sent_at`."""
        with self._lock:
            self._check_clock()
            until = max(sent_at + self._db.lease_seconds - self._margin, self._deadline or 0)
            if id != self._id or self._is_closed or until <= Watchdog.now():
                return
            if self._watchdog is not None:
                self._watchdog.renew(until)
            self._check_clock()  # If we froze just now, the watchdog heard of that too late.
            if id == self._id:
                self._deadline, self._problem = until, _STALLED
                self._renewed_at = Watchdog.now()

    def beat_soon(self) -> None:
        """Have the thread bring our row up to date. This starts it, if need be."""
        if self._pid != os.getpid() or self._is_closed:
            return
        self._wanted.set()
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._run, name="harness-host lease", daemon=True
            )
            self._thread.start()

    def close(self) -> None:
        """Give up the lease. This blocks, but not for long: a lease also runs out by itself."""
        self._is_closed = True
        if self._thread is not None and self._pid == os.getpid():
            self._wanted.set()
            self._thread.join(_CLOSE_SECONDS)

    def _check_clock(self) -> None:
        if self._deadline is not None and Watchdog.now() >= self._deadline:
            self._lose(self._id, f"it was not renewed in time ({self._problem})")

    def _lose(self, id: str, why: str) -> None:
        with self._lock:
            if id != self._id or self._is_closed:
                return
            # A new turn must neither get a child that is about to be killed, nor meet our old id.
            self.lost_at = Watchdog.now()
            expired_at = min(self.lost_at, self._deadline or 0) + self._margin
            self.may_enter_at = max(self.lost_at + _KILL_SECONDS, expired_at)
            self._id, self._former_id, self._deadline = _new_id(), id, None
            self._losses += 1
            if self._watchdog is not None:
                self._watchdog.expire()
        log.warning("this host has lost its lease in %s, because %s", self._db.location, why)

    def _row(self, id: str) -> dict[str, object]:
        return {
            "id": id,
            "former": self._former_id,
            "node": self._node(),
            "is_worker": self.workers > 0,
            "seconds": self._db.lease_seconds,
        }

    def _run(self) -> None:
        while True:
            is_last_try = self._is_closed
            try:
                with closing(self._db.server.connect()) as connection:
                    self._beat_on(connection)
                    connection.run_alone(_LEAVE, {"id": self._id})
                    connection.run(self._db.notifications.statements([WORK]))
                    return
            except psycopg.Error as error:
                self._problem = cause_of(error)
            except StorageError as error:
                self._problem = error.message
            if is_last_try:
                return
            self._wanted.clear()
            self._wanted.wait(_RETRY_SECONDS if self.id else self._pause / 2)

    def _beat_on(self, connection: Connection) -> None:
        renew_at = sweep_at = 0.0
        was_worker = None
        while not self._is_closed:
            self._wanted.clear()
            now, is_worker = Watchdog.now(), self.workers > 0
            if now >= renew_at or is_worker != was_worker or self.id is None:
                self._renew(connection)
                renew_at, was_worker = now + self._pause, is_worker
            self._release(connection)
            if now >= sweep_at:
                connection.run_alone(_SWEEP, {})
                sweep_at = now + _SWEEP_SECONDS
            if not self._is_closed:
                self._wanted.wait(renew_at - Watchdog.now())

    def _renew(self, connection: Connection) -> None:
        sent_at = Watchdog.now()
        if (id := self.id) is None:
            if sent_at >= self.may_enter_at:
                self.confirm(*self.enter(connection))
        elif connection.run_alone(_RENEW, self._row(id)).rowcount:
            self.confirm(id, sent_at)
        else:
            self._lose(id, "the server has ended it")

    def _release(self, connection: Connection) -> None:
        if (tokens := self.tokens).last:
            awaited = connection.run_alone(_RELEASE, {"id": self._id, **tokens._asdict()})
            if topics := [SESSION_TOPIC + key_hash for (key_hash,) in awaited]:
                connection.run(self._db.notifications.statements(topics))


def _new_id() -> str:
    return os.urandom(8).hex()
