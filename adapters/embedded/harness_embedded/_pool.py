"""One connection for each provider, shared by all sessions, and one more for its tenants."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import anyio

from harness_protocol import Secrets, delay_forks, run_in_thread

if TYPE_CHECKING:
    from harness_embedded._connection import EmbeddedConnection
    from harness_embedded._endpoint import Endpoint, Server

_CLOSE_SECONDS = 2

Slot = tuple[str, str, bool]


class ConnectionPool:
    """Makes each connection when it is first needed, and again when its server has changed.

    The attempts that use a replaced connection keep it. It is closed when the last of them ends.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._current: dict[Slot, EmbeddedConnection] = {}
        self._users: Counter[EmbeddedConnection] = Counter()
        self._building = anyio.Lock()

    @asynccontextmanager
    async def lease(
        self, provider: str, endpoint: "Endpoint"
    ) -> AsyncIterator["EmbeddedConnection"]:
        server = endpoint.server
        if not server.for_tenants:  # The host masks a tenant's key, and knows when to forget it.
            self._secrets.add(endpoint.key)
            self._secrets.add_named(endpoint.headers)
        slot = provider, server.api.path, server.for_tenants
        if not self._holds(slot, server):
            await self._connect(slot, server)
        connection = self._current[slot]
        self._users[connection] += 1
        try:
            yield connection
        finally:
            self._users[connection] -= 1
            await self._close_unused()

    async def aclose(self) -> None:
        self._current.clear()
        await self._close_unused()

    def _holds(self, slot: Slot, server: "Server") -> bool:
        return slot in self._current and self._current[slot].server == server

    async def _connect(self, slot: Slot, server: "Server") -> None:
        async with self._building:
            if not self._holds(slot, server):
                # Importing an SDK takes a second or two, which other sessions must not feel.
                built = await run_in_thread(_build, server, abandon_on_cancel=True)
                self._current[slot], self._users[built] = built, 0

    async def _close_unused(self) -> None:
        kept = self._current.values()
        unused = [each for each, users in self._users.items() if not users and each not in kept]
        for connection in unused:
            del self._users[connection]
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
            for connection in unused:
                await connection.aclose()


@delay_forks()  # A fork would be left with a half-imported SDK.
def _build(server: "Server") -> "EmbeddedConnection":
    from harness_embedded._connection import EmbeddedConnection

    return EmbeddedConnection(server)
