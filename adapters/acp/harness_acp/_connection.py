"""One ACP agent as a child: our requests to it, and the routing of its messages to the attempt."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import anyio
from msgspec import Raw
from msgspec.structs import replace

from harness_acp import _wire as wire
from harness_acp._choices import Choice, from_models, from_options
from harness_acp._failures import classify
from harness_acp._tool_server import ToolServer
from harness_protocol import (
    HarnessContext,
    HarnessSettings,
    HostError,
    ToolCall,
    ToolResult,
    __version__,
    events,
)
from harness_protocol.errors import HandshakeError, ProtocolError, StalledError
from harness_protocol.transport import (
    METHOD_NOT_FOUND,
    ChildWarnings,
    Connection,
    Notices,
    RequestId,
    RpcError,
    decode,
    require_version,
)

T = TypeVar("T")

_HELLO = {
    "protocolVersion": wire.PROTOCOL_VERSION,
    "clientInfo": {"name": "harness-host", "version": __version__},
    "clientCapabilities": {
        "fs": {"readTextFile": False, "writeTextFile": False},
        "terminal": False,
        "plan": {},
        "session": {"compaction": {}, "notices": {}},
    },
}
_LONGEST_SETTLING_SECONDS = 2.0
# ACP has no ping, so we call a method that no agent has, and take its refusal as a sign of life.
_PING = "_harness_host/ping"
# An agent that ignores unknown methods may be silent for this many request timeouts.
_PATIENCE_IF_IGNORED = 10
_LAST_LOOK_SECONDS = 0.05


class Listener(Protocol):
    """The attempt that is running on the child. See `AcpAttempt`."""

    notices: Notices

    def emit(self, event: events.HarnessEvent, /) -> None: ...

    def on_update(self, update: wire.Update, /) -> None: ...

    async def on_permission(self, request: wire.PermissionRequest, /) -> object: ...

    async def on_tool(self, call: ToolCall, /) -> ToolResult: ...


class AcpConnection(Connection):
    """A running agent. It holds one session, and runs one attempt at a time.

    While there is no `listener`, the session's updates are dropped: they are replayed history, or
    have come too late for their turn. `spoke_at` is when the last one came. `opened_with` and
    `revisions` tell a later attempt whether it can go on with this child.
    """

    def __init__(
        self,
        harness: str,
        context: HarnessContext,
        settings: HarnessSettings,
        on_greeting: Callable[[wire.Greeting], None],
        cwd: str,
    ) -> None:
        super().__init__(harness, settings.command, context=context, settings=settings, cwd=cwd)
        self._on_greeting = on_greeting
        self._answers_pings = False
        self.listener: Listener | None = None
        self.session_id: str | None = None
        self.tool_server: ToolServer | None = None
        self.models: Choice | None = None
        self.thinking: Choice | None = None
        self.own_thinking: str | None = None
        self.opened_with: object = None
        self.revisions: tuple[str, ...] = ()
        self.spoke_at = -math.inf
        self.warnings = ChildWarnings(
            harness, context.secrets, lambda: [self.listener.notices] if self.listener else []
        )

    @property
    def can(self) -> wire.Capabilities:
        return self._greeting.agent_capabilities

    async def handshake(self) -> None:
        self._greeting = greeting = await self._ask("initialize", _HELLO, wire.Greeting)
        if greeting.protocol_version != wire.PROTOCOL_VERSION:
            raise HandshakeError(
                f"{self.name} speaks ACP version {greeting.protocol_version}; use a release that "
                f"speaks version {wire.PROTOCOL_VERSION}"
            )
        self._on_greeting(greeting)
        if self.settings.min_version is not None:
            require_version(greeting.version, self.settings.min_version, program=self.name)
        self.tasks.spawn(self._ping)  # Now, while it is idle, we learn whether it answers pings.

    async def new_session(self, params: dict[str, Any]) -> None:
        try:
            setup = await self._ask("session/new", params, wire.NewSession)
        except RpcError as error:
            raise self.classify(error) from None
        self._adopt(setup.session_id, setup)

    async def reopen_session(self, id: str, params: dict[str, Any]) -> bool:
        """Resume or load a session. False if the agent cannot do that, or has lost it."""
        resumes = self.can.session_capabilities.resume is not None
        if not (resumes or self.can.load_session):
            return False
        method = "session/resume" if resumes else "session/load"
        try:
            setup = await self._ask(method, {**params, "sessionId": id}, wire.Setup)
        except RpcError as error:
            if error.code == wire.AUTH_REQUIRED:
                raise self.classify(error) from None
            return False  # Agents differ in the error that they give for a lost session.
        self._adopt(id, setup)
        if not resumes:
            self.spoke_at = anyio.current_time()  # Its replay of the history may go on.
        return True

    async def choose(self, choice: Choice, value: str) -> None:
        """Raises `RpcError` if the agent refuses."""
        if choice.option is None:
            method, params = "session/set_model", {"modelId": value}
        else:
            method = "session/set_config_option"
            params = {"configId": choice.option, "value": value}
        setup = await self._ask(method, {"sessionId": self.session_id, **params}, wire.Setup)
        if choice is self.models:
            self.models = replace(choice, current=value)
        self._read_options(setup.config_options)

    async def settle(self, quiet: float) -> None:
        """Wait, within a bound, until the session has had no update for `quiet` seconds."""
        if self.spoke_at == -math.inf:
            return
        with anyio.move_on_after(_LONGEST_SETTLING_SECONDS):
            if self._answers_pings:
                await self._ping()  # By its reply, a single-threaded agent has sent every update.
            while (left := self.spoke_at + quiet - anyio.current_time()) > 0:
                await anyio.sleep(left)

    async def probe(self) -> None:
        """Ping a silent agent, and fail the connection if nothing at all comes back."""
        sent_at = anyio.current_time()
        patience = self.request_timeout * (1 if self._answers_pings else _PATIENCE_IF_IGNORED)
        with anyio.move_on_after(patience):
            await self._ping()
            return
        await anyio.sleep(_LAST_LOOK_SECONDS)  # Our own loop may have been the one that stalled.
        if self.read_at <= sent_at:
            self.fail(
                StalledError(
                    f"{self.name} did not answer a probe within {patience:g} s; if it is only "
                    f"slow, raise harnesses.{self.harness}.requestTimeoutSeconds"
                )
            )

    def classify(self, error: RpcError) -> HostError:
        return classify(error, self.name, self._greeting.auth_methods)

    async def call_tool(self, call: ToolCall) -> ToolResult:
        if self.listener is None:
            return ToolResult("No turn is running.", is_error=True)
        return await self.listener.on_tool(call)

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "session/update":
            update = wire.read_update(params, self.session_id)
            if isinstance(update, wire.OptionsChanged):
                self._read_options(update.config_options)
            elif update is not None:
                self.spoke_at = self.read_at
                if self.listener is not None:
                    self.listener.on_update(update)
        elif method == "$/cancel_request":
            if (id := decode(params, wire.CancelRequest, what=method).request_id) is not None:
                self.cancel_request(id)
        elif self.listener is not None:
            self.listener.emit(events.Native(method, decode(params, object, what=method)))

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        if method == "session/request_permission":
            try:
                request = decode(params, wire.PermissionRequest, what=method)
            except ProtocolError as error:
                self._warn(f"refused a request: {error}")
                raise
            if self.listener is None or request.session_id != self.session_id:
                return wire.CANCELLED
            return await self.listener.on_permission(request)
        self._warn(f"the agent asked for {method}, which is not offered")
        raise RpcError(METHOD_NOT_FOUND, f"this client does not offer {method}")

    def on_noise(self, line: bytes) -> None:
        self.warnings.on_noise(line)

    def on_close(self, failure: HostError) -> None:
        if self.tool_server is not None:
            self.tool_server.close()

    async def _ping(self) -> None:
        """Return when the agent answers or is gone, which may be never."""
        with suppress(HostError):
            with suppress(RpcError):
                await self.request(_PING, {}, object, lane="waiting")
            self._answers_pings = True

    def _warn(self, message: str) -> None:
        if self.listener is not None:
            self.listener.notices.give(events.Notice(message))

    async def _ask(self, method: str, params: object, result: type[T]) -> T:
        reply = await self.request(method, params, object)
        return wire.read_reply(reply, result, what=f"the reply of {self.name} to {method}")

    def _adopt(self, session_id: str, setup: wire.Setup) -> None:
        self.session_id, self.models = session_id, from_models(setup.models)
        self._read_options(setup.config_options)

    def _read_options(self, options: tuple[wire.ConfigOption, ...] | None) -> None:
        if options is not None:
            self.models = from_options(options, "model") or self.models
            self.thinking = from_options(options, "thought_level")
