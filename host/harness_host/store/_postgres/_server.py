"""Connecting to the server, and saying what is wrong with it."""

import enum
import threading
from typing import Any

import psycopg
from psycopg import errors

from harness_host.store._postgres._connection import Connection
from harness_host.store._postgres._migrate import migrate
from harness_host.store._postgres._schema import MIGRATIONS
from harness_host.store._postgres._text import ADAPTERS
from harness_host.store._postgres._url import location_of, parse_url
from harness_protocol import keep_from_forks
from harness_protocol.errors import StorageError

_PREPARE_AFTER_USES, _MOST_PREPARED = 2, 300
_CLOSE_SECONDS = 2


class Trouble(enum.Enum):
    """The kinds of failure, each with its remedy. Only `OTHER` is sure to happen again."""

    AWAY = "check that PostgreSQL is running there, and that store.url is right"
    CONTENDED = "another program holds a lock in the schema harness_host; end its transaction"
    SLOW = "check the server's load"
    OTHER = "see the server's log"


_TROUBLES: dict[type[psycopg.Error], Trouble] = {
    errors.LockNotAvailable: Trouble.CONTENDED,
    errors.DeadlockDetected: Trouble.CONTENDED,
    errors.SerializationFailure: Trouble.CONTENDED,
    errors.QueryCanceled: Trouble.SLOW,
    errors.IdleInTransactionSessionTimeout: Trouble.AWAY,
    errors.ReadOnlySqlTransaction: Trouble.AWAY,  # A failover has made this server a standby.
}
_REMEDIES: dict[type[psycopg.Error], str] = {
    errors.InsufficientPrivilege: "let the role use the schema harness_host and its tables",
    errors.DiskFull: "free some disk space on the server, and try again",
}


def trouble_of(error: psycopg.Error) -> Trouble:
    if trouble := _TROUBLES.get(type(error)):
        return trouble
    # A lost link has no code. Class 08 is for connections, and 57 for a server that shuts down.
    is_lost = isinstance(error, psycopg.OperationalError) and not error.sqlstate
    return Trouble.AWAY if is_lost or (error.sqlstate or "")[:2] in ("08", "57") else Trouble.OTHER


def cause_of(error: psycopg.Error) -> str:
    """The error in one line. That leaves out the server's details, which can quote a row."""
    cause = error.diag.message_primary or str(error).partition("\n")[0].rpartition("failed: ")[2]
    return " ".join(cause.split()).rstrip(".")


class Server:
    """Makes connections. A malformed URL is a `ConfigError`.

    `statement_seconds` is the time limit of an ordinary statement. It is a small part of a lease,
    so that there is time to give up a dead connection and to try a new one.
    """

    def __init__(self, url: str, lease_seconds: float) -> None:
        self._parameters: dict[str, Any] = parse_url(url)
        self.location = location_of(self._parameters)
        self.statement_seconds = min(max(lease_seconds / 4, 1), 5)
        self.idle_seconds = 2 * self.statement_seconds
        self.was_reached = self.is_pooled = self.is_closed = False
        self._connecting, self._changed = 0, threading.Condition()

    def connect(self) -> Connection:
        """Connect to a database that has our format. This blocks, and raises psycopg's errors."""
        with self._changed:
            self.require_open()
            self._connecting += 1
        try:
            return self._connect()
        finally:
            with self._changed:
                self._connecting -= 1
                self._changed.notify_all()

    def require_open(self) -> None:
        if self.is_closed:
            raise self.error("the Host is closed")

    def wait_for_connects(self) -> None:
        """Once `is_closed` is set, block for a short while until no thread is connecting.

        A process crashes if it exits, and so shuts OpenSSL down, while a thread is logging in.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._connecting, _CLOSE_SECONDS)

    def _connect(self) -> Connection:
        connection = Connection.connect(
            autocommit=True, prepare_threshold=None, context=ADAPTERS, **self._parameters
        )
        try:
            keep_from_forks(connection).patience = self.statement_seconds + 1
            # A pooler makes up the process id that it gives its clients.
            [(pid,)] = connection.run("SELECT pg_backend_pid()")
            self.is_pooled = connection.is_pooled = pid != connection.info.backend_pid
            self.was_reached = True
            migrate(connection, MIGRATIONS, self.location, idle_seconds=self.idle_seconds)
        except BaseException:
            connection.close()
            raise
        connection.patience = self.statement_seconds
        connection.prepare_threshold = None if connection.is_pooled else _PREPARE_AFTER_USES
        connection.prepared_max = _MOST_PREPARED
        return connection

    def explain(self, error: psycopg.Error) -> str:
        remedy = _REMEDIES.get(type(error), trouble_of(error).value)
        return f"cannot use {self.location}: {cause_of(error)}; {remedy}"

    def error(self, problem: str) -> StorageError:
        return StorageError(f"cannot use {self.location}: {problem}")
