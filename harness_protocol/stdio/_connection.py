"""The host's end of Harness Protocol 1: one child, and the attempts that it runs."""

from contextlib import suppress
from functools import partial

import anyio
import msgspec
from msgspec import Raw

from harness_protocol import events
from harness_protocol._about import __version__
from harness_protocol._contract.context import HarnessContext, HarnessSettings
from harness_protocol._contract.harness import HostLink
from harness_protocol._data.attempt import Attempt
from harness_protocol._data.result import AttemptResult
from harness_protocol.errors import (
    ConfigError,
    HandshakeError,
    HostError,
    ProtocolError,
    StalledError,
)
from harness_protocol.stdio import messages as wire
from harness_protocol.stdio._attempt import StdioAttempt, attempt_id_of, read_delta, read_event
from harness_protocol.stdio._fields import decode_and_warn
from harness_protocol.stdio.endpoint import Endpoint
from harness_protocol.transport._connection import Connection
from harness_protocol.transport._jsonrpc import (
    METHOD_NOT_FOUND,
    Envelope,
    RequestId,
    RpcError,
    decode,
)
from harness_protocol.transport._notices import ChildWarnings
from harness_protocol.transport._programs import require_version
from harness_protocol.transport._start import request_at_start

_WAKE_CHECK_SECONDS = 0.05
# For a child that wakes after the end of an attempt to stop it.
_LATE_STOP_SECONDS = 1.0


class StdioConnection(Endpoint, Connection):
    """A connection to one process of a stdio harness, which may run several attempts at once.

    `ignored_interrupt` is set once the process has failed to end an interrupted attempt in time.
    Such an attempt is `abandoned` until the process does end it. The process is killed as soon as
    no other attempt is running on it, or sooner if the abandoned one may be acting.
    """

    other_side = "harness"

    def __init__(self, harness: str, context: HarnessContext, settings: HarnessSettings) -> None:
        super().__init__(harness, settings.command, context=context, settings=settings)
        self.attempts: dict[str, StdioAttempt] = {}
        self.abandoned: dict[RequestId, StdioAttempt] = {}
        self.sessions: dict[str, float] = {}  # When this child last began a turn of each.
        self.ignored_interrupt = False
        self._attempt_ids: dict[RequestId, str] = {}
        self._warnings = ChildWarnings(
            self.name, context.secrets, lambda: [turn.notices for turn in self.attempts.values()]
        )

    @property
    def interrupt_seconds(self) -> float:
        return wire.INTERRUPT_GRACE_SECONDS

    async def handshake(self) -> None:
        self.hello = await _greet(self)

    async def run(self, method: str, attempt: Attempt, host: HostLink) -> AttemptResult:
        """Send an attempt and wait for its result.

        If the wait ends while the harness is still running the attempt, as on cancellation or a
        protocol error, the attempt is interrupted.
        """
        id = self.post(method, wire.RunParams(**msgspec.structs.asdict(attempt)))
        now = anyio.current_time()
        turn = StdioAttempt(attempt, host, harness=self.name, method=method, heard_at=now)
        self.attempts[attempt.id], self._attempt_ids[id] = turn, attempt.id
        try:
            self._warnings.deliver()
            for message in self.take_warnings():
                self._warn_turn(turn, message)
            await self.wait_alive(turn.done, partial(self._ping, attempt.id), lambda: turn.heard_at)
            return turn.result()
        finally:
            interrupted_at = anyio.current_time()
            try:
                if not turn.released.is_set():
                    await self._interrupt(attempt.id, turn)
            finally:
                del self._attempt_ids[id]
                if not turn.released.is_set():
                    self._abandon(id, turn, interrupted_at)
                turn.close()
                if self.ignored_interrupt and not self.attempts:
                    self._kill()
            if self.ignored_interrupt and self.failure is not None:
                await self.aclose()  # The attempt ends only once its processes have.

    def remember(self, session: str) -> None:
        """Note that this child has a session's latest turn, and forget the oldest past the cap."""
        self.sessions.pop(session, None)
        self.sessions[session] = anyio.current_time()
        if len(self.sessions) > self.settings.max_threads:
            del self.sessions[next(iter(self.sessions))]

    def on_reply(self, id: RequestId, message: Envelope) -> None:
        if (attempt_id := self._attempt_ids.get(id)) and (turn := self._release(attempt_id)):
            turn.on_response(message, partial(self._warn_turn, turn))
        elif turn := self.abandoned.pop(id, None):
            turn.released.set()

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "request/cancel":
            super().on_notification(method, params)
            return
        try:
            if method == "turn/event" and (delta := read_delta(params)):
                self._on_event(*delta)
            elif method == "turn/event":
                message = read_event(params, sender=self.name, warn=partial(self._warn_of, params))
                self._on_event(message.attempt_id, message.event)
            elif method in wire.METHODS:
                raise ProtocolError(f"{self.name} sent {method} with no `id`, but it is a request")
            elif turn := self._addressee(params):
                turn.emit(events.Native(method, decode(params, object, what=method)))
        except ProtocolError as error:
            self._blame(params, error)

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        request = self._admit(method, params)
        turn = self.attempts.get(request.attempt_id)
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
        self._warnings.on_noise(line)

    def on_close(self, failure: HostError) -> None:
        for turn in (*self.attempts.values(), *self.abandoned.values()):
            turn.settle(failure)
            turn.released.set()

    def _warn_of(self, params: Raw, message: str) -> None:
        if turn := self._addressee(params):
            self._warn_turn(turn, message)

    def _warn_turn(self, turn: StdioAttempt, message: str) -> None:
        self.log_once(message)  # Most turns have no reader.
        turn.notices.give(events.Notice(message))

    def _on_event(self, attempt_id: str, event: events.HarnessEvent) -> None:
        if turn := self.attempts.get(attempt_id):
            turn.heard_at = self.read_at
            turn.emit(event)
        elif isinstance(event, events.ToolStarted | events.ToolOutput) and any(
            turn.id == attempt_id for turn in self.abandoned.values()
        ):
            self._kill()

    def _admit(self, method: str, params: Raw) -> wire.AttemptParams:
        try:
            if method == "turn/event":
                raise ProtocolError(f"{self.name} sent {method} with an `id`, but it has no reply")
            request: wire.AttemptParams = self.parse(method, params, partial(self._warn_of, params))
        except ProtocolError as error:
            if not (isinstance(error, RpcError) and error.code == METHOD_NOT_FOUND):
                self._blame(params, error)
            elif turn := self._addressee(params):
                refusal = events.Notice(f"refused a request of {self.name}: {error}")
                turn.notices.give(refusal, topic=method)
            raise
        return request

    def _addressee(self, params: Raw) -> StdioAttempt | None:
        """The turn that a message names, or else the only one that it can be about."""
        if (attempt_id := attempt_id_of(params)) is not None:
            return self.attempts.get(attempt_id)
        return next(iter(self.attempts.values())) if len(self.attempts) == 1 else None

    def _blame(self, params: Raw, error: ProtocolError) -> None:
        """End the turn that a broken message names, or every turn if it names none."""
        if (attempt_id := attempt_id_of(params)) is None:
            self.fail(error)
        elif turn := self.attempts.get(attempt_id):
            turn.settle(error)

    async def _ping(self, attempt_id: str) -> None:
        reply = await self.call("ping", wire.Empty(), wire.PingResult, lane="urgent")
        if attempt_id not in reply.running and (turn := self._release(attempt_id)):
            turn.on_lost_end()

    async def _interrupt(self, attempt_id: str, turn: StdioAttempt) -> None:
        turn.stopping = True
        with suppress(HostError), anyio.move_on_after(self.interrupt_seconds, shield=True):
            self.post("turn/interrupt", wire.AttemptParams(attempt_id))
            self._cancel_requests(turn)
            await turn.released.wait()

    def _abandon(self, id: RequestId, turn: StdioAttempt, interrupted_at: float) -> None:
        """Give up on an attempt that the child has not ended in time.

        Its requests are refused from now on, so it can act only through native tools. A child that
        has been silent since the interrupt may only be slow, and will find the interrupt right
        behind the prompt. Killing that child would fail its other turns for nothing.
        """
        self.ignored_interrupt, self.abandoned[id] = True, self.attempts.pop(turn.id)
        can_write = self.hello.contract.native_tools and turn.access != "read-only"
        if turn.runs_a_tool or (can_write and self.read_at > interrupted_at):
            self._kill()
        elif can_write:
            self.tasks.spawn(self._kill_unless_released, turn, interrupted_at)

    async def _kill_unless_released(self, turn: StdioAttempt, interrupted_at: float) -> None:
        while self.read_at <= interrupted_at and not turn.released.is_set():
            await anyio.sleep(_WAKE_CHECK_SECONDS)
        with anyio.move_on_after(_LATE_STOP_SECONDS):
            await turn.released.wait()
            return
        self._kill()

    def _kill(self) -> None:
        self.fail(StalledError(f"{self.name} ignored an interrupt, so it was killed"))

    def _release(self, attempt_id: str) -> StdioAttempt | None:
        """Stop tracking an attempt, so that later messages about it are treated as stale."""
        if turn := self.attempts.pop(attempt_id, None):
            self._cancel_requests(turn)
            turn.released.set()
        return turn

    def _cancel_requests(self, turn: StdioAttempt) -> None:
        for id in turn.open_requests:
            self.cancel_request(id)


def _claims_to_be_message(line: bytes) -> bool:
    try:
        return "jsonrpc" in msgspec.json.decode(line, type=dict[str, Raw])
    except (ValueError, RecursionError):
        return False


class _Versions(msgspec.Struct, rename="camel"):
    """The version fields of the response to `initialize`.

    They are decoded first, since another protocol version may give the rest another shape.
    """

    protocol_version: object = None
    version: object = None


async def _greet(child: StdioConnection) -> wire.InitializeResult:
    """Agree on the protocol version, and refuse a harness that is too old or has no version."""
    host = f"harness-host {__version__} speaks protocol version {wire.PROTOCOL_VERSION}"
    host_state_dir = child.context.host_state_dir
    params = wire.InitializeParams(
        protocol_versions=(wire.PROTOCOL_VERSION,),
        host=wire.Program("harness-host", __version__),
        state_dir=str(child.context.state_dir),
        host_state_dir=None if host_state_dir is None else str(host_state_dir),
        private_files=tuple(map(str, child.context.private_files)),
        config=child.settings.config,
    )
    try:
        reply = await request_at_start(child, "initialize", params, Raw)
    except RpcError as error:
        match error.data:
            case {"kind": "config"} if params.config:
                raise ConfigError(f"{child.name} refused its config: {error}") from None
        raise HandshakeError(f"{child.name} refused initialize ({error}); {host}") from None
    what = f"the response of {child.name} to initialize"
    said = decode(reply, _Versions, what=what)
    if said.protocol_version != wire.PROTOCOL_VERSION:
        chose = "no" if said.protocol_version is None else f"{said.protocol_version!r:.40} as its"
        raise HandshakeError(f"{child.name} gave {chose} `protocolVersion`, but {host}")
    if floor := child.settings.min_version:
        require_version(str(said.version) if said.version else None, floor, program=child.name)
    elif not said.version:
        raise HandshakeError(f"{child.name} reports no `version`; {host}, which requires one")
    hello = decode_and_warn(reply, wire.InitializeResult, what=what, warn=child.warn)
    if hello.contract.turns_per_child < 1:
        raise HandshakeError(f"{what} is malformed: `contract.turnsPerChild` must be at least 1")
    return hello
