"""Server-sent events: the response, and the count of those that are open."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import anyio
import msgspec
from starlette.types import Message, Receive, Send

from harness_host.http._errors import RETRY_SECONDS, HttpError
from harness_protocol import ErrorInfo, Record
from harness_protocol.errors import OverloadedError, RateLimitError

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-store, no-transform"),
    (b"x-accel-buffering", b"no"),  # For nginx.
]
_KEEP_ALIVE = b": keep-alive\n\n"
_PIECE_BYTES = 1 << 16


class StreamError(Record, frozen=True, tag="error"):
    """Why a stream broke off before its turn's end."""

    error: ErrorInfo


class Write(Protocol):
    """Sends one or more whole frames. It waits while the reader is behind."""

    async def __call__(self, frames: bytes, /) -> None: ...


def frame(data: object, *, id: int | None = None, event: str | None = None) -> bytes:
    """One event, with `data` as JSON. Only one with no `event` reaches a browser's `onmessage`."""
    head = ("" if id is None else f"id: {id}\n") + ("" if event is None else f"event: {event}\n")
    return b"%bdata: %b\n\n" % (head.encode(), msgspec.json.encode(data))


def _error_frame(error: ErrorInfo) -> bytes:
    return frame(StreamError(error), event="error")


class EventStream:
    """A route's answer as server-sent events, which `produce` writes.

    `produce` is cancelled if the reader goes. If it raises, as it does once the host has closed,
    the stream ends with the frames that `on_error` makes.
    """

    def __init__(
        self,
        produce: Callable[[Write], Awaitable[None]],
        on_error: Callable[[ErrorInfo], bytes] = _error_frame,
    ) -> None:
        self.produce, self.on_error = produce, on_error


class Streams:
    """Sends an app's streams, and limits how many are open, in all and for each prefix."""

    def __init__(
        self,
        *,
        limit: int,
        limit_per_prefix: int,
        keep_alive_seconds: float,
        send_seconds: float,
        explain: Callable[[Exception], HttpError],
    ) -> None:
        self._limit, self._limit_per_prefix = limit, limit_per_prefix
        self._keep_alive_seconds, self._send_seconds = keep_alive_seconds, send_seconds
        self._explain = explain
        self._by_prefix: Counter[str] = Counter()
        self.count = 0

    @contextmanager
    def slot(self, prefix: str) -> Iterator[None]:
        """Count a stream as open, or raise at once if there is no room for it."""
        if self.count >= self._limit:
            full = f"this server has its limit of {self._limit} open streams"
            raise OverloadedError(full, retry_after_seconds=RETRY_SECONDS)
        if self._by_prefix[prefix] >= self._limit_per_prefix:
            full = f"you have your limit of {self._limit_per_prefix} open streams"
            raise RateLimitError(full, retry_after_seconds=RETRY_SECONDS)
        self.count += 1
        self._by_prefix[prefix] += 1
        try:
            yield
        finally:
            self.count -= 1
            self._by_prefix[prefix] -= 1
            if not self._by_prefix[prefix]:
                del self._by_prefix[prefix]

    async def send(self, stream: EventStream, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as tasks:
            reader = _Reader(send, give_up=tasks.cancel_scope.cancel)
            tasks.start_soon(reader.wait_disconnect, receive)
            await reader.begin()
            tasks.start_soon(reader.watch, self._keep_alive_seconds, self._send_seconds)
            try:
                await stream.produce(reader.write)
            except Exception as error:
                await reader.write(stream.on_error(self._explain(error).info))
            await reader.finish()
            tasks.cancel_scope.cancel()


class _Reader:
    """The connection to one stream's reader. It calls `give_up` if that has gone or is stuck."""

    def __init__(self, send: Send, give_up: Callable[[], None]) -> None:
        self._send, self._give_up = send, give_up
        self._writing = anyio.Lock(fast_acquire=True)
        self._active_at = anyio.current_time()

    async def begin(self) -> None:
        await self._deliver({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self.write(_KEEP_ALIVE)  # Some proxies hold the headers back until there is a body.

    async def write(self, frames: bytes, /) -> None:
        async with self._writing:
            # In pieces, so that a slow reader of a big event can be told from a stuck one.
            for start in range(0, len(frames), _PIECE_BYTES):
                body = frames[start : start + _PIECE_BYTES]
                await self._deliver({"type": "http.response.body", "body": body, "more_body": True})

    async def finish(self) -> None:
        await self._writing.acquire()  # For good, since no keep-alive may follow.
        await self._deliver({"type": "http.response.body", "body": b""})

    async def watch(self, keep_alive_seconds: float, send_seconds: float) -> None:
        """Fill each silence with a comment, and notice a write that never ends.

        One task does both, so that no event pays for a timer of its own.
        """
        while True:
            silence = anyio.current_time() - self._active_at
            limit = send_seconds if self._writing.locked() else keep_alive_seconds
            if silence < limit:
                await anyio.sleep(min(limit - silence, keep_alive_seconds, send_seconds))
                continue
            if self._writing.locked():
                break
            with anyio.move_on_after(send_seconds) as writing:
                await self.write(_KEEP_ALIVE)
            if writing.cancelled_caught:
                break
        self._give_up()

    async def wait_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._give_up()

    async def _deliver(self, message: Message) -> None:
        self._active_at = anyio.current_time()
        try:
            await self._send(message)
        except OSError:  # Some servers report a closed connection in this way.
            self._give_up()
            await anyio.sleep_forever()
