"""JSON-RPC 2.0: the message types, their encoding, and the `Peer` that exchanges them."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal, TypeVar

import anyio
import msgspec
from msgspec import Raw

from harness_protocol._kit.tasks import Tasks, log
from harness_protocol.errors import CrashedError, HostError, InputError, ProtocolError, StalledError
from harness_protocol.transport._lines import LinePipe

T = TypeVar("T")
RequestId = int | str

INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REQUEST_CANCELLED = -32800

Lane = Literal["normal", "urgent", "waiting"]

# Servers have queues of limited length, and some silently drop the requests that do not fit. The
# shortest queue that we know of holds 128.
MAX_IN_FLIGHT = 64
# A short extra wait after a timeout. If our own event loop was blocked, the reply may be waiting
# unread in the pipe.
_LAST_LOOK_SECONDS = 0.05
_LONGEST_INTEGER = 4300  # Python refuses to convert more digits.


class RpcError(ProtocolError):
    """An error response. Raise it while serving a request to send one."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.data = code, data


class Fault(msgspec.Struct, omit_defaults=True):
    """The `error` member of a response."""

    code: int
    message: str = ""
    data: Any = None


_CANCELLED = Fault(REQUEST_CANCELLED, "the request was cancelled")


class Envelope(msgspec.Struct, gc=False):
    """A request (`method` and `id`), a notification (`method`) or a response.

    A response has an `id`, and a `result` or an `error`. The payload stays undecoded until its
    type is known.
    """

    method: str | None = None
    id: RequestId | None = None
    params: Raw = Raw(b"{}")
    result: Raw = Raw()
    error: Fault | None = None


class Dialect:
    """How messages look on the wire. Override it for a program with another envelope."""

    def __init__(self) -> None:
        self.parse = msgspec.json.Decoder(Envelope).decode

    def request(self, id: int, method: str, params: object) -> object:
        return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}

    def notification(self, method: str, params: object) -> object:
        return {"jsonrpc": "2.0", "method": method, "params": params}

    def response(self, id: RequestId, result: object) -> object:
        return {"jsonrpc": "2.0", "id": id, "result": result}

    def error(self, id: RequestId | None, fault: Fault) -> object:
        return {"jsonrpc": "2.0", "id": id, "error": fault}


def encode(message: object) -> bytes:
    try:
        return msgspec.json.encode(message)
    except UnicodeEncodeError:
        raise InputError("the text holds a lone surrogate, so it is not valid Unicode") from None


def decode(payload: Raw | bytes, type: type[T], *, what: str) -> T:
    """Decode a payload, or raise a `ProtocolError` that names `what` and the field."""
    try:
        try:
            return msgspec.json.decode(payload, type=type)
        except msgspec.ValidationError as error:
            if "out of range" not in str(error):
                raise
            return msgspec.json.decode(_mend(bytes(payload)), type=type)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"{what} is malformed: {error}") from None


def _integer(text: str) -> int | str:
    return int(text) if len(text) <= _LONGEST_INTEGER else text


def _fraction(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _mend(line: bytes) -> bytes:
    """Repair a line that failed to decode because of a lone surrogate or a malformed `error`.

    JavaScript programs emit lone surrogates when they cut a string. A malformed `error` is replaced
    with a valid one, so that its request fails instead of waiting for ever. A number that is too
    large for Python, such as 1e400, becomes a string.
    """
    message = json.loads(line, parse_int=_integer, parse_float=_fraction)
    if isinstance(message, dict) and "id" in message and (error := message.get("error")):
        try:
            msgspec.convert(error, Fault)
        except msgspec.ValidationError:
            quoted = f"a malformed `error`: {error!r:.1000}"
            message["error"] = {"code": INTERNAL_ERROR, "message": quoted}
    return json.dumps(message, ensure_ascii=False).encode(errors="replace")


def _tapped(lines: list[bytes], tap: Callable[[bool, bytes], None]) -> Iterator[bytes]:
    """Tap each line only when its turn comes, so that what we send in answer is tapped after it."""
    for line in lines:
        if line:
            tap(False, line)
        yield line


class _Reply:
    """A reply that we wait for. `since` is when its time limit began, or None if it has none."""

    def __init__(self, since: float | None) -> None:
        self.since = since
        self.ready = anyio.Event()
        self.message: Envelope | None = None


class Peer:
    """One end of a JSON-RPC connection, which both sends and serves requests.

    Subclass it, and override the `on_` methods. `on_request` gets its own task for each request.
    The others must not block, since incoming messages are handled one by one, in wire order. `name`
    is what error messages call the other side.
    """

    dialect = Dialect()

    def __init__(self, name: str, tasks: Tasks, *, request_timeout: float = 30) -> None:
        self.name, self.tasks, self.request_timeout = name, tasks, request_timeout
        self.failure: HostError | None = None
        self.read_at = anyio.current_time()
        self.tap: Callable[[bool, bytes], None] | None = None
        self._ids = itertools.count(1)
        self._replies: dict[RequestId, _Reply] = {}
        self._serving: dict[RequestId, anyio.TaskHandle[None]] = {}
        self._slots = anyio.Semaphore(MAX_IN_FLIGHT, fast_acquire=True)

    def sift(self, lines: Iterable[bytes]) -> Iterable[bytes]:
        """The lines that are to be parsed and dispatched, which by default is all of them.

        Override it with a generator to handle a very frequent notification from its bare line, and
        to yield the other lines. Each is dispatched before the generator goes on.
        """
        return lines

    def on_notification(self, method: str, params: Raw) -> None:
        """Handle a notification. An exception ends the connection."""

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        """Return the result, or raise `RpcError`."""
        raise RpcError(METHOD_NOT_FOUND, f"unknown method {method}")

    def on_reply(self, id: RequestId, message: Envelope) -> None:
        """Handle a response that no `request` waits for, such as the one to a `post`."""

    def on_noise(self, line: bytes) -> None:
        """Handle a line that is not a message."""

    def on_abandoned(self, id: RequestId) -> None:
        """Called when the sender of our request `id` is cancelled before the reply arrives."""

    def on_close(self, failure: HostError) -> None:
        """Called once, when the connection ends."""

    def attach(self, source: IO[bytes], sink: IO[bytes]) -> None:
        """Take over two unbuffered files. One task must then run `read`."""
        self.pipe = LinePipe(source, sink, self.tasks)

    async def read(self) -> None:
        """Dispatch messages until end of input, or until one breaks the connection."""
        with self._failing_on_errors():
            await self.pipe.read(self._dispatch)

    @contextmanager
    def _failing_on_errors(self) -> Iterator[None]:
        try:
            yield
        except HostError as error:
            self.fail(ProtocolError(f"{self.name}: {error}"))
        except Exception as error:
            log.exception("handling a message of %s failed", self.name)
            self.fail(CrashedError(f"handling a message of {self.name} failed: {error!r}"))

    def fail(self, failure: HostError) -> None:
        """End the connection: waiting requests raise `failure`, and served ones are cancelled."""
        if self.failure is None:
            self.failure = failure
            for reply in self._replies.values():
                reply.ready.set()
            for task in self._serving.values():
                task.cancel()
            self.on_close(failure)

    def check(self) -> None:
        """Raise the connection's failure, if it has one."""
        if self.failure is not None:
            raise HostError.from_info(self.failure.info)  # A copy: each turn attaches its result.

    def send(self, message: object) -> None:
        line = encode(message)
        if self.tap:
            self.tap(True, line)
        self.pipe.write(line)

    def notify(self, method: str, params: object) -> None:
        self.send(self.dialect.notification(method, params))

    def post(self, method: str, params: object) -> RequestId:
        """Send a request whose response goes to `on_reply`, in order with the other messages."""
        self.check()
        self.send(self.dialect.request(id := next(self._ids), method, params))
        return id

    async def request(
        self, method: str, params: object, result: type[T], *, lane: Lane = "normal"
    ) -> T:
        """Send a request and decode its result.

        A `normal` request has the request timeout and takes a slot under the cap on requests in
        flight. An `urgent` one takes no slot. A `waiting` one has neither slot nor timeout.
        The timeout starts again whenever an earlier request is answered, since a server that works
        through its queue is busy and not stalled.

        Raises `RpcError`, `StalledError` or the connection's failure. If nothing at all was read
        while a request timed out, the connection fails too.
        """
        if lane == "normal":
            async with self._slots:
                answer = await self._exchange(method, params, timed=True)
        else:
            answer = await self._exchange(method, params, timed=lane == "urgent")
        if answer.error is not None:
            raise RpcError(answer.error.code, answer.error.message, answer.error.data)
        return decode(answer.result, result, what=f"the reply of {self.name} to {method}")

    def cancel_request(self, id: RequestId) -> None:
        """Stop serving an incoming request. It is answered with a cancellation error."""
        if task := self._serving.get(id):
            task.cancel()

    async def _exchange(self, method: str, params: object, *, timed: bool) -> Envelope:
        id, sent_at = self.post(method, params), anyio.current_time()
        reply = self._replies[id] = _Reply(sent_at if timed else None)
        try:
            await self._wait_reply(reply)
        except anyio.get_cancelled_exc_class():
            if not reply.ready.is_set():
                self.on_abandoned(id)
            raise
        finally:
            del self._replies[id]
        if reply.message is not None:
            return reply.message
        stall = f"{self.name} did not answer {method} within {self.request_timeout:g} s"
        if self.read_at <= sent_at:
            self.fail(StalledError(stall))
        self.check()
        raise StalledError(stall)

    async def _wait_reply(self, reply: _Reply) -> None:
        while (since := reply.since) is not None:
            for patience in (
                since + self.request_timeout - anyio.current_time(),
                _LAST_LOOK_SECONDS,
            ):
                with anyio.move_on_after(patience):
                    await reply.ready.wait()
                    return
            if reply.since == since:
                return
        await reply.ready.wait()

    def _restart_timeouts_behind(self, answered: _Reply) -> None:
        for reply in reversed(self._replies.values()):
            if reply is answered:
                return
            if reply.since is not None:
                reply.since = self.read_at

    def _dispatch(self, lines: list[bytes]) -> None:
        self.read_at = anyio.current_time()
        if self.failure is not None:
            return
        parse, on_notification = self.dialect.parse, self.on_notification
        for line in self.sift(_tapped(lines, self.tap) if self.tap else lines):
            try:
                message = parse(line)
            except ValueError:
                message = self._salvage(line)
            except RecursionError:
                raise ProtocolError("a message is nested too deeply to decode") from None
            if message.id is None and message.method is not None:
                on_notification(message.method, message.params)
            elif message.id is not None and (message.method or message.result or message.error):
                self._route(message.id, message)
            elif line.strip():
                self.on_noise(line)

    def _salvage(self, line: bytes) -> Envelope:
        try:
            return self.dialect.parse(_mend(line))
        except (ValueError, RecursionError):
            return Envelope()

    def _route(self, id: RequestId, message: Envelope) -> None:
        if message.method is None:
            if (reply := self._replies.get(id)) is None:
                self.on_reply(id, message)
            elif reply.message is None:
                reply.message = message
                reply.ready.set()
                if reply.since is not None:
                    self._restart_timeouts_behind(reply)
        elif id not in self._serving:  # A request sent twice is served once.
            self._serving[id] = self.tasks.spawn(self._serve, id, message.method, message.params)

    async def _serve(self, id: RequestId, method: str, params: Raw) -> None:
        fault: Fault | None = _CANCELLED
        try:
            self.send(self.dialect.response(id, await self.on_request(method, params, id)))
            fault = None
        except RpcError as error:
            fault = Fault(error.code, error.message, error.data)
        except HostError as error:
            code = INVALID_PARAMS if error.kind in ("protocol", "input") else INTERNAL_ERROR
            fault = Fault(code, error.message, error.info)
        except Exception as error:
            log.exception("serving %s for %s failed", method, self.name)
            fault = Fault(INTERNAL_ERROR, f"serving {method} failed: {error!r}")
        finally:
            del self._serving[id]
            if fault is not None:
                self.send(self.dialect.error(id, fault))
