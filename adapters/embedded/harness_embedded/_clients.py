"""One SDK client for each endpoint, shared by all sessions."""

from typing import TYPE_CHECKING

import anyio

from harness_protocol import Secrets

if TYPE_CHECKING:
    from harness_embedded._client import Client
    from harness_embedded._endpoint import Endpoint


class Clients:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._clients: dict[Endpoint, Client] = {}
        self._building = anyio.Lock()

    async def get(self, endpoint: "Endpoint") -> "Client":
        if endpoint not in self._clients:
            self._secrets.add(endpoint.key)
            async with self._building:
                if endpoint not in self._clients:
                    # Importing an SDK takes a second or two, which other sessions must not feel.
                    client = await anyio.to_thread.run_sync(
                        _build, endpoint, abandon_on_cancel=True
                    )
                    self._clients[endpoint] = client
        return self._clients[endpoint]

    async def aclose(self) -> None:
        with anyio.move_on_after(2, shield=True):
            while self._clients:
                await self._clients.popitem()[1].aclose()


def _build(endpoint: "Endpoint") -> "Client":
    from harness_embedded._client import Client

    return Client(endpoint)
