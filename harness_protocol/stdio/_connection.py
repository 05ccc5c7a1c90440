"""The host's end of Harness Protocol 1: one child, and the attempts that it runs."""

from contextlib import suppress
from functools import partial

import anyio
import msgspec
from msgspec import Raw

from harness_protocol import events
from harness_protocol._attempt import Attempt
from harness_protocol._connection import Connection
from harness_protocol._context import HarnessContext, HarnessSettings
from harness_protocol._harness import HostLink
from harness_protocol._jsonrpc import METHOD_NOT_FOUND, Envelope, RequestId, RpcError, decode
from harness_protocol._result import AttemptResult
from harness_protocol.errors import HostError, ProtocolError, StalledError
from harness_protocol.stdio import messages as wire
from harness_protocol.stdio._handshake import greet
from harness_protocol.stdio._turn import Turn, attempt_id_of, read_event
from harness_protocol.stdio.endpoint import Endpoint

_QUOTED_CHARACTERS = 200


class StdioConnection(Endpoint, Connection):
    """A harness's process. It is `unruly` once it has ignored an interrupt."""

    other_side = "harness"

    def __init__(self, harness: str, context: HarnessContext, settings: HarnessSettings) -> None:
        super().__init__(harness, settings.command, context=context, settings=settings)
        self.turns: dict[str, Turn] = {}
        self.sessions: dict[str, float] = {}  # When it last began a turn of each.
        self.unruly = False
        self._attempt_ids: dict[RequestId, str] = {}
        self._untold_noise: str | None = None

    async def handshake(self) -> None:
        self.hello = await greet(self)

    async def run(self, method: str, attempt: Attempt, host: HostLink) -> AttemptResult:
        """Follow an attempt to its end. If that is not the harness's response, interrupt it."""
        id = self.post(method, wire.RunParams(**msgspec.structs.asdict(attempt)))
        turn = Turn(host, harness=self.name, method=method, heard_at=anyio.current_time())
        self.turns[attempt.id], self._attempt_ids[id] = turn, attempt.id
        try:
            self._tell_noise()
            await self.wait_alive(turn.done, partial(self._ping, attempt.id), lambda: turn.heard_at)
            return turn.result()
        finally:
            try:
                if not turn.released.is_set():
                    await self._interrupt(attempt.id, turn)
            finally:
                del self._attempt_ids[id]
                self.unruly |= not turn.released.is_set()
                self._release(attempt.id)
                if self.unruly and not self.turns:
                    self.fail(StalledError(f"{self.name} ignored an interrupt"))

    def remember(self, session: str) -> None:
        """Note that this child has a session's latest turn, and forget the oldest past the cap."""
        self.sessions.pop(session, None)
        self.sessions[session] = anyio.current_time()
        if len(self.sessions) > self.settings.max_threads:
            del self.sessions[next(iter(self.sessions))]

    def on_reply(self, id: RequestId, message: Envelope) -> None:
        if (attempt_id := self._attempt_ids.get(id)) and (turn := self._release(attempt_id)):
            turn.on_response(message)

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "request/cancel":
            super().on_notification(method, params)
            return
        try:
            if method == "turn/event":
                self._on_event(read_event(params, sender=self.name))
            elif method in wire.METHODS:
                raise ProtocolError(f"{self.name} sent {method} with no `id`, but it is a request")
            elif turn := self._addressee(params):
                turn.emit(events.Native(method, decode(params, object, what=method)))
        except ProtocolError as error:
            self._blame(params, error)

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        request = self._admit(method, params)
        turn = self.turns.get(request.attempt_id)
        # A thread that was made just as the interrupt arrived is still worth remembering.
        if turn is None or (method != "session/bind" and (turn.stopping or turn.done.is_set())):
            raise RpcError(wire.STALE_ATTEMPT, f"attempt {request.attempt_id} is not running")
        turn.open_requests.add(id)
        try:
            return await turn.serve(method, request)
        finally:
            turn.open_requests.discard(id)
            turn.heard_at = anyio.current_time()

    def on_noise(self, line: bytes) -> None:
        if _claims_to_be_message(line):
            try:
                decode(line, Envelope, what=f"a message of {self.name}")
            except ProtocolError as error:
                self.fail(error)
                return
        if self._untold_noise is None:
            text = self.context.secrets.redact(line.decode(errors="replace"))
            self._untold_noise = text[:_QUOTED_CHARACTERS]
        self._tell_noise()

    def on_close(self, failure: HostError) -> None:
        for turn in self.turns.values():
            turn.settle(failure)
            turn.released.set()

    def _on_event(self, message: wire.EventParams) -> None:
        if turn := self.turns.get(message.attempt_id):
            turn.heard_at = self.read_at
            turn.emit(message.event)

    def _admit(self, method: str, params: Raw) -> wire.AttemptParams:
        try:
            if method == "turn/event":
                raise ProtocolError(f"{self.name} sent {method} with an `id`, but it has no reply")
            request: wire.AttemptParams = self.parse(method, params)
        except ProtocolError as error:
            if not (isinstance(error, RpcError) and error.code == METHOD_NOT_FOUND):
                self._blame(params, error)
            elif turn := self._addressee(params):
                turn.warn_once(method, f"refused a request of {self.name}: {error}")
            raise
        return request

    def _addressee(self, params: Raw) -> Turn | None:
        """The turn that a message names, or else the only one that it can be about."""
        if (attempt_id := attempt_id_of(params)) is not None:
            return self.turns.get(attempt_id)
        return next(iter(self.turns.values())) if len(self.turns) == 1 else None

    def _blame(self, params: Raw, error: ProtocolError) -> None:
        """End the turn that a broken message names, or every turn if it names none."""
        if (attempt_id := attempt_id_of(params)) is None:
            self.fail(error)
        elif turn := self.turns.get(attempt_id):
            turn.settle(error)

    def _tell_noise(self) -> None:
        if self._untold_noise is None or not self.turns:
            return
        # With several turns on the child, the line may be about another session.
        quote = f": {self._untold_noise!r}" if len(self.turns) == 1 else ""
        self._untold_noise = None
        for turn in self.turns.values():
            turn.warn_once("noise", f"skipped output of {self.name} that is not a message{quote}")

    async def _ping(self, attempt_id: str) -> None:
        reply = await self.request("ping", wire.Empty(), wire.PingResult, lane="urgent")
        if attempt_id not in reply.running and (turn := self._release(attempt_id)):
            turn.on_lost_end()

    async def _interrupt(self, attempt_id: str, turn: Turn) -> None:
        turn.stopping = True
        with suppress(HostError), anyio.move_on_after(wire.INTERRUPT_GRACE_SECONDS, shield=True):
            self.post("turn/interrupt", wire.AttemptParams(attempt_id))
            self._cancel_requests(turn)
            await turn.released.wait()

    def _release(self, attempt_id: str) -> Turn | None:
        """From here on, whatever names the attempt is stale."""
        if turn := self.turns.pop(attempt_id, None):
            self._cancel_requests(turn)
            turn.released.set()
        return turn

    def _cancel_requests(self, turn: Turn) -> None:
        for id in turn.open_requests:
            self.cancel_request(id)


def _claims_to_be_message(line: bytes) -> bool:
    try:
        return "jsonrpc" in msgspec.json.decode(line, type=dict[str, Raw])
    except (ValueError, RecursionError):
        return False
