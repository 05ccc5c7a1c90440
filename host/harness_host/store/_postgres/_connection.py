"""A connection to PostgreSQL on which no wait is endless."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow
from psycopg.waiting import Wait

T = TypeVar("T")

SLOW_SECONDS = 120
"""The time limit of a statement that is known to be slow."""
_REPLY_SECONDS = 1  # For the server to tell us that a statement has run out of time.
_LOCK_SECONDS = 1
_APPLICATION = "harness-host transaction"
_END_FROZEN = f"""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = '{_APPLICATION}'
    AND datname = current_database() AND usename = session_user
    AND wait_event_type = 'Client' AND state_change < now() - make_interval(secs => %(seconds)s)
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype IN ('transactionid', 'advisory'))
"""


@cache
def _settings(seconds: float, idle_seconds: float) -> str:
    """The statement that sets up a transaction. A pooler would keep no setting beyond that."""
    settings = {
        "search_path": "harness_host",
        "application_name": _APPLICATION,
        "statement_timeout": round(seconds * 1000),
        "lock_timeout": round(min(_LOCK_SECONDS, seconds / 2) * 1000),
        "idle_in_transaction_session_timeout": round(idle_seconds * 1000),
        # A plan that was prepared while a table was small would go on scanning it once it is large.
        "enable_seqscan": "off",
        # Only a plain index scan marks the entries of dead rows, so that the next poll skips them.
        "enable_bitmapscan": "off",
        "jit": "off",
    }
    calls = (f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    return f"SELECT {', '.join(calls)}"


class Connection(psycopg.Connection[TupleRow]):
    """A connection that fails once the server has been silent for `patience` seconds.

    TCP's own timeouts would not do, since a proxy or a frozen server keeps the link alive. While
    the server is silent, `on_silence` is called with the seconds so far, and may raise.

    `is_pooled` says that a pooler is in between, so that nothing outlasts a transaction. `topics`
    are those to notify when the present transaction commits.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.patience = math.inf
        self.on_silence: Callable[[float], None] = lambda seconds: None
        self.is_pooled = False
        self.topics: list[str] = []
        self._opening: list[str] = []  # These go out with the transaction's first statement.
        self._is_ending = False

    @property
    def is_reusable(self) -> bool:
        status = self.pgconn.transaction_status
        return status == (TransactionStatus.ACTIVE if self._is_ending else TransactionStatus.IDLE)

    @contextmanager
    def limited(self, mode: str, *, seconds: float, idle_seconds: float) -> Iterator[None]:
        """A transaction that the block must commit, with `seconds` for each statement.

        If this process freezes, the server ends the transaction after `idle_seconds`, and so frees
        its locks.
        """
        self.patience, self.topics = seconds + _REPLY_SECONDS, []
        if self._is_ending:
            self._is_ending = False
            self.wait(self._skip_reply())
        self._opening = [f"BEGIN {mode}", _settings(seconds, idle_seconds)]
        try:
            yield
        finally:
            self._opening, status = [], self.pgconn.transaction_status
            if status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                with suppress(psycopg.Error):
                    self.run("ROLLBACK")

    def commit_nowait(self) -> None:
        """End a transaction that has only read, whose commit nobody needs to wait for."""
        if not self._opening:
            self.pgconn.send_query(b"COMMIT")
            self._is_ending = True

    def run(self, script: str) -> psycopg.Cursor[TupleRow]:
        """Run statements that have no parameters, in one round trip."""
        self._open()
        return super().execute(script.encode(), prepare=False)

    def run_alone(self, query: str, values: Mapping[str, Any]) -> psycopg.ClientCursor[TupleRow]:
        """Run a statement as a transaction of one message, so that a freeze leaves no lock held."""
        self._open()
        # The server would go on waiting for a lock after we have hung up.
        script = f"SET LOCAL statement_timeout = {self.patience * 1000:.0f}; {query}"
        return psycopg.ClientCursor(self).execute(script.encode(), values).set_result(-1)

    def end_frozen_writers(self, idle_seconds: float) -> None:
        """End other hosts' transactions that hold locks, and have waited so long for their host.

        The server's own timeout misses a host that froze halfway through a statement, a pipeline or
        a result.
        """
        self.run_alone(_END_FROZEN, {"seconds": idle_seconds})

    def execute(self, *args: Any, **options: Any) -> psycopg.Cursor[TupleRow]:
        if not self._opening:
            return super().execute(*args, **options)
        with self.pipeline():
            return super().execute(*args, **options)

    def cursor(self, *args: Any, **options: Any) -> Any:
        self._open()
        return super().cursor(*args, **options)

    @contextmanager
    def pipeline(self) -> Iterator[psycopg.Pipeline]:
        failure = None
        try:
            with super().pipeline() as pipeline:
                try:
                    self._open()
                    yield pipeline
                except Exception as error:  # psycopg would log a warning if the link is dead.
                    failure = error
        except psycopg.Error as error:
            failure = failure or error
        if failure is not None:
            raise failure

    def fileno(self) -> int:
        if self.closed:  # As a file does, which is what `keep_from_forks` expects.
            raise ValueError("the connection is closed")
        return super().fileno()

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        """psycopg does all its waiting here."""
        return super().wait(self._watched(gen), *args, **options)

    def _open(self) -> None:
        opening, self._opening = self._opening, []
        for statement in opening:
            super().execute(statement.encode())

    def _skip_reply(self) -> PQGen[None]:
        while True:
            self.pgconn.consume_input()
            if self.pgconn.is_busy():
                yield Wait.R
            elif self.pgconn.get_result() is None:
                return

    def _watched(self, steps: PQGen[T]) -> PQGen[T]:
        try:
            wanted, heard_at = next(steps), time.monotonic()
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                else:  # psycopg asks ten times a second.
                    self._bear_silence(time.monotonic() - heard_at)
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result

    def _bear_silence(self, seconds: float) -> None:
        try:
            if seconds > self.patience:
                raise psycopg.OperationalError(f"the server was silent for {self.patience:g} s")
            self.on_silence(seconds)
        except BaseException:
            self.close()  # Or the clean-up of a pipeline would wait all over again.
            raise
