"""PostgreSQL, used from async code, through short outages."""

import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar, TypeVarTuple

import anyio
import msgspec
import psycopg
from psycopg.errors import LockNotAvailable

from harness_host.store._postgres._connection import SLOW_SECONDS, Connection
from harness_host.store._postgres._notifications import Notifications
from harness_host.store._postgres._pool import EmptyPoolError, Pool
from harness_host.store._postgres._server import Server, Trouble, trouble_of
from harness_protocol import run_in_thread
from harness_protocol.deadlines import STORE_LOCK_SECONDS
from harness_protocol.errors import StorageError
from harness_protocol.transport import Watchdog

__all__ = ["Connection", "Database"]

T = TypeVar("T")
Args = TypeVarTuple("Args")

_MAIN_CONNECTIONS, _BROWSING_CONNECTIONS = 4, 2
_READ = "ISOLATION LEVEL REPEATABLE READ, READ ONLY"
_WRITE = "ISOLATION LEVEL READ COMMITTED"
_HURRIED_SECONDS = 0.5  # A caller that is cancelled or in a hurry bears with the server so long.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25

insisting_since: ContextVar[float] = ContextVar("insisting_since", default=math.inf)
"""When the present task's block of `insisting` began, on the watchdog's clock."""


class _Failure(NamedTuple):
    """What is kept of a psycopg error, which itself holds the password."""

    trouble: Trouble
    message: str
    at: float


class Database:
    """Runs queries in threads, each in a transaction. It connects when it is first used.

    A query is run again after a lost connection, a deadlock or a wait for a lock, so it must be
    safe to repeat, even if its commit went through. That goes on until the server has been away
    for as long as a lease lasts. A server that has never been reached gets only one try.

    Every failure is a `StorageError`. Cancelling a call ends its waits, but a query that has begun
    is finished unless the server is silent.
    """

    def __init__(self, url: str, *, lease_seconds: float) -> None:
        self.server, self.lease_seconds = Server(url, lease_seconds), lease_seconds
        self.location = self.server.location
        self.notifications = Notifications(self.server)
        self._main = Pool(self.server, _MAIN_CONNECTIONS)
        self._browsing = Pool(self.server, _BROWSING_CONNECTIONS)
        self._patience = max(lease_seconds, STORE_LOCK_SECONDS)
        self._pid = os.getpid()
        self._outage: _Failure | None = None  # Its latest failure.
        self._away_since = self._kept_out_at = -math.inf
        self._insisting: dict[anyio.CancelScope, tuple[Callable[[], bool], float]] = {}
        self._last_problem = ""

    @property
    def is_locked(self) -> bool:
        """Whether a query has just been kept out by a lock or an outage, which may pass."""
        return time.monotonic() - self._kept_out_at < _HURRIED_SECONDS

    @property
    def is_pooled(self) -> bool:
        return self.server.is_pooled

    async def read(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        """Run a query on one snapshot."""
        return await self._run(self._main, _READ, lambda db: query(db, *args))

    async def browse(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        """Like `read`, for a query that may be slow. It holds up no `read` or `write`."""
        return await self._run(self._browsing, _READ, lambda db: query(db, *args))

    async def write(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        return await self._run(self._main, _WRITE, lambda db: query(db, *args))

    @contextmanager
    def insisting(self, hurried: Callable[[], bool]) -> Iterator[None]:
        """Shield a block of writes. Once `hurried` returns True, it soon gives up retrying."""
        with anyio.CancelScope(shield=True) as scope:
            self._insisting[scope] = hurried, (began_at := Watchdog.now())
            outer = insisting_since.set(began_at)
            try:
                yield
            finally:
                del self._insisting[scope]
                insisting_since.reset(outer)
        if scope.cancelled_caught:
            self._kept_out_at = time.monotonic()
            raise StorageError(self._last_problem)

    def require_usable(self) -> None:
        if self._pid != os.getpid():
            raise StorageError(f"{self.location} was opened before a fork; make a new Host")
        self.server.require_open()

    async def aclose(self) -> None:
        self.server.is_closed = True
        if self._pid == os.getpid():
            self._main.close()
            self._browsing.close()
            with anyio.CancelScope(shield=True):
                await run_in_thread(self.server.wait_for_connects)

    async def _run(self, pool: Pool, mode: str, query: Callable[[Connection], T]) -> T:
        seconds, pause, since = self.server.statement_seconds, _FIRST_PAUSE_SECONDS, None
        while isinstance(outcome := await self._try(pool, mode, query, seconds), _Failure):
            trouble, now = outcome.trouble, time.monotonic()
            if trouble is Trouble.SLOW and seconds < SLOW_SECONDS:
                seconds = SLOW_SECONDS  # The server is there, so its silence is no sign of a fault.
                continue
            if trouble in (Trouble.SLOW, Trouble.OTHER) or not self.server.was_reached:
                raise StorageError(outcome.message)
            self._kept_out_at, self._last_problem = now, outcome.message
            # One failure says little, since it may be that of a connection which broke long ago.
            if since is None:
                since = self._away_since if trouble is Trouble.AWAY else now
            elif now - since >= self._patience:
                raise StorageError(outcome.message)
            if now - since >= _HURRIED_SECONDS:
                self._give_up_hurried()
            await anyio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return outcome

    async def _try(
        self, pool: Pool, mode: str, query: Callable[[Connection], T], seconds: float
    ) -> T | _Failure:
        self.require_usable()
        outage_before, transact = self._outage, partial(self._transact, pool, mode, query, seconds)
        async with pool.places:
            # Another's try counts as ours, or fifty callers would wait for a dead link in turn.
            if self._outage is not None and self._outage is not outage_before:
                return self._outage
            try:
                while True:
                    self.require_usable()
                    with suppress(EmptyPoolError):
                        result, topics = await self._in_thread(transact)
                        break
                    await run_in_thread(pool.grow, abandon_on_cancel=True)
            except psycopg.Error as error:
                return self._note(error)
            except (msgspec.MsgspecError, UnicodeDecodeError) as error:
                raise StorageError(
                    f"{self.location} holds a damaged row: {error}; restore it from a backup"
                ) from None
        self._outage = None
        self.notifications.deliver(topics)
        return result

    async def _in_thread(self, work: Callable[[Callable[[float], None]], T]) -> T:
        """Run `work`, which is given its `on_silence`. A cancelled caller waits for it to stop.

        Otherwise that caller's next write could overtake this one.
        """
        running, is_wanted = threading.Lock(), True

        def on_silence(seconds: float) -> None:
            if seconds >= _HURRIED_SECONDS:
                self.require_usable()
                if not is_wanted:
                    raise self.server.error("the call was cancelled")

        def run() -> T:
            with running:
                on_silence(math.inf)
                return work(on_silence)

        try:
            return await run_in_thread(run, abandon_on_cancel=True)
        finally:
            is_wanted = False
            if running.locked():
                with anyio.CancelScope(shield=True):
                    await run_in_thread(running.acquire)

    def _transact(
        self,
        pool: Pool,
        mode: str,
        query: Callable[[Connection], T],
        seconds: float,
        on_silence: Callable[[float], None],
    ) -> tuple[T, list[str]]:
        with pool.lend() as connection:
            connection.on_silence = on_silence
            try:
                with connection.limited(
                    mode, seconds=seconds, idle_seconds=self.server.idle_seconds
                ):
                    result = query(connection)
                    if mode == _READ:
                        connection.commit_nowait()
                    else:
                        connection.run(f"{self.notifications.statements(connection.topics)}COMMIT")
            except psycopg.Error as error:
                if trouble_of(error) is Trouble.AWAY:  # The others have most likely broken too.
                    connection.close()
                    self._main.drop_idle()
                    self._browsing.drop_idle()
                elif isinstance(error, LockNotAvailable) and connection.is_reusable:
                    connection.end_frozen_writers(self.server.idle_seconds)
                raise
            return result, connection.topics

    def _note(self, error: psycopg.Error) -> _Failure:
        failure = _Failure(trouble_of(error), self.server.explain(error), time.monotonic())
        if failure.trouble is Trouble.AWAY:
            if self._outage is None or failure.at - self._outage.at > self._patience:
                self._away_since = failure.at
            self._outage = failure
        return failure

    def _give_up_hurried(self) -> None:
        """A block can be stuck behind another's query. One that has just begun may be fine."""
        for scope, (hurried, began_at) in self._insisting.items():
            if hurried() and Watchdog.now() - began_at >= _HURRIED_SECONDS:
                scope.cancel()
