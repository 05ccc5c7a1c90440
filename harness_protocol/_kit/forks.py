"""Keeps a fork of this process away from what a host holds.

A fork inherits every descriptor. While it holds our end of a pipe or a socket, the other side
never sees us close it, and whatever the fork reads from it is lost to us.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol, TypeVar
from weakref import WeakSet


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


File = TypeVar("File", bound=_HasDescriptor)

# The thread that forks may hold a lock that a delaying thread needs, so its wait has an end.
_LONGEST_DELAY_SECONDS = 10

_kept: WeakSet[_HasDescriptor] = WeakSet()
_kept_by_number: dict[int, _HasDescriptor] = {}
_delaying_threads: list[int] = []
_changed = threading.Condition()


def keep_from_forks(file: File) -> File:
    """Return a file or a socket, after arranging that a fork gets the null device in its place."""
    try:
        _kept.add(file)
    except TypeError:  # The socket of an asyncio transport allows no weak reference.
        _kept_by_number[file.fileno()] = file
    return file


@contextmanager
def delay_forks() -> Iterator[None]:
    """Make another thread that forks wait until the block ends. The block must not await.

    This is for work that a fork must not copy half done, such as opening a pipe or an import.
    """
    with _changed:
        _delaying_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _delaying_threads.remove(threading.get_ident())
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(
        lambda: set(_delaying_threads) <= {threading.get_ident()}, _LONGEST_DELAY_SECONDS
    )


def _in_parent() -> None:
    _changed.release()


def _in_fork() -> None:
    global _changed
    _changed = threading.Condition()
    _delaying_threads[:] = [id for id in _delaying_threads if id == threading.get_ident()]
    # Closing them would free their numbers, and their owners would later close the fork's files.
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for file in (*_kept, *_kept_by_number.values()):
            with suppress(ValueError, OSError):  # It is closed already.
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)
    _kept.clear()
    _kept_by_number.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_fork)
