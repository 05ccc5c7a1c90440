"""The time limit for a program's start, which grows with the machine's load."""

import os
from typing import TypeVar

import anyio

from harness_protocol.errors import StalledError
from harness_protocol.transport._jsonrpc import Peer

T = TypeVar("T")

_MOST_TIMEOUTS = 10
_LAST_LOOK_SECONDS = 0.05


async def request_at_start(peer: Peer, method: str, params: object, result: type[T]) -> T:
    """Like `Peer.request`, for a request that a program answers only once it has started.

    A start needs seconds of processor time, and takes as many times longer as there are processes
    waiting for each core. So the request timeout is multiplied by that number, up to ten.
    """
    with anyio.CancelScope() as waiting:
        timer = peer.tasks.spawn(_expire, waiting, peer.request_timeout)
        try:
            return await peer.request(method, params, result, lane="waiting")
        finally:
            timer.cancel()
    stall = f"{peer.name} did not answer {method} within {peer.request_timeout:g} s"
    peer.fail(StalledError(stall))
    raise StalledError(stall)


async def _expire(waiting: anyio.CancelScope, timeout: float) -> None:
    timeouts = 0
    while timeouts < min(max(1, os.getloadavg()[0] / (os.cpu_count() or 1)), _MOST_TIMEOUTS):
        await anyio.sleep(timeout)
        timeouts += 1
    await anyio.sleep(_LAST_LOOK_SECONDS)  # If our own loop was held up, the reply may be unread.
    waiting.cancel()
