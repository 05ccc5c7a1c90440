"""A relay between the harness and its model, which shows the checks what reaches the model."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import anyio
from anyio.abc import SocketAttribute, SocketStream
from msgspec.structs import replace

from harness_protocol._data.attempt import Route
from harness_protocol._kit.tasks import open_tasks

NEEDS_RELAY = "give a `route` whose `baseUrl` is a model at http://127.0.0.1, and have it use that"

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_ENDED = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Relay:
    """Keeps a copy of what is sent to the model. `route` leads through the relay, if any."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self._requests: list[bytearray] = []

    @property
    def is_readable(self) -> bool:
        """Whether the model has had a request since `forget`, and all were plain text."""
        return self.heard("POST /") and not any(
            b"\r\ncontent-encoding:" in sent.lower() or b"\r\nupgrade: websocket" in sent.lower()
            for sent in self._requests
        )

    def heard(self, text: str) -> bool:
        return any(text.encode() in sent for sent in self._requests)

    def forget(self) -> None:
        for sent in self._requests:
            sent.clear()

    async def carry(self, harness: SocketStream, host: str, port: int) -> None:
        self._requests.append(sent := bytearray())
        with suppress(*_ENDED):
            async with harness, await anyio.connect_tcp(host, port) as model, open_tasks() as tasks:
                tasks.spawn(_copy, harness, model, sent)
                await _copy(model, harness, bytearray())


async def _copy(source: SocketStream, sink: SocketStream, kept: bytearray) -> None:
    with suppress(*_ENDED):
        async for data in source:
            kept += data
            await sink.send(data)
    with suppress(*_ENDED):
        await sink.send_eof()


@asynccontextmanager
async def open_relay(route: Route) -> AsyncIterator[Relay]:
    """Stand in front of a model on the loopback interface. Any other route is left as it is."""
    relay = Relay(route)
    try:
        url = urlsplit(route.base_url or "")
        host, port = url.hostname, url.port or 80
    except ValueError:  # What the harness makes of such a URL is its own affair.
        host = None
    if host not in _LOOPBACK or url.scheme != "http" or url.username:
        yield relay
        return
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    ours = f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
    relay.route = replace(route, base_url=url._replace(netloc=ours).geturl())
    async with listener, open_tasks() as tasks:
        tasks.spawn(listener.serve, lambda harness: relay.carry(harness, host, port))
        yield relay
