"""Keeping the store's files and locks out of a forked child.

SQLite keeps a table of the locks that its process holds. A child inherits the table but not the
locks, so even a new connection there would write unprotected. We therefore close every connection
before a fork, and it opens again when it is next used.
"""

import os
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol
from weakref import WeakSet


class Closable(Protocol):
    def kept_closed(self) -> AbstractContextManager[None]:
        """Wait for the running query, disconnect, and let no query start until the block ends."""


_no_fork = threading.RLock()  # Held while a descriptor is opened or closed.
_between_hooks = threading.RLock()
_held = ExitStack()
_databases = WeakSet[Closable]()
_descriptors: set[int] = set()


def close_before_fork(database: Closable) -> None:
    with _between_hooks:
        _databases.add(database)


def open_descriptor(path: str, flags: int) -> int:
    """Open a file that a forked child does not keep, since it would share the file's locks."""
    with _no_fork:
        _descriptors.add(descriptor := os.open(path, flags, 0o600))
    return descriptor


def close_descriptor(descriptor: int) -> None:
    with _no_fork:
        _descriptors.remove(descriptor)
        os.close(descriptor)


def _before() -> None:
    _between_hooks.acquire()
    for database in list(_databases):
        _held.enter_context(database.kept_closed())
    _held.enter_context(_no_fork)


def _after() -> None:
    _held.close()
    _between_hooks.release()


def _after_in_child() -> None:
    _after()
    _databases.clear()
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
