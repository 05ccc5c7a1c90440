"""Leases, which give a session to one process at a time.

They are file locks, so the kernel frees them when their holder dies.
"""

import fcntl
import hashlib
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from harness_host.store._sqlite._fork import close_descriptor, open_descriptor
from harness_host.store._sqlite._retired import refuse_if_retired
from harness_protocol.errors import StorageError

_POLL_SECONDS = 0.02


class FileLock:
    """An exclusive lock on a file that exists only while it is held."""

    session = None  # As a `Lease`, it has read nothing.

    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        self._descriptor: int | None = None

    def acquire_nowait(self) -> bool:
        descriptor = open_descriptor(self._path, os.O_CREAT | os.O_RDWR)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_nlink:  # Else its holder let go after we opened it.
                    self._descriptor = descriptor
        finally:
            if self._descriptor is None:
                close_descriptor(descriptor)
        return self._descriptor is not None

    def exists(self) -> bool:
        """Whether anyone may have the lock. That is quicker to tell than `is_held`."""
        return os.access(self._path, os.F_OK)

    def is_held(self) -> bool:
        """Whether anyone has the lock."""
        try:
            descriptor = open_descriptor(self._path, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            finally:
                close_descriptor(descriptor)
        except OSError as error:  # If we cannot tell, a live holder must not be taken for dead.
            return not isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def remove_if_free(self) -> None:
        """Remove the file that a dead holder left. To `is_held` it never seems to be taken."""
        with suppress(OSError):
            descriptor = open_descriptor(self._path, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_nlink:
                    os.unlink(self._path)
            finally:
                close_descriptor(descriptor)

    def release(self) -> None:
        """Let go of the lock. In a forked child this does nothing, as the lock is the parent's."""
        if self._descriptor is not None and self._pid == os.getpid():
            with suppress(OSError):
                os.unlink(self._path)
            close_descriptor(self._descriptor)
            self._descriptor = None


class Leases:
    """The leases of one state directory."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "locks"

    async def acquire(self, key: str, on_wait: Callable[[], Awaitable[None]]) -> FileLock:
        path = self._path(key)
        # A process must hold the turnstile while it waits for the lease. Without that, a busy
        # process could take the lease again and again, before the one that waits has a chance.
        turnstile, lease = FileLock(f"{path}.next"), FileLock(path)
        try:
            with lock_folder(self._folder):
                if not turnstile.exists() and lease.acquire_nowait():
                    return lease
                for lock in (turnstile, lease):
                    while not lock.acquire_nowait():
                        await on_wait()
                        await anyio.sleep(_POLL_SECONDS)
        finally:
            turnstile.release()
        return lease

    async def is_held(self, key: str) -> bool:
        return self.is_held_nowait(key)

    is_held_here = is_held

    def is_held_nowait(self, key: str) -> bool:
        return FileLock(self._path(key)).is_held()

    def _path(self, key: str) -> str:
        return f"{self._folder}/{hashlib.blake2b(key.encode(), digest_size=16).hexdigest()}"


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """A block that makes locks in the folder. A failure to do so is a `StorageError`."""
    try:
        refuse_if_retired(folder.parent)
        if not folder.is_dir():
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
        yield
    except OSError as error:
        raise StorageError(
            f"cannot write in the state directory {folder.parent}: {error.strerror}; "
            "mend that, or set HARNESS_HOST_HOME to another directory"
        ) from None
