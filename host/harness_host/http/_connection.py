"""A client's connection to the command's server."""

import asyncio

from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

REQUEST_SECONDS = 10
"""How long a connection may take to send a request's headers."""


class Connection(H11Protocol):
    """A connection that cannot stay open without a request, as uvicorn's own can.

    `idle` has those that wait for a request, oldest first, with their timers. Past the `limit` the
    oldest is closed, so that they can neither lock a client out nor use up the host's open files.
    """

    def __init__(
        self,
        config: Config,
        state: ServerState,
        *,
        idle: "dict[Connection, asyncio.TimerHandle]",
        limit: int,
    ) -> None:
        super().__init__(config, state, {})
        self._idle, self._limit = idle, limit

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()
        if len(self.connections) > self._limit:
            oldest = next(iter(self._idle))
            oldest._stop_waiting()
            oldest.transport.abort()

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_waiting()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if not self.transport.is_closing():
            super().shutdown()

    def _await_request(self) -> None:
        self._stop_waiting()
        self._idle[self] = self.loop.call_later(REQUEST_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()
