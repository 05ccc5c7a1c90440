"""One run of a launcher, with `harness-host adapter` at its far end."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

import anyio
import msgspec
from msgspec import Raw
from msgspec.structs import replace

from harness_host._launcher import messages as wire
from harness_host._launcher._command import advice, command_line, short_name, variables
from harness_host.telemetry._notes import current_attempt
from harness_protocol import (
    Attempt,
    AttemptResult,
    ErrorInfo,
    HarnessContext,
    HarnessSettings,
    HostLink,
    Waits,
    __version__,
)
from harness_protocol.deadlines import SLOW_STOP_SECONDS
from harness_protocol.errors import CrashedError, HandshakeError, HostError, StalledError
from harness_protocol.stdio._connection import StdioConnection
from harness_protocol.stdio._heartbeat import BEATS_PER_SILENCE, Heartbeat
from harness_protocol.stdio.messages import AttemptParams, Empty
from harness_protocol.transport import (
    Child,
    RequestId,
    RpcError,
    Watchdog,
    Wiretap,
    decode,
    request_at_start,
)

T = TypeVar("T")

_CLOSE_SECONDS = 10
_QUOTED_CHARACTERS = 1000
# The far side's machine has no part in the other kinds, such as a provider's rate limit.
_OF_A_MACHINE = frozenset(
    "auth config crashed handshake input protocol selection stalled storage".split()  # noqa: SIM905
)


class LauncherConnection(StdioConnection):
    """A stdio harness at the far end of a link that may be slow, or go silent.

    One connection carries all the attempts of a harness, since the adapter over there keeps
    sessions and tenants apart as it would here. No request has a time limit: the heartbeat finds a
    dead link, and the far side limits its own program's requests.
    """

    methods = wire.METHODS

    def __init__(
        self,
        id: str,
        context: HarnessContext,
        settings: HarnessSettings,
        configure: wire.Configure,
        on_runtime: Callable[[wire.Runtime], None],
    ) -> None:
        command = command_line(settings.launcher, id)
        own = replace(settings, command=command, env=variables(), config={}, min_version=None)
        # A recording gets the wire of the far side's program, so that it replays with no launcher.
        super().__init__(id, replace(context, tap=None, note=None), own)
        self.launcher = short_name(settings.launcher)
        self.name = f"the launcher of {id} ({self.launcher})"
        self.machine: str | None = None
        self._configure, self._on_runtime = configure, on_runtime
        self._new_wiretap = partial(Wiretap, id, context)
        self._wiretaps: dict[int, Wiretap] = {}
        self._waits: dict[str, Waits] = {}
        self._banner = ""
        self._is_stopped = False

    @property
    def interrupt_seconds(self) -> float:
        return SLOW_STOP_SECONDS + 1  # The adapter gets as long as it would in this process.

    def attach(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._heartbeat = Heartbeat(source, sink)
        self._heartbeat.beat(self.settings.silence_seconds, self.context.watchdog)
        super().attach(self._heartbeat.source, self._heartbeat.sink)

    async def handshake(self) -> None:
        """No setting is sent until the far side has shown itself to be this release."""
        silence = self.settings.silence_seconds
        ours = wire.Hello(__version__, silence_seconds=silence)
        try:
            theirs = await request_at_start(self, "launcher/hello", ours, wire.Hello)
        except StalledError as error:
            raise StalledError(self._with_output(error.message, status=None)) from None
        if theirs.version != __version__:
            raise HandshakeError(
                f"{self.name} reached harness-host {theirs.version:.40}, but this host is "
                f"{__version__}; install the same release on both sides"
            )
        self.machine = theirs.machine
        self._heartbeat.listen(silence, echo=True)
        await self.ask("launcher/configure", self._configure, Empty)
        await super().handshake()

    async def ask(self, method: str, params: object, result: type[T]) -> T:
        """Send a request. If the far side fails, the error keeps its kind, and names that side."""
        try:
            return await self.request(method, params, result, lane="waiting")
        except RpcError as error:
            info = CrashedError(error.message).info
            with suppress(msgspec.ValidationError):
                info = msgspec.convert(error.data, ErrorInfo)
            raise HostError.from_info(self._placed(info)) from None

    def tell(self, method: str, params: object) -> None:
        """Send a request whose reply is of no use, unless the link is gone."""
        if self.failure is None:
            self.post(method, params)

    async def run(self, method: str, attempt: Attempt, host: HostLink) -> AttemptResult:
        waits = self._waits[attempt.id] = Waits.current()

        def tell_waits(_: int) -> None:
            state = wire.Waiting(attempt.id, waits.is_aside, waits.give_way is not None)
            self.tell("launcher/waiting", state)

        has_result = False
        try:
            with waits.watching(tell_waits):
                result = await super().run(method, attempt, host)
            has_result = True
            return replace(result, error=result.error and self._placed(result.error))
        finally:
            del self._waits[attempt.id]
            await self._wait_abandoned(attempt.id)
            if self.failure is not None and not has_result:
                await self._outwait_far_side()

    async def aclose(self) -> None:
        """Have the far side stop its programs first, since a launcher that ends may not wait."""
        try:
            if self.failure is None:
                with suppress(HostError), anyio.move_on_after(_CLOSE_SECONDS, shield=True):
                    await self.ask("launcher/close", Empty(), Empty)
                    self._is_stopped = True
        finally:
            await super().aclose()

    def on_notification(self, method: str, params: Raw) -> None:
        if not method.startswith("launcher/"):
            super().on_notification(method, params)
            return
        message: Any = decode(params, wire.METHODS[method].params, what=f"{method} of {self.name}")
        match message:
            case wire.Runtime():
                self._on_runtime(message)
            case wire.Line():
                token = current_attempt.set(message.attempt_id)
                self._wiretap_of(message.child).line(message.is_sent, message.text.encode())
                current_attempt.reset(token)
            case wire.Noted():
                self._wiretap_of(message.note.child).add(message.note)
            case AttemptParams() if waits := self._waits.get(message.attempt_id):
                if method == "launcher/stoppedEarly":
                    waits.was_stopped_early = waits.is_stopping
                elif waits.give_way is not None:
                    waits.give_way()

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        if method == "launcher/hello":
            problem = f"{self.name} echoes its input, as a terminal does"
            self.fail(HandshakeError(f"{problem}; take -t out of the launcher"))
        return await super().on_request(method, params, id)

    def on_noise(self, line: bytes) -> None:
        if self.machine is not None:
            super().on_noise(line)
        else:  # A login's greeting does no harm, but it may say why the login then failed.
            self._banner = f"{self._banner}\n{line.decode(errors='replace')}"[-_QUOTED_CHARACTERS:]

    async def _ping(self, attempt_id: str) -> None:
        """The far side's adapter probes its own program, and always ends its attempts."""

    async def _wait_abandoned(self, attempt_id: str) -> None:
        """An interrupt with no answer may be stuck in the link. Wait until we know that."""
        for turn in [each for each in self.abandoned.values() if each.id == attempt_id]:
            with anyio.move_on_after(self.settings.silence_seconds + 1, shield=True):
                await turn.released.wait()  # The link's failure sets this too.

    async def _outwait_far_side(self) -> None:
        """Wait until the far side must have stopped, so that nothing acts after its turn's end."""
        silence = self.settings.silence_seconds
        spare = max(silence / BEATS_PER_SILENCE, 1)  # For the last byte's way, and for the killing.
        with anyio.CancelScope(shield=True):
            if not self._is_stopped:
                left = self._heartbeat.sent_at + silence + spare - Watchdog.now()
                await anyio.sleep(max(left, 0))

    def _crash(self, child: Child) -> HostError:
        if self._heartbeat.is_silent:
            return StalledError(
                f"{self.name} was silent for {self.settings.silence_seconds:g} s, so the link was "
                "given up; the far side stops its programs by itself"
            )
        crash = super()._crash(child)
        if self.machine is not None:
            return crash
        return CrashedError(self._with_output(crash.message, status=child.status))

    def _with_output(self, problem: str, *, status: int | None) -> str:
        """Describe a launcher that never got as far as the adapter."""
        stderr = self._child.stderr_tail if self._child else ""
        parts = [problem]
        if stderr and "its stderr ends" not in problem:
            parts.append(f"its stderr ends:\n{stderr}")
        if self._banner:
            parts.append(f"its output ends:{self._banner}")
        return self.context.secrets.redact(
            "\n".join((*parts, advice(self.harness, status, stderr)))
        )

    def _placed(self, error: ErrorInfo) -> ErrorInfo:
        if error.kind not in _OF_A_MACHINE:
            return error
        return replace(error, message=f"on the far side of {self.launcher}: {error.message}")

    def _wiretap_of(self, child: int) -> Wiretap:
        """Each process numbers its children from 1, so those of the far side get new numbers."""
        if child not in self._wiretaps:
            self._wiretaps[child] = self._new_wiretap()
        return self._wiretaps[child]
