"""A few connections that threads take turns to use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from harness_host.store._postgres._connection import Connection
from harness_host.store._postgres._server import Server

_WAIT_SECONDS = 0.1


class EmptyPoolError(Exception):
    """The pool has no idle connection, so the caller must `grow` it."""


class Pool:
    """At most `size` connections, made as they are needed. A caller holds one of the `places`."""

    def __init__(self, server: Server, size: int) -> None:
        self._server, self._size = server, size
        self.places = anyio.Semaphore(size, fast_acquire=True)
        self._idle: list[Connection] = []
        self._busy = 0  # The connections that are lent, or are being made.
        self._lock = threading.Condition()

    def grow(self) -> None:
        """Add a connection, if there is room. This blocks, and its caller need not wait."""
        with self._lock:
            if self._busy + len(self._idle) >= self._size:  # A caller that has left still has one.
                self._lock.wait_for(lambda: self._idle, _WAIT_SECONDS)
                return
            self._busy += 1
        connection = None
        try:
            connection = self._server.connect()
        finally:
            self._put(connection)

    @contextmanager
    def lend(self) -> Iterator[Connection]:
        with self._lock:
            if not self._idle:
                raise EmptyPoolError
            connection, self._busy = self._idle.pop(), self._busy + 1
        try:
            yield connection
        finally:
            self._put(connection)

    def drop_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def close(self) -> None:
        """Close the idle connections now, and each of the others when it comes back."""
        self._size = 0
        self.drop_idle()

    def _put(self, connection: Connection | None) -> None:
        with self._lock:
            self._busy -= 1
            if connection is not None and connection.is_reusable and self._size:
                self._idle.append(connection)
                self._lock.notify()
            elif connection is not None:
                connection.close()
