"""What every end of our own protocols shares: typed requests, cancellation and a clean stdio."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

from msgspec import Raw

from harness_protocol._kit.tasks import log
from harness_protocol.errors import HostError
from harness_protocol.stdio._fields import Warn, decode_and_warn
from harness_protocol.stdio.messages import METHODS, CancelParams, Method
from harness_protocol.transport._jsonrpc import METHOD_NOT_FOUND, Lane, Peer, RequestId, RpcError

T = TypeVar("T")

_NULL = Raw(b"null")
_MOST_WARNINGS = 100


class Endpoint(Peer):
    """A JSON-RPC peer whose incoming requests are decoded by the table in `methods`.

    It accepts only the requests that the table lets `other_side` send. It also sends and obeys
    `request/cancel`. An unknown field in what it reads gives a warning, by default through `warn`.
    """

    methods: Mapping[str, Method] = METHODS
    other_side: str
    _logged: frozenset[str] = frozenset()
    _untold: tuple[str, ...] = ()

    def warn(self, message: str) -> None:
        """Log a warning that is about no turn, and keep it for the next turn's notices."""
        self.log_once(message)
        if message not in self._untold and len(self._untold) < _MOST_WARNINGS:
            self._untold += (message,)

    def take_warnings(self) -> tuple[str, ...]:
        taken, self._untold = self._untold, ()
        return taken

    def log_once(self, message: str) -> None:
        """Log a warning, unless it was logged before. Nobody may be reading our stderr."""
        if message not in self._logged and len(self._logged) < _MOST_WARNINGS:
            self._logged |= {message}
            log.warning("%s", message)

    async def call(
        self,
        method: str,
        params: object,
        result: type[T],
        *,
        lane: Lane = "normal",
        warn: Warn | None = None,
    ) -> T:
        """Like `request`, but warn of unknown fields in the reply."""
        reply = await self.request(method, params, Raw, lane=lane)
        what = f"the reply of {self.name} to {method}"
        return decode_and_warn(reply, result, what=what, warn=warn or self.warn)

    def parse(self, method: str, params: Raw, warn: Warn | None = None) -> Any:
        """A request's params as the table's type. Raises `RpcError` or `ProtocolError`."""
        known = self.methods.get(method)
        if known is None or known.sender != self.other_side or known.result is None:
            raise RpcError(METHOD_NOT_FOUND, f"unknown method {method}")
        given = b"{}" if params == _NULL else params  # As many libraries spell "no params".
        what = f"the {method} request of {self.name}"
        return decode_and_warn(given, known.params, what=what, warn=warn or self.warn)

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "request/cancel":
            what = f"a {method} of {self.name}"
            try:
                self.cancel_request(
                    decode_and_warn(params, CancelParams, what=what, warn=self.warn).id
                )
            except HostError as error:  # A cancellation is only advice, and has no reply.
                self.warn(error.message)

    def on_abandoned(self, id: RequestId) -> None:
        with suppress(HostError):  # The caller's cancellation must not turn into an error.
            self.notify("request/cancel", CancelParams(id))


@contextmanager
def claim_stdio() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Take stdin and stdout for a wire, as two files that no subprocess inherits.

    For the rest of the process, its stdin is empty and what it prints goes to stderr. That
    includes what it has printed but not yet flushed.
    """
    kept = {descriptor: os.get_blocking(descriptor) for descriptor in (os.dup(0), os.dup(1))}
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()
    sys.stdout = sys.stderr
    source, sink = kept
    try:
        with open(os.dup(source), "rb", 0) as reader, open(os.dup(sink), "wb", 0) as writer:
            yield reader, writer
    finally:
        for descriptor, blocking in kept.items():
            os.set_blocking(descriptor, blocking)  # A terminal shares this flag with its shell.
            os.close(descriptor)
