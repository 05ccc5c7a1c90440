"""Asking the other processes of a state directory to unload a session's thread.

Each process that keeps threads loaded reads a named pipe of its own in the folder `holders`. A
request is one line, which names the session by its hash, and goes to all of them. Nobody replies:
Codex's own lock on the thread shows when it is free.
"""

import errno
import fcntl
import os
import termios
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

import anyio

from harness_codex._home import thread_list
from harness_protocol import Tasks, delay_forks, keep_from_forks

_NOTHING_UNREAD = bytes(4)


class Handover:
    """One process's side of that. Sessions go by the names that `name_of` gives them."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir.absolute()
        self._path = self._state_dir / "holders" / os.urandom(8).hex()
        self._owner = os.getpid()
        self._pipe: FileIO | None = None
        self._listening = anyio.CancelScope()

    def name_of(self, session: str) -> str:
        return thread_list(self._state_dir, session).name

    def ask(self, session: str) -> None:
        """Ask whoever else has this session's thread loaded to unload it."""
        for descriptor in self._others():
            with suppress(OSError):  # The pipe of a frozen process fills up in the end.
                os.write(descriptor, f"{self.name_of(session)}\n".encode())

    def is_unanswered(self) -> bool:
        """Whether some process has yet to read a request, as when it is frozen."""
        unread = [fcntl.ioctl(each, termios.FIONREAD, _NOTHING_UNREAD) for each in self._others()]
        return any(count != _NOTHING_UNREAD for count in unread)

    def listen(self, tasks: Tasks, unload: Callable[[str], object]) -> bool:
        """From now on, give `unload` the name in each request. False if we cannot be reached."""
        if self._pipe is None or not os.path.exists(self._path):
            self.close()
            with suppress(OSError):
                self._pipe, self._listening = self._make_pipe(), anyio.CancelScope()
                tasks.spawn(self._read, self._pipe, self._listening, unload)
        return self._pipe is not None

    def close(self) -> None:
        self._listening.cancel()
        if self._pipe is not None and os.getpid() == self._owner:
            with suppress(OSError):
                self._path.unlink()
        self._pipe = None

    @delay_forks()
    def _make_pipe(self) -> FileIO:
        for folder in reversed(self._path.parents[:4]):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        # It gets its name only once it is open, or another process would take it for a dead one's.
        os.mkfifo(draft := self._path.with_suffix(".new"), 0o600)
        pipe = keep_from_forks(FileIO(os.open(draft, os.O_RDWR | os.O_NONBLOCK)))
        draft.rename(self._path)
        return pipe

    @staticmethod
    async def _read(
        pipe: FileIO, scope: anyio.CancelScope, unload: Callable[[str], object]
    ) -> None:
        with pipe, scope:
            while True:
                await anyio.wait_readable(pipe)
                for name in (pipe.readall() or b"").decode(errors="replace").split():
                    unload(name)

    def _others(self) -> Iterator[int]:
        """Open each other process's pipe in turn, and remove those whose process has died."""
        for path in self._path.parent.glob("[0-9a-f]" * len(self._path.name)):
            if path == self._path:
                continue
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    with suppress(OSError):
                        path.unlink()
                continue
            try:
                yield descriptor
            finally:
                os.close(descriptor)
