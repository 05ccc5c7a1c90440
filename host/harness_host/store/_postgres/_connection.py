"""A connection to PostgreSQL on which no wait is endless."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

T = TypeVar("T")

SLOW_SECONDS = 120
"""The time limit of a statement that is known to be slow."""
_REPLY_SECONDS = 1  # For the server to tell us that a statement has run out of time.
_LOCK_SECONDS = 1
_APPLICATION = "harness-host transaction"
# The planner is told to use indexes, because a plan that was prepared while a table was small would
# otherwise go on scanning it once it is large.
_SETTINGS = f"""
SET LOCAL search_path = harness_host; SET LOCAL application_name = '{_APPLICATION}';
SET LOCAL enable_seqscan = off; SET LOCAL jit = off
"""
_END_FROZEN = f"""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = '{_APPLICATION}'
    AND datname = current_database() AND usename = session_user
    AND wait_event_type = 'Client' AND state_change < now() - make_interval(secs => %(seconds)s)
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype IN ('transactionid', 'advisory'))
"""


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

    def run(self, script: str) -> psycopg.Cursor[TupleRow]:
        """Run statements that have no parameters, in one round trip."""
        return self.execute(script.encode(), prepare=False)

    def run_alone(self, query: str, values: Mapping[str, Any]) -> psycopg.ClientCursor[TupleRow]:
        """Run a statement as a transaction of one message, so that a freeze leaves no lock held."""
        # The server would go on waiting for a lock after we have hung up.
        limit = f"SET LOCAL statement_timeout = {self.patience * 1000:.0f}"
        return (
            psycopg.ClientCursor(self).execute(f"{limit}; {query}".encode(), values).set_result(1)
        )

    @contextmanager
    def limited(self, mode: str, *, seconds: float, idle_seconds: float) -> Iterator[None]:
        """A transaction that the block must commit, with `seconds` for each statement.

        If this process freezes, the server ends the transaction after `idle_seconds`, and so frees
        its locks. The settings are local to the transaction, because a pooler keeps no others.
        """
        limits = {
            "statement_timeout": seconds,
            "lock_timeout": min(_LOCK_SECONDS, seconds / 2),
            "idle_in_transaction_session_timeout": idle_seconds,
        }
        settings = "".join(f"; SET LOCAL {name} = {s * 1000:.0f}" for name, s in limits.items())
        self.patience, self.topics = seconds + _REPLY_SECONDS, []
        try:
            self.run(f"BEGIN {mode}; {_SETTINGS}{settings}")
            yield
        finally:
            if self.info.transaction_status in (
                TransactionStatus.INTRANS,
                TransactionStatus.INERROR,
            ):
                with suppress(psycopg.Error):
                    self.run("ROLLBACK")

    def end_frozen_writers(self, idle_seconds: float) -> None:
        """End other hosts' transactions that hold locks, and have waited so long for their host.

        The server's own timeout misses a host that froze halfway through a statement, a pipeline or
        a result.
        """
        self.run_alone(_END_FROZEN, {"seconds": idle_seconds})

    @property
    def is_reusable(self) -> bool:
        return self.info.transaction_status == TransactionStatus.IDLE

    def fileno(self) -> int:
        if self.closed:  # As a file does, which is what `keep_from_forks` expects.
            raise ValueError("the connection is closed")
        return super().fileno()

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        """psycopg does all its waiting here."""
        return super().wait(self._watched(gen), *args, **options)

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
