"""Runs a server on stdio until end of input, a closed output, a signal or a protocol error."""

import signal
from collections.abc import AsyncIterator, Callable
from typing import IO, Protocol

import anyio

from harness_host import Host
from harness_host.server._server import Server
from harness_protocol import HostError, Tasks, open_tasks
from harness_protocol.stdio.endpoint import claim_stdio
from harness_protocol.transport._lines import LinePipe

_LOOK_SECONDS = 1.0


class StdioServer(Protocol):
    """A `Peer` that serves a host to one client. Its `aclose` also closes the host."""

    failure: HostError | None
    pipe: LinePipe

    def attach(self, source: IO[bytes], sink: IO[bytes]) -> None: ...
    async def read(self) -> None: ...
    async def aclose(self) -> None: ...


NewServer = Callable[[Host, Tasks], StdioServer]


def serve_stdio(config: str | None = None, *, record: str | None = None) -> int | None:
    """Serve one client, and return the signal that stopped the server, if one did.

    Raises `ConfigError` before anything is read, and `ProtocolError` for a line over the limit.
    """
    return run_on_stdio(lambda: Host(config, record=record), Server)


def run_on_stdio(new_host: Callable[[], Host], new_server: NewServer) -> int | None:
    """Like `serve_stdio`, for any host and any protocol."""
    with claim_stdio() as (source, sink):  # First, since a plugin may print as it loads.
        return anyio.run(_serve, new_host(), new_server, source, sink)


async def _serve(
    host: Host, new_server: NewServer, source: IO[bytes], sink: IO[bytes]
) -> int | None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with host, open_tasks() as tasks:
            server, reading = new_server(host, tasks), anyio.CancelScope()
            received: list[int] = []
            server.attach(source, sink)
            tasks.spawn(_stop_on_signal, signals, received, reading)
            tasks.spawn(_stop_when_deserted, server, reading)
            with reading:
                await server.read()
            broken = server.failure
            await server.aclose()
    if broken is not None:
        raise broken
    return received[0] if received else None


async def _stop_on_signal(
    signals: AsyncIterator[int], received: list[int], reading: anyio.CancelScope
) -> None:
    received.append(await anext(signals))
    reading.cancel()


async def _stop_when_deserted(server: StdioServer, reading: anyio.CancelScope) -> None:
    """Stop reading once the client has closed our output.

    End of input is not enough to detect a dead client, since another process may have inherited
    that pipe and hold it open.
    """
    while not server.pipe.is_deserted:  # Poll, since no event loop waits for a hang-up alone.
        await anyio.sleep(_LOOK_SECONDS)
    reading.cancel()
