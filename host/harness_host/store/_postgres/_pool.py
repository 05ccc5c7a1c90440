"""A few connections that threads take turns to use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from harness_host.store._postgres._connection import Connection
from harness_host.store._postgres._server import Server


class EmptyPoolError(Exception):
    """The pool has no idle connection, so the caller must `grow` it."""


class Pool:
    """At most `size` connections, made as they are needed. A caller holds one of the `places`."""

    def __init__(self, server: Server, size: int) -> None:
        self._server, self._size = server, size
        self.places = anyio.Semaphore(size, fast_acquire=True)
        self._idle: list[Connection] = []
        self._lent = 0
        self._lock = threading.Lock()

    def grow(self) -> None:
        """Add a connection. This blocks, and does no harm if its caller has stopped waiting."""
        self._put(self._server.connect())

    @contextmanager
    def lend(self) -> Iterator[Connection]:
        with self._lock:
            if not self._idle:
                raise EmptyPoolError
            connection, self._lent = self._idle.pop(), self._lent + 1
        try:
            yield connection
        finally:
            self._put(connection, was_lent=True)

    def drop_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def close(self) -> None:
        """Close the idle connections now, and each of the others when it comes back."""
        self._size = 0
        self.drop_idle()

    def _put(self, connection: Connection, *, was_lent: bool = False) -> None:
        with self._lock:
            self._lent -= was_lent
            if connection.is_reusable and len(self._idle) + self._lent < self._size:
                self._idle.append(connection)
            else:
                connection.close()
