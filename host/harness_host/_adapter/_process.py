"""The life of the adapter's process, which ends when its host does or can no longer be heard."""

import os
import sys
import threading
from typing import IO

import anyio

from harness_host._adapter._server import AdapterServer
from harness_protocol import open_tasks
from harness_protocol.stdio._heartbeat import Heartbeat
from harness_protocol.stdio.endpoint import claim_stdio
from harness_protocol.transport import Watchdog

_EXIT_SECONDS = 2
_FLUSH_SECONDS = 1


def serve_adapter(id: str, config_path: str | None) -> int:
    """Serve until the end of input, and return the exit status."""
    with claim_stdio() as (source, sink):
        process = _Process(source, sink)
        anyio.run(process.serve, id, config_path)
        process.heartbeat.join(_FLUSH_SECONDS)
    return int(process.heartbeat.is_silent)


class _Process:
    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._watchdog = Watchdog()
        self._server: AdapterServer | None = None
        self.heartbeat = Heartbeat(source, sink, on_heard=self._watchdog.renew, on_end=self._on_end)

    async def serve(self, id: str, config_path: str | None) -> None:
        async with open_tasks() as tasks:
            self._server = AdapterServer(id, config_path, tasks, self.heartbeat, self._watchdog)
            with self.heartbeat.sink:
                await self._server.serve(self.heartbeat.source, self.heartbeat.sink)

    def _on_end(self) -> None:
        """A host that closes in good order has had our programs stopped. Any other may be dead.

        This runs in the heartbeat's thread, and must work however busy the event loop is.
        """
        if self._server is None or not self._server.is_launched:
            return
        self._watchdog.renew(Watchdog.now())
        exiting = threading.Timer(_EXIT_SECONDS, os._exit, [1])
        exiting.daemon = True
        exiting.start()
        if self.heartbeat.is_silent:
            print("the host has gone silent, so its turns were stopped", file=sys.stderr)
