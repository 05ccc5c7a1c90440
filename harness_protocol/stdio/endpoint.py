"""What every end of our own protocols shares: typed requests, cancellation and a clean stdio."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from msgspec import Raw

from harness_protocol.errors import HostError
from harness_protocol.stdio.messages import METHODS, CancelParams, Method
from harness_protocol.transport._jsonrpc import METHOD_NOT_FOUND, Peer, RequestId, RpcError, decode

_NULL = Raw(b"null")


class Endpoint(Peer):
    """A JSON-RPC peer whose incoming requests are decoded by the table in `methods`.

    It accepts only the requests that the table lets `other_side` send. It also sends and obeys
    `request/cancel`.
    """

    methods: Mapping[str, Method] = METHODS
    other_side: str

    def parse(self, method: str, params: Raw) -> Any:
        """A request's params as the table's type. Raises `RpcError` or `ProtocolError`."""
        known = self.methods.get(method)
        if known is None or known.sender != self.other_side or known.result is None:
            raise RpcError(METHOD_NOT_FOUND, f"unknown method {method}")
        given = b"{}" if params == _NULL else params  # As many libraries spell "no params".
        return decode(given, known.params, what=f"the {method} request of {self.name}")

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "request/cancel":
            # A cancellation is only advice, and has no reply in which to report that it is
            # malformed.
            with suppress(HostError):
                self.cancel_request(decode(params, CancelParams, what=method).id)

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
