"""A client's connection to the command's server.

It extends a class that is private to uvicorn, which is why the extra `http` allows only one minor
version of that.
"""

import asyncio
import math

from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from harness_host.http._app import SEND_SECONDS

REQUEST_SECONDS = 10
"""How long a connection may take to send a request's headers."""


class Connection(H11Protocol):
    """A connection that cannot stay open without a request or a reader, as uvicorn's own can.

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
        self._sending: asyncio.TimerHandle | None = None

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
        self._stop_watching()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_sending(math.inf)

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def shutdown(self) -> None:
        if not self.transport.is_closing():
            super().shutdown()

    def _await_request(self) -> None:
        self._stop_waiting()
        self._idle[self] = self.loop.call_later(REQUEST_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _watch_sending(self, unsent_before: float) -> None:
        """Cut a client that takes nothing. A plain close would wait for it to take the rest."""
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._sending = self.loop.call_later(SEND_SECONDS, self._watch_sending, unsent)
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._sending is not None:
            self._sending.cancel()
