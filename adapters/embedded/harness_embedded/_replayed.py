"""Answering the loop from a recording. Nothing here uses the network or runs a tool."""

import itertools
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
import msgspec
from msgspec import Raw, Struct

from harness_embedded._folders import Refused
from harness_embedded._outside import Outside, Send
from harness_embedded._tools._native import CallContext, NativeResult, NativeTool
from harness_protocol import Approval, HostError
from harness_protocol.errors import ProtocolError
from harness_protocol.transport import Playback, ReplayRules, decode


class EmbeddedRules(ReplayRules):
    cues = ("http", "tool/approval", "tool/run")
    own_ids = ("replyId",)


class _Params(Struct):
    id: int = 0
    status: int = 200
    headers: dict[str, str] = {}
    text: str = ""


class _Failure(Struct):
    type: str
    message: str


class _Message(Struct):
    """The reply to a request if it has an `id`, and else a part of what comes before that."""

    id: int | None = None
    params: _Params = msgspec.field(default_factory=_Params)
    result: Raw = Raw(b"null")
    error: _Failure | None = None


class ReplayedOutside(Outside):
    """Sends each request to the recording, and reads from it what came of that."""

    def __init__(self, harness: str, playback: Playback) -> None:
        self.failure: HostError | None = None
        self._ids = itertools.count(1)
        self._lines: list[bytes] = []
        self._arrived = anyio.Semaphore(0)
        self._write = playback(harness, self)

    def feed(self, line: bytes) -> None:
        self._lines.append(line)
        self._arrived.release()

    async def serve_side(self, request: Any) -> None:
        raise ProtocolError("runtime embedded has no side requests")

    def fail(self, failure: HostError) -> None:
        self.failure = failure  # The replay itself stops the attempt.

    async def send(self, request: httpx2.Request, send: Send) -> httpx2.Response:
        id = self._begin("http", replyId=self.reply_id)
        if (head := await self._next(id)).error:
            raise _http_error(head.error)
        status, headers = head.params.status, head.params.headers
        return httpx2.Response(status, headers=headers, stream=_Body(self, id), request=request)

    async def approval(self, tool: NativeTool, context: CallContext) -> Approval | None:
        reply = await self._next(self._begin("tool/approval"))
        approval: Approval | None = _outcome(reply, Approval | None)
        return approval

    async def run(self, tool: NativeTool, context: CallContext) -> NativeResult:
        id = self._begin("tool/run")
        while (message := await self._next(id)).id is None:
            context.on_output(message.params.text)
        result: NativeResult = _outcome(message, NativeResult)
        return result

    def _begin(self, method: str, **params: str) -> int:
        id = next(self._ids)
        self._write(msgspec.json.encode({"id": id, "method": method, "params": params}))
        return id

    async def _next(self, id: int) -> _Message:
        """The next message about this request. The loop may have left an earlier body unread."""
        while True:
            await self._arrived.acquire()
            message = decode(self._lines.pop(0), _Message, what="a recorded message of embedded")
            if id in (message.id, message.params.id):
                return message


class _Body(httpx2.AsyncByteStream):
    def __init__(self, outside: ReplayedOutside, id: int) -> None:
        self._outside, self._id = outside, id

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (message := await self._outside._next(self._id)).id is None:
            yield message.params.text.encode()
        if message.error:
            raise _http_error(message.error)


def _http_error(failure: _Failure) -> Exception:
    kind = getattr(httpx2, failure.type, None)
    if isinstance(kind, type) and issubclass(kind, httpx2.RequestError):
        return kind(failure.message)
    return OSError(failure.message)


def _outcome(reply: _Message, type: Any) -> Any:
    if reply.error:
        raise (Refused if reply.error.type == Refused.__name__ else OSError)(reply.error.message)
    return decode(reply.result, type, what="a recorded result of embedded")
