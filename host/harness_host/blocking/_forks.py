"""Making it safe to fork while a host's thread runs, as Celery and gunicorn do.

A fork copies only its own thread. A lock that another thread holds stays locked in the child for
ever, and a host's thread often holds an import's lock, since it imports what it needs on first use.
So each event loop is paused between two of its steps while the process forks.
"""

import asyncio
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

# The hooks that were registered last run first. Ours must come before those of these two modules,
# which take locks that a loop may need in order to reach its pause.
import harness_host.store._sqlite._fork  # noqa: F401
import harness_protocol._kit.forks  # noqa: F401

_LONGEST_WAIT_SECONDS = 2  # The user's async code may be blocking the loop.

_lock = threading.RLock()
_loops: dict[asyncio.AbstractEventLoop, int] = {}
_forked = threading.Event()
# Collecting a parent's tasks would run their clean-up here, on files that the parent still uses.
_inherited: list[object] = []


def holding_back() -> AbstractContextManager[object]:
    """A lock that also makes the forks of other threads wait. A child gets a new one."""
    return _lock


def never_collect(value: object) -> None:
    _inherited.append(value)


@contextmanager
def pausing(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Have the current thread's loop paused for each fork until the block ends."""
    _loops[loop] = threading.get_ident()
    try:
        yield
    finally:
        del _loops[loop]


def _before() -> None:
    global _forked
    _lock.acquire()
    _forked = threading.Event()
    for loop, thread in _loops.copy().items():
        if thread != threading.get_ident():
            try:
                loop.call_soon_threadsafe(_pause, paused := threading.Event(), _forked)
            except RuntimeError:  # It has just closed.
                continue
            paused.wait(_LONGEST_WAIT_SECONDS)


def _pause(paused: threading.Event, forked: threading.Event) -> None:
    paused.set()
    forked.wait(_LONGEST_WAIT_SECONDS)  # Another hook may be waiting for this loop.


def _in_parent() -> None:
    _forked.set()
    _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.extend(_loops)
    _loops.clear()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
