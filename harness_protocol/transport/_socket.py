"""A Unix socket on which a child's helper programs can reach its adapter."""

import os
import shutil
import socket
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

import anyio

from harness_protocol._kit.forks import delay_forks, keep_from_forks
from harness_protocol._kit.tasks import Tasks, log
from harness_protocol.errors import StorageError

Serve = Callable[[socket.socket], Awaitable[None]]


class PrivateSocket:
    """A server at `path`, in a temporary folder that only this user can enter.

    The folder's name starts with `prefix`. It is not in the state directory, because a socket's
    path has room for only about 100 bytes. `purpose` names the socket in errors.
    """

    def __init__(self, *, prefix: str, purpose: str) -> None:
        self._purpose, self._owner = purpose, os.getpid()
        self._life = anyio.CancelScope()
        try:
            self._folder = tempfile.mkdtemp(prefix=prefix)
        except OSError as error:
            raise self._failure(error) from None
        self.path = os.path.join(self._folder, "s")

    @delay_forks()
    def listen(self, tasks: Tasks, serve: Serve) -> None:
        """Give each connection to `serve`, on a task of its own. Raises `StorageError`."""
        with ExitStack() as stack:
            try:
                listener = stack.enter_context(keep_from_forks(socket.socket(socket.AF_UNIX)))
                listener.bind(self.path)
                os.chmod(self.path, 0o600)
                listener.listen()
            except OSError as error:
                self.close()
                raise self._failure(error) from None
            listener.setblocking(False)
            tasks.spawn(self._accept, listener, serve)
            stack.pop_all()

    def close(self) -> None:
        """Stop listening, cancel the connections' tasks, and remove the folder."""
        self._life.cancel()
        if os.getpid() == self._owner:  # A fork that cleans up must leave the folder to us.
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _accept(self, listener: socket.socket, serve: Serve) -> None:
        with listener, self._life:
            async with anyio.create_task_group() as connections:
                while True:
                    await anyio.wait_readable(listener)
                    with suppress(BlockingIOError, ConnectionAbortedError), delay_forks():
                        connection = keep_from_forks(listener.accept()[0])
                        connections.start_soon(self._serve, serve, connection)

    async def _serve(self, serve: Serve, connection: socket.socket) -> None:
        with connection:
            try:
                await serve(connection)
            except Exception:  # One connection's failure must not end the others.
                log.exception("serving the socket for %s failed", self._purpose)

    def _failure(self, error: OSError) -> StorageError:
        return StorageError(
            f"cannot make a socket for {self._purpose} ({error}); "
            "set TMPDIR to a short path that is writable"
        )
