"""Recording the loop's HTTP exchanges and native tool calls, in the form that `_outside` shows."""

import codecs
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import httpx2
import msgspec

from harness_embedded._folders import Refused
from harness_embedded._outside import Outside, Send
from harness_embedded._tools._native import CallContext, NativeResult, NativeTool
from harness_protocol import Approval, HarnessContext, Secrets, plain_json, plain_text
from harness_protocol.errors import CrashedError
from harness_protocol.transport import Wiretap

# These are all that the loop reads. Any other header may hold a cookie or name an account.
_HEADERS = ("content-type", "openai-model", "retry-after", "retry-after-ms", "x-should-retry")
_FAILURES = (httpx2.RequestError, Refused, OSError, ValueError, CrashedError)


class RecordedOutside(Outside):
    """Leaves out a request's headers and the query of its URL, since a key can be in either."""

    def __init__(self, harness: str, context: HarnessContext) -> None:
        self._tap, self._secrets = Wiretap(harness, context), context.secrets
        self._ids = itertools.count(1)

    async def send(self, request: httpx2.Request, send: Send) -> httpx2.Response:
        sent = msgspec.Raw(request.content)
        exchange = self._begin("http", replyId=self.reply_id, path=request.url.path, body=sent)
        with exchange.failing():
            response = await send()
        headers = {name: response.headers[name] for name in _HEADERS if name in response.headers}
        exchange.tell("http/head", status=response.status_code, headers=headers)
        body = _Body(response, exchange, self._secrets)
        plain = [(k, v) for k, v in response.headers.raw if k.lower() != b"content-encoding"]
        return httpx2.Response(response.status_code, headers=plain, stream=body, request=request)

    async def approval(self, tool: NativeTool, context: CallContext) -> Approval | None:
        exchange = self._begin("tool/approval", name=tool.name)
        with exchange.failing():
            approval = await super().approval(tool, context)
        exchange.end(approval)
        return approval

    async def run(self, tool: NativeTool, context: CallContext) -> NativeResult:
        exchange = self._begin("tool/run", name=tool.name)
        output = _Pieces(partial(exchange.tell, "tool/output"), self._secrets)

        def on_output(text: str) -> None:
            output.add(text)
            context.on_output(text)

        with exchange.failing(), output.flushing():
            result = await super().run(tool, replace(context, on_output=on_output))
        exchange.end(result)
        return result

    def _begin(self, method: str, **params: object) -> "_Exchange":
        id = next(self._ids)
        self._tap.line(True, msgspec.json.encode({"id": id, "method": method, "params": params}))
        return _Exchange(id, self._tap)


class _Exchange:
    """Writes what comes of one request."""

    def __init__(self, id: int, tap: Wiretap) -> None:
        self._id, self._tap = id, tap

    def tell(self, method: str, **params: object) -> None:
        self._write({"method": method, "params": {"id": self._id, **params}})

    def end(self, result: object) -> None:
        self._write({"id": self._id, "result": result})

    @contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            said = {"type": type(error).__name__, "message": plain_text(error)}
            self._write({"id": self._id, "error": said})
            raise

    def _write(self, message: object) -> None:
        self._tap.line(False, msgspec.json.encode(plain_json(msgspec.to_builtins(message))))


class _Pieces:
    """Writes a text piece by piece. It holds back what may be the first part of a secret."""

    def __init__(self, write: Callable[..., None], secrets: Secrets) -> None:
        self._write, self._secrets, self._held = write, secrets, ""

    def add(self, piece: str) -> None:
        text = self._secrets.redact(self._held + piece)
        end = len(text) - self._secrets.unfinished(text)
        self._held = text[end:]
        if end:
            self._write(text=text[:end])

    @contextmanager
    def flushing(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._held:
                self._write(text=self._held)


class _Body(httpx2.AsyncByteStream):
    """A response's body, uncompressed, which is recorded as it is read."""

    def __init__(self, response: httpx2.Response, exchange: _Exchange, secrets: Secrets) -> None:
        self._response, self._exchange = response, exchange
        self._text = _Pieces(partial(exchange.tell, "http/data"), secrets)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        with self._exchange.failing(), self._text.flushing():
            async for data in self._response.aiter_bytes():
                self._text.add(decode(data))
                yield data
        self._exchange.end(None)

    async def aclose(self) -> None:
        await self._response.aclose()
