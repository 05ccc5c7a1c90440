"""The server of `harness-host serve --http`: the app on uvicorn, behind a bearer token."""

import asyncio
import errno
import hmac
import logging
import resource
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel
import uvicorn
from starlette.requests import Request

from harness_host import Host
from harness_host.http._app import MAX_STREAMS, app
from harness_host.http._connection import Connection
from harness_protocol import Tasks, open_tasks
from harness_protocol.errors import ConfigError

_LAST_BYTES_SECONDS = 2  # For the responses that are still on their way once the host has closed.
_WAITING_CONNECTIONS = 4096
_RETRY_SECONDS = 1
# Of the open files, these many go to requests that are not streams, and as many again to the host.
_SPARE_FILES = 1024

log = logging.getLogger("harness_host")


class Server:
    """Listens from the start, and answers during `serving`. `options` are those of `app`."""

    def __init__(
        self, name: str, port: int, token: str, *, max_streams: int = MAX_STREAMS, **options: Any
    ) -> None:
        self._token = token
        max_streams, self._max_connections = _make_room(max_streams)
        self._options = {**options, "max_streams": max_streams}
        self._listener = _listen(name, port)
        self.url = f"http://{_address(*self._listener.getsockname()[:2])}"

    @asynccontextmanager
    async def serving(self, host: Host) -> AsyncIterator[None]:
        """Serve during the block. Close the host inside it, since that is what ends the streams."""
        host._secrets.add(self._token)
        config = uvicorn.Config(
            app(host, authorize=self._authorize, **self._options),
            http="h11",
            ws="none",
            lifespan="off",
            workers=1,
            log_config=None,
            log_level="error",  # Any stranger could fill the log with its warnings.
            access_log=False,
            server_header=False,
        )
        # Its `serve` would take over the signals, and accept a whole crowd at once.
        server = uvicorn.Server(config)
        config.load()
        self._state, self._accepting = server.server_state, anyio.CancelScope()
        connection = partial(Connection, config, self._state, idle={}, limit=self._max_connections)
        async with open_tasks() as tasks:
            tasks.spawn(server.main_loop)  # This keeps the header `Date` current.
            tasks.spawn(self._accept, connection, tasks)
            try:
                yield
            finally:
                await self._finish()

    def stop_listening(self) -> None:
        """Free the port, and close each connection once it has its response."""
        self._accepting.cancel()
        for connection in list(self._state.connections):
            connection.shutdown()

    async def _accept(self, new: Callable[[], Connection], tasks: Tasks) -> None:
        """Accept connections, one in each round of the loop, so that turns go on among a crowd."""
        loop = asyncio.get_running_loop()
        with self._listener, self._accepting:
            while True:
                try:
                    accepted, _ = await loop.sock_accept(self._listener)
                except ConnectionError:
                    continue
                except OSError as error:
                    log.error("cannot accept a connection: %s", error.strerror)
                    await anyio.sleep(_RETRY_SECONDS)
                    continue
                tasks.spawn(loop.connect_accepted_socket, new, accepted)
                await anyio.lowlevel.checkpoint()

    async def _finish(self) -> None:
        state = self._state
        self.stop_listening()
        for _ in ("those that end by themselves", "those that we have cut"):
            with anyio.move_on_after(_LAST_BYTES_SECONDS, shield=True):
                while state.connections or state.tasks:
                    await anyio.sleep(0.005)
            for connection in list(state.connections):
                connection.transport.abort()

    def _authorize(self, request: Request) -> str | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip(" ").encode(), self._token.encode())
        return "" if is_right and scheme.lower() == "bearer" else None


def _make_room(max_streams: int) -> tuple[int, int]:
    """Raise the limit on open files, and return how many streams and connections it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max_streams + 2 * _SPARE_FILES
    files = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        except (ValueError, OSError, OverflowError):  # The kernel has a limit of its own.
            files = soft
    spare = _SPARE_FILES if files == wanted else min(_SPARE_FILES, files // 4)
    if (streams := min(max_streams, files - 2 * spare)) < max_streams:
        log.warning(
            "this process may open only %d files, so it serves %d streams at once and not %d; "
            "raise that limit to %d, as with `ulimit -n`, or lower --max-streams",
            *(files, streams, max_streams, wanted),
        )
    return streams, files - spare


def _listen(name: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(
            address, family=family, backlog=_WAITING_CONNECTIONS, dualstack_ipv6=address[0] == "::"
        )
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {_address(name, port)}: {_cause(error)}") from None
    # Connections inherit this. Without it, a small event waits for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setblocking(False)
    return listener


def _cause(error: OSError | UnicodeError) -> str:
    if isinstance(error, socket.gaierror | UnicodeError):
        return "that name has no address; give one such as 127.0.0.1"
    known = {
        errno.EADDRINUSE: "another program is using that port; stop it, or choose another",
        errno.EADDRNOTAVAIL: "that is not an address of this machine",
        errno.EACCES: "this user may not use that port; choose one from 1024 up",
    }
    return known.get(error.errno or 0, str(error.strerror))


def _address(name: str, port: int) -> str:
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
