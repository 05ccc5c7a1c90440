"""`Server`, which answers the JSON-RPC requests of the client of `harness-host serve`."""

from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel
from msgspec import Raw
from msgspec.structs import asdict

from harness_host import Host, Turn
from harness_host._api.turn import OwnTurn
from harness_host.server import _messages as wire
from harness_host.server._client import Client, WorkerClient
from harness_host.server._queries import failure_as_result, follow, query, turn_options
from harness_protocol import Record, Tasks, TurnResult, __version__
from harness_protocol.deadlines import CALL_STOP_SECONDS, TURN_STOP_SECONDS
from harness_protocol.errors import AbortedError, ProtocolError
from harness_protocol.stdio.endpoint import Endpoint
from harness_protocol.stdio.messages import Empty, SteerResult, choose_version, out_of_order
from harness_protocol.transport import INVALID_REQUEST, Envelope, Fault, RequestId, decode

PARSE_ERROR = -32700


class _Run:
    """An open `turn/run`. One with an idempotency key has no turn until the store has answered."""

    def __init__(self) -> None:
        self.turn: Turn | None = None
        self.settled = anyio.Event()

    async def wait_turn(self) -> Turn | None:
        """None if the turn was refused."""
        if self.turn is None:
            await self.settled.wait()
        return self.turn


class Server(Endpoint):
    """Answers one client's requests. Those that need no connection are passed on to `query`."""

    methods = wire.METHODS
    other_side = "client"

    def __init__(self, host: Host, tasks: Tasks) -> None:
        super().__init__("the client", tasks)
        self._host = host
        self._hello: wire.InitializeParams | None = None
        self._runs: dict[RequestId, _Run] = {}
        self._workers: set[anyio.CancelScope] = set()
        self._unanswered: set[anyio.Event] = set()
        self._holding_host: dict[RequestId, anyio.Event] = {}
        self._is_closing = False

    async def aclose(self) -> None:
        """Interrupt the client's own turns, close the host, and end the connection.

        The open requests get a bounded time to be answered. The connection ends last, since its end
        would fail what submitted turns have asked of the client.
        """
        await anyio.lowlevel.checkpoint()  # Let the tasks of the last requests start.
        self._is_closing, deadline = True, anyio.current_time() + TURN_STOP_SECONDS
        for worker in self._workers:
            worker.cancel()
        for id, run in self._runs.items():
            self.tasks.spawn(self._abandon, id, run)
        with anyio.CancelScope(deadline=deadline):
            for released in list(self._holding_host.values()):
                await released.wait()
        await self._host.aclose()
        with anyio.CancelScope(deadline=max(deadline, anyio.current_time() + CALL_STOP_SECONDS)):
            for answered in list(self._unanswered):
                await answered.wait()
            await self.pipe.drain()
        self.fail(AbortedError("the server has stopped"))
        self.pipe.close_sink()

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        self._unanswered.add(answered := anyio.Event())
        self._holding_host[id] = anyio.Event()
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
        except RuntimeError as error:
            if not self._is_closing:
                raise
            raise AbortedError(f"the server is stopping, so {method} failed: {error}") from None
        finally:
            self._release_host(id)
            self._unanswered.remove(answered)
            answered.set()

    def on_notification(self, method: str, params: Raw) -> None:
        if method in self.methods and self.methods[method].result is not None:
            self.send(self.dialect.error(None, Fault(INVALID_REQUEST, f"{method} needs an `id`")))
        super().on_notification(method, params)

    def on_noise(self, line: bytes) -> None:
        if complaint := complaint_about(line):
            self.send(self.dialect.error(None, complaint))

    async def _answer(self, method: str, params: Any, id: RequestId) -> Record:
        match method:
            case "initialize":
                return self._initialize(params)
            case "ping":
                return wire.Running(list(self._runs))
            case "turn/run":
                return await failure_as_result(self._run(params, id))
            case "session/compact":
                return await failure_as_result(self._compact(params, id))
            case "turn/steer" if params.turn_id is None:
                turn = await self._turn_of(params.request_id)
                return SteerResult(turn is not None and await turn.steer(params.text))
            case "turn/interrupt" if params.turn_id is None:
                if turn := await self._turn_of(params.request_id):
                    await turn.interrupt()
                return wire.Found(turn is not None)
            case "turn/events":
                await self._release_host_unless_ended(id, await self._host.turn(params.turn_id))
                return await follow(self._host, params, Client(self, id).tell)
            case "turn/wait":
                await self._release_host_unless_ended(id, await self._host.turn(params.turn_id))
            case "worker/run":
                return await self._work(params, id)
            case "host/drain":
                self._is_closing = True
                self._release_host(id)
        return await query(self._host, method, params)

    def _initialize(self, params: wire.InitializeParams) -> wire.InitializeResult:
        chosen = choose_version(params.protocol_versions, speaker=f"harness-host {__version__}")
        self._hello = params
        return wire.InitializeResult(
            protocol_version=chosen, name="harness-host", version=__version__
        )

    async def _run(self, params: wire.RunParams, id: RequestId) -> TurnResult:
        assert self._hello is not None
        client = Client(self, id, self.take_warnings())
        options: dict[str, Any] = {
            **turn_options(params),
            **client.handlers(self._hello, params.tools),
        }
        place = self._host if params.session is None else self._host.session(params.session)
        run = self._runs[id] = _Run()
        try:
            async with place.stream(params.prompt, **options) as turn:
                run.turn = turn
                run.settled.set()
                async for event in turn:
                    await client.tell(event)
            return turn.result
        finally:
            run.settled.set()
            del self._runs[id]

    async def _compact(self, params: wire.SessionParams, id: RequestId) -> TurnResult:
        assert self._hello is not None
        client = Client(self, id, self.take_warnings())
        session = self._host.session(params.session, credentials=client.credentials(self._hello))
        return await session.compact(client.tell)

    async def _work(self, params: wire.WorkParams, id: RequestId) -> Empty:
        assert self._hello is not None
        options: dict[str, Any] = {
            **asdict(params),
            **WorkerClient(self, id).handlers(self._hello, params.tools),
        }
        self._release_host(id)
        with anyio.CancelScope() as worker:
            self._workers.add(worker)
            try:
                await self._host.work(**options)
            finally:
                self._workers.remove(worker)
        return Empty()

    async def _turn_of(self, id: RequestId) -> Turn | None:
        return await run.wait_turn() if (run := self._runs.get(id)) else None

    async def _abandon(self, id: RequestId, run: _Run) -> None:
        """Interrupt a `turn/run`, unless its idempotency key made it a reader of another's turn."""
        if isinstance(turn := await run.wait_turn(), OwnTurn):
            await turn.interrupt()
        elif turn is not None:
            with suppress(RuntimeError):  # The host has closed, so nothing holds it.
                await self._release_host_unless_ended(id, turn)

    async def _release_host_unless_ended(self, id: RequestId, turn: Turn) -> None:
        if await turn.state() != "ended":
            self._release_host(id)

    def _release_host(self, id: RequestId) -> None:
        """Let the host close before this request has its answer, which may be days away."""
        if released := self._holding_host.pop(id, None):
            released.set()


def complaint_about(line: bytes) -> Fault | None:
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
