"""One connection for each endpoint, shared by all sessions."""

from typing import TYPE_CHECKING

import anyio

from harness_protocol import Secrets

if TYPE_CHECKING:
    from harness_embedded._connection import EmbeddedConnection
    from harness_embedded._endpoint import Endpoint


class ConnectionPool:
    """Makes each connection when it is first needed, and keeps it until `aclose`."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._connections: dict[Endpoint, EmbeddedConnection] = {}
        self._building = anyio.Lock()

    async def get(self, endpoint: "Endpoint") -> "EmbeddedConnection":
        if endpoint not in self._connections:
            self._secrets.add(endpoint.key)
            async with self._building:
                if endpoint not in self._connections:
                    # Importing an SDK takes a second or two, which other sessions must not feel.
                    connection = await anyio.to_thread.run_sync(
                        _build, endpoint, abandon_on_cancel=True
                    )
                    self._connections[endpoint] = connection
        return self._connections[endpoint]

    async def aclose(self) -> None:
        with anyio.move_on_after(2, shield=True):
            while self._connections:
                await self._connections.popitem()[1].aclose()


def _build(endpoint: "Endpoint") -> "EmbeddedConnection":
    from harness_embedded._connection import EmbeddedConnection

    return EmbeddedConnection(endpoint)
