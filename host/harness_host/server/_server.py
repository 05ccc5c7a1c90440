"""`Server`, which answers the JSON-RPC requests of the client of `harness-host serve`."""

from collections.abc import Awaitable
from typing import Any

import anyio
import anyio.lowlevel
from msgspec import Raw
from msgspec.structs import asdict

from harness_host import Host, Turn
from harness_host.server import _messages as wire
from harness_host.server._client import Client
from harness_host.server._queries import query
from harness_protocol import HostError, Record, Tasks, TurnResult, __version__
from harness_protocol.deadlines import TURN_STOP_SECONDS
from harness_protocol.errors import AbortedError, ProtocolError
from harness_protocol.stdio.endpoint import Endpoint
from harness_protocol.stdio.messages import SteerResult, choose_version, out_of_order
from harness_protocol.transport import INVALID_REQUEST, Envelope, Fault, RequestId, decode

PARSE_ERROR = -32700


class Server(Endpoint):
    """Answers one client's requests. It names each turn by the id of the request that began it."""

    methods = wire.METHODS
    other_side = "client"

    def __init__(self, host: Host, tasks: Tasks) -> None:
        super().__init__("the client", tasks)
        self._host = host
        self._hello: wire.InitializeParams | None = None
        self._turns: dict[RequestId, Turn] = {}
        self._unanswered: set[anyio.Event] = set()

    async def aclose(self) -> None:
        """Interrupt the turns, wait a bounded time for open requests to be answered, and close."""
        await anyio.lowlevel.checkpoint()  # Let the tasks of the last requests start.
        for turn in self._turns.values():
            self.tasks.spawn(turn.interrupt)
        with anyio.move_on_after(TURN_STOP_SECONDS):
            for answered in list(self._unanswered):
                await answered.wait()
            await self.pipe.drain()
        self.fail(AbortedError("the server has stopped"))
        self.pipe.close_sink()

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        self._unanswered.add(answered := anyio.Event())
        try:
            warnings: list[str] = []
            request = self.parse(method, params, warnings.append)
            if (self._hello is None) != (method == "initialize"):
                raise out_of_order(method)
            for message in warnings:
                self.warn(message)
            result = await self._answer(method, request, id)
            # A member of the result, since a client may take the next line for its response.
            return result.to_dict() | {"warnings": warnings} if warnings else result
        finally:
            self._unanswered.remove(answered)
            answered.set()

    def on_notification(self, method: str, params: Raw) -> None:
        if method in self.methods and self.methods[method].result is not None:
            self.send(self.dialect.error(None, Fault(INVALID_REQUEST, f"{method} needs an `id`")))
        super().on_notification(method, params)

    def on_noise(self, line: bytes) -> None:
        if complaint := _complaint(line):
            self.send(self.dialect.error(None, complaint))

    async def _answer(self, method: str, params: Any, id: RequestId) -> Record:
        match method:
            case "initialize":
                return self._initialize(params)
            case "ping":
                return wire.Running(list(self._turns))
            case "turn/run":
                return await _failure_as_result(self._run(params, id))
            case "session/compact":
                session = self._host.session(params.session)
                return await _failure_as_result(session.compact(Client(self, id).tell))
            case "turn/steer":
                turn = self._turns.get(params.request_id)
                return SteerResult(turn is not None and await turn.steer(params.text))
            case "turn/interrupt":
                if turn := self._turns.get(params.request_id):
                    await turn.interrupt()
                return wire.Found(turn is not None)
        return await query(self._host, method, params)

    def _initialize(self, params: wire.InitializeParams) -> wire.InitializeResult:
        chosen = choose_version(params.protocol_versions, speaker=f"harness-host {__version__}")
        self._hello = params
        return wire.InitializeResult(
            protocol_version=chosen, name="harness-host", version=__version__
        )

    async def _run(self, params: wire.RunParams, id: RequestId) -> TurnResult:
        assert self._hello is not None
        client, options = Client(self, id), asdict(params)
        prompt, key = options.pop("prompt"), options.pop("session")
        own = {tool.name for tool in params.tools}
        shared = (tool for tool in self._hello.tools if tool.name not in own)
        options |= {
            "output": options.pop("output_schema"),
            "tools": client.tools((*shared, *params.tools)),
            "approve": client.approve if self._hello.approvals else None,
            "ask": client.ask if self._hello.questions else None,
        }
        place = self._host if key is None else self._host.session(key)
        async with place.stream(prompt, **options) as turn:
            self._turns[id] = turn
            try:
                async for event in turn:
                    await client.tell(event)
            finally:
                del self._turns[id]
        return turn.result


async def _failure_as_result(turn: Awaitable[TurnResult]) -> TurnResult:
    try:
        return await turn
    except HostError as error:
        if error.result is None:
            raise
        return error.result


def _complaint(line: bytes) -> Fault | None:
    """The error to send for a line that is not a message.

    It is None if the line is itself an error response, since answering that could loop for ever.
    """
    try:
        decode(line, Raw, what="a line")
    except ProtocolError as error:
        return Fault(PARSE_ERROR, error.message)
    try:
        message = decode(line, Envelope, what="a message")
    except ProtocolError as error:
        return Fault(INVALID_REQUEST, error.message)
    needs = "a message needs a `method`, or an `id` with a `result` or an `error`"
    return None if message.error else Fault(INVALID_REQUEST, needs)
