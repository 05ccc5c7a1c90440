"""One ACP agent as a child: our requests to it, and the routing of its messages to the attempt."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import anyio
from msgspec import Raw, convert
from msgspec.structs import replace

from harness_acp import _wire as wire
from harness_acp._agents import Agent, identify
from harness_acp._choices import Choice, from_models, from_modes, from_options
from harness_acp._failures import classify, is_unknown_session
from harness_acp._recall import AgentText, Ending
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
from harness_protocol import _acp as acp
from harness_protocol.errors import HandshakeError, ProtocolError, SelectionError, StalledError
from harness_protocol.transport import (
    METHOD_NOT_FOUND,
    ChildWarnings,
    Connection,
    Notices,
    RequestId,
    RpcError,
    decode,
    inherited_environment,
    request_at_start,
    require_version,
)

T = TypeVar("T")

_HELLO = {
    "protocolVersion": acp.PROTOCOL_VERSION,
    "clientInfo": {"name": "harness-host", "version": __version__},
}
_CAPABILITIES = {
    "fs": {"readTextFile": False, "writeTextFile": False},
    "terminal": False,
    "plan": {},
    "session": {"compaction": {}, "notices": {}},
    "elicitation": {"form": {}},
    "_meta": {"terminal_output": True},  # Zed's extension, for a command's output and exit code.
}
# Updates do not name their turn, and some agents send a last one after the reply. So a turn ends
# only after a short silence. The next prompt waits for a longer one, and what came in between is
# dropped.
LINGER_SECONDS = 0.05
BETWEEN_TURNS_SECONDS = 0.3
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

    def on_cost(self, usd: float, /) -> None: ...

    def on_mode(self) -> None: ...

    async def on_permission(self, request: acp.PermissionRequest, /) -> object: ...

    async def on_elicitation(self, request: wire.Elicitation, /) -> object: ...

    async def on_tool(self, call: ToolCall, /) -> ToolResult: ...


class AcpConnection(Connection):
    """A running agent. It holds one session, and runs one attempt at a time.

    While there is no `listener`, the session's updates are dropped: they are replayed history, or
    have come too late for their turn. `spoke_at` is when the last one came, and `said` has their
    text. `opened_with` and `revisions` tell a later attempt whether it can go on with this child.
    `off_duty` holds from the end of one attempt until the next one takes the child.
    `spent` is the session's cost so far in dollars, if we know it. `extensions` replaces the
    `_meta` of our capabilities.
    """

    def __init__(
        self,
        harness: str,
        context: HarnessContext,
        on_greeting: Callable[[acp.Greeting], None],
        settings: HarnessSettings,
        cwd: str,
        extensions: object = None,
    ) -> None:
        super().__init__(harness, settings.command, context=context, settings=settings, cwd=cwd)
        for word in settings.command[1:]:  # npm's scripts have no suffix that tells them as such.
            if os.path.isfile(path := os.path.join(cwd, word)) and os.access(path, os.X_OK):
                self.origin.add_file(path)
        self._on_greeting = on_greeting
        self._capabilities = _CAPABILITIES | ({"_meta": extensions} if extensions else {})
        self.agent = Agent()
        self._answers_pings = self._working = self.off_duty = False
        self.listener: Listener | None = None
        self.session_id: str | None = None
        self.tool_server: ToolServer | None = None
        self.models: Choice | None = None
        self.modes: Choice | None = None
        self.thinking: Choice | None = None
        self.own_thinking: str | None = None
        self.opened_with: object = None
        self.revisions: tuple[str, ...] = ()
        self.spoke_at = -math.inf
        self.said = AgentText()
        self.spent: float | None = None
        self.warnings = ChildWarnings(
            harness, context.secrets, lambda: [self.listener.notices] if self.listener else []
        )

    @property
    def can(self) -> acp.Capabilities:
        return self._greeting.agent_capabilities

    @property
    def steers(self) -> bool:
        return self._greeting.steers

    async def handshake(self) -> None:
        hello = _HELLO | {"clientCapabilities": self._capabilities}
        self._greeting = greeting = await self._ask("initialize", hello, acp.Greeting)
        if greeting.protocol_version != acp.PROTOCOL_VERSION:
            raise HandshakeError(
                f"{self.name} speaks ACP version {greeting.protocol_version}; use a release that "
                f"speaks version {acp.PROTOCOL_VERSION}"
            )
        self._on_greeting(greeting)
        self.agent = identify(greeting)
        for path in self.agent.paths(inherited_environment() | self.settings.env):
            self.origin.add_file(path)
        if self.settings.min_version is not None:
            require_version(greeting.version, self.settings.min_version, program=self.name)
        self.tasks.spawn(self._ping)  # Now, while it is idle, we learn whether it answers pings.

    async def new_session(self, params: dict[str, Any]) -> None:
        try:
            setup = await self._ask("session/new", params, acp.NewSession)
        except RpcError as error:
            raise self.classify(error) from None
        self._adopt(setup.session_id, setup)
        self.spent = 0

    async def reopen_session(self, id: str, params: dict[str, Any], ending: Ending | None) -> bool:
        """Resume or load a session. False if the agent cannot, or has lost it or its `ending`."""
        resumes = self.can.session_capabilities.resume is not None
        if not (resumes or self.can.load_session):
            return False
        method = "session/resume" if resumes else "session/load"
        self.session_id = id  # So that we hear the replay.
        try:
            setup = await self._ask(method, {**params, "sessionId": id}, acp.Setup)
        except RpcError as error:
            if error.code == acp.AUTH_REQUIRED:
                raise self.classify(error) from None
            return False  # Agents differ in the error that they give for a lost session.
        self._adopt(id, setup)
        if not resumes:
            self.spoke_at = anyio.current_time()  # Its replay of the history may go on.
            await self.settle(BETWEEN_TURNS_SECONDS)
        return resumes or ending is None or not self.said.lacks(ending)

    async def set_title(self, title: str) -> None:
        params = {"sessionId": self.session_id, "title": title}
        await self._ask("session/set_title", params, acp.Setup)

    async def delete_session(self, id: str) -> None:
        """Have the agent erase a session, if it can. It is no error if the session is gone."""
        if self.can.session_capabilities.delete is not None:
            try:
                await self._ask("session/delete", {"sessionId": id}, acp.Setup)
            except RpcError as error:
                if not is_unknown_session(error):
                    raise self.classify(error) from None

    async def choose(self, choice: Choice, value: str) -> None:
        """Set the model or the thinking level. Raises `SelectionError` if the agent refuses."""
        setup = await self._set(choice, value, "session/set_model", "modelId")
        if choice is self.models:
            self.models = replace(choice, current=value)
        self._read_options(setup.config_options)

    async def choose_mode(self, modes: Choice, value: str) -> None:
        """Raises `SelectionError` unless the agent is then in that mode."""
        self.modes = replace(modes, current=value)  # Now, so that any later report has the say.
        try:
            setup = await self._set(modes, value, "session/set_mode", "modeId")
        except SelectionError:
            self.modes = modes
            raise
        self._read_options(setup.config_options)
        if (kept := self.modes.current) != value:
            raise SelectionError(f"{self.name} was asked for the mode {value}, but kept {kept}")

    async def settle(self, quiet: float) -> None:
        """Wait, within a bound, until the session has had no update for `quiet` seconds."""
        if self.spoke_at == -math.inf:
            return
        with anyio.move_on_after(_LONGEST_SETTLING_SECONDS):
            if self._answers_pings:
                await self._ping()  # By its reply, a single-threaded agent has sent every update.
            while (left := self.spoke_at + quiet - anyio.current_time()) > 0:
                await anyio.sleep(left)

    def end_duty(self, *, replied: bool) -> None:
        """From now on, kill the agent if it starts on anything, since nobody would watch that.

        `replied` says that it ended its turn by itself, so any work that it reports is new.
        """
        self.off_duty = True
        if replied and self._working:
            self.stop_own_turn()

    def stop_own_turn(self) -> None:
        if self.failure is None:
            self._warn(f"{self.harness} started a turn of its own, and was stopped")
            self.fail(ProtocolError(f"{self.name} started a turn of its own"))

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
        with self.wiretap.side_request(call):
            if self.listener is None:
                return ToolResult("No turn is running.", is_error=True)
            return await self.listener.on_tool(call)

    async def serve_side(self, request: Any) -> None:
        await self.call_tool(convert(request, ToolCall))

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "session/update":
            update = wire.read_update(params, self.session_id)
            if self.off_duty and self._starts_work(update):
                self.stop_own_turn()
            elif isinstance(update, wire.Working):
                self._working = update.is_active
            elif isinstance(update, wire.Spent):
                before, self.spent = self.spent, update.usd
                if self.listener is not None and before is not None and before < update.usd:
                    self.listener.on_cost(update.usd - before)
            elif isinstance(update, acp.OptionsChanged | acp.ModeChanged):
                self._read_change(update)
            elif update is not None:
                self._working &= not isinstance(update, wire.Failing)
                self.spoke_at = self.read_at
                self.said.feed(update)
                if self.listener is not None and not isinstance(update, acp.UserChunk):
                    self.listener.on_update(update)
        elif method == "$/cancel_request":
            if (id := decode(params, acp.CancelRequest, what=method).request_id) is not None:
                self.cancel_request(id)
        elif self.listener is not None:
            self.listener.emit(events.Native(method, decode(params, object, what=method)))

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        if method == "session/request_permission":
            request = self._read_request(method, params, acp.PermissionRequest)
            if self.listener is None or request.session_id != self.session_id:
                return wire.CANCELLED
            return await self.listener.on_permission(request)
        if method == "elicitation/create":
            form = self._read_request(method, params, wire.Elicitation)
            if self.listener is None or form.session_id not in (None, self.session_id):
                return wire.DISMISSED
            return await self.listener.on_elicitation(form)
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

    def _starts_work(self, update: wire.Update | None) -> bool:
        if isinstance(update, acp.CallBegun):  # One that comes while we linger is merely late.
            return self.listener is None and update.status not in ("completed", "failed")
        return isinstance(update, wire.Working) and update.is_active and not self._working

    def _warn(self, message: str) -> None:
        if self.listener is not None:
            self.listener.notices.give(events.Notice(message))

    async def _ask(self, method: str, params: object, result: type[T]) -> T:
        reply = await request_at_start(self, method, params, object)
        return wire.read_reply(reply, result, what=f"the reply of {self.name} to {method}")

    async def _set(self, choice: Choice, value: str, method: str, key: str) -> acp.Setup:
        """Set a config option, or else call the setting's own `method`."""
        params = {key: value}
        if choice.option is not None:
            method = "session/set_config_option"
            params = {"configId": choice.option, "value": value}
        try:
            return await self._ask(method, {"sessionId": self.session_id, **params}, acp.Setup)
        except RpcError as error:
            raise SelectionError(f"{self.name} refused to use {value}: {error}") from None

    def _read_request(self, method: str, params: Raw, type: type[T]) -> T:
        try:
            return decode(params, type, what=method)
        except ProtocolError as error:
            self._warn(f"refused a request: {error}")
            raise

    def _read_change(self, change: acp.OptionsChanged | acp.ModeChanged) -> None:
        if isinstance(change, acp.OptionsChanged):
            self._read_options(change.config_options)
        elif self.modes is not None:
            self.modes = replace(self.modes, current=change.current_mode_id)
        if self.listener is not None:
            self.listener.on_mode()

    def _adopt(self, session_id: str, setup: acp.Setup) -> None:
        self.session_id, self.models = session_id, from_models(setup.models)
        self.modes = from_modes(setup.modes)
        if self.context.playback and self.tool_server is not None:
            self.tool_server.reached = True  # A recording has the calls, and never connects.
        self._read_options(setup.config_options)

    def _read_options(self, options: tuple[acp.ConfigOption, ...] | None) -> None:
        if options is not None:
            self.models = from_options(options, "model") or self.models
            self.modes = from_options(options, "mode") or self.modes
            self.thinking = from_options(options, "thought_level")
