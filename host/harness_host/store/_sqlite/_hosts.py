"""The hosts that share a state directory: which of them are alive, and how they wake each other."""

import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import anyio

from harness_host.store._sqlite._lease import FileLock, lock_folder

_HOST, _WORKER = "host-", "worker-"
_LISTED_SECONDS = 0.05  # The folder also has a file for each running turn, so it can be long.
# An abstract socket has no file, which a backup would trip over, and no limit on the folder's path.
_HAS_SOCKETS = sys.platform == "linux"


class SqliteHosts:
    """A host is alive while it holds the lock on its file, which the kernel frees when it dies.

    After a commit, it sends the topics to the socket of each other host. That does not reach a host
    in another network namespace, which finds the change when it next looks.
    """

    losses = 0
    is_in_touch = True

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "locks"
        self.id = ""  # Until we join.
        self._lock: FileLock | None = None
        self._is_closed = False
        self._hear: Callable[[str], None] = lambda topic: None
        self._others: list[str] = []
        self._listed_at = -math.inf

    def join(self) -> str:
        """Count as alive from now on, and return our id."""
        if self._lock is None and not self._is_closed:
            self.id, self._lock = self._hold(_HOST)
        return self.id

    def close(self) -> None:
        self._is_closed = True
        if self._lock is not None:
            self._lock.release()

    def is_alive(self, id: str | None) -> bool:
        if id == self.id:
            return not self._is_closed
        return id is not None and FileLock(f"{self._folder}/{_HOST}{id}").is_held()

    def alive(self) -> set[str]:
        return {name.removeprefix(_HOST) for name in self._held(_HOST)}

    @contextmanager
    def working(self) -> Iterator[None]:
        _, lock = self._hold(_WORKER)
        try:
            yield
        finally:
            lock.release()

    async def has_worker(self) -> bool:
        return bool(self._held(_WORKER))

    async def worker_nodes(self) -> set[str]:
        return set()

    async def preferred_node(self, key: str) -> str | None:
        return None

    async def listen(self, hear: Callable[[str], None]) -> None:
        self._hear = hear
        if not _HAS_SOCKETS:
            await anyio.sleep_forever()
        with closing(_new_socket()) as bell:
            bell.bind(_address(self.join()))
            while True:
                await anyio.wait_readable(bell)
                with suppress(BlockingIOError):
                    for topic in bell.recv(1024).decode(errors="replace").split():
                        hear(topic)

    def notify(self, *topics: str) -> None:
        for topic in topics:
            self._hear(topic)
        if time.monotonic() > self._listed_at + _LISTED_SECONDS:
            self._others, self._listed_at = list(self.alive() - {self.id}), time.monotonic()
        for id in self._others if _HAS_SOCKETS else ():
            # A new socket each time, since what a frozen host leaves unread would fill a kept one.
            with suppress(OSError), closing(_new_socket()) as sender:
                sender.sendto(" ".join(topics).encode(), _address(id))

    def _hold(self, kind: str) -> tuple[str, FileLock]:
        with lock_folder(self._folder):
            while True:
                id = os.urandom(8).hex()
                # This fails if someone is just looking whether the new file is held.
                if (lock := FileLock(f"{self._folder}/{kind}{id}")).acquire_nowait():
                    return id, lock

    def _held(self, kind: str) -> list[str]:
        """The files of one kind whose lock is held. Those that dead hosts left are removed."""
        names = []
        with suppress(OSError):
            for name in os.listdir(self._folder):
                if name.startswith(kind):
                    if (lock := FileLock(f"{self._folder}/{name}")).is_held():
                        names.append(name)
                    else:
                        lock.remove_if_free()
        return names


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    made.setblocking(False)
    return made


def _address(id: str) -> str:
    return f"\0harness-host-{id}"
