"""One connection for each provider, shared by all sessions."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import anyio

from harness_protocol import Secrets, delay_forks, run_in_thread

if TYPE_CHECKING:
    from harness_embedded._connection import EmbeddedConnection
    from harness_embedded._endpoint import Endpoint

_CLOSE_SECONDS = 2


class ConnectionPool:
    """Makes each connection when it is first needed, and again when its endpoint has changed.

    The attempts that use a replaced connection keep it. It is closed when the last of them ends.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._current: dict[tuple[str, str], EmbeddedConnection] = {}
        self._users: Counter[EmbeddedConnection] = Counter()
        self._building = anyio.Lock()

    @asynccontextmanager
    async def lease(
        self, provider: str, endpoint: "Endpoint"
    ) -> AsyncIterator["EmbeddedConnection"]:
        slot = provider, endpoint.api.path
        if not self._holds(slot, endpoint):
            await self._connect(slot, endpoint)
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

    def _holds(self, slot: tuple[str, str], endpoint: "Endpoint") -> bool:
        return slot in self._current and self._current[slot].endpoint == endpoint

    async def _connect(self, slot: tuple[str, str], endpoint: "Endpoint") -> None:
        self._secrets.add(endpoint.key)
        self._secrets.add_named(endpoint.headers)
        async with self._building:
            if not self._holds(slot, endpoint):
                # Importing an SDK takes a second or two, which other sessions must not feel.
                built = await run_in_thread(_build, endpoint, abandon_on_cancel=True)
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
def _build(endpoint: "Endpoint") -> "EmbeddedConnection":
    from harness_embedded._connection import EmbeddedConnection

    return EmbeddedConnection(endpoint)
