"""One `codex app-server` child: its handshake, and the routing of its messages to attempts."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

import anyio
import msgspec
from msgspec import Raw

from harness_codex import _launch, _wire
from harness_codex._permissions import Guard, Permissions
from harness_codex._program import Program
from harness_codex._routes import Account
from harness_codex._threads import Thread, Threads
from harness_codex._translator import Translator
from harness_protocol import HarnessContext, HarnessSettings, HostError, Verdict, __version__
from harness_protocol.errors import OverloadedError, ProtocolError
from harness_protocol.events import HarnessEvent, TextDelta
from harness_protocol.transport import (
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    ChildWarnings,
    Connection,
    RequestId,
    RpcError,
    decode,
    require_version,
    version_key,
)

T = TypeVar("T")

MIN_VERSION = "0.125.0"
MODERN_VERSION = "0.167.0"
"""The first release known to unload a thread on request, and to keep a tool's schema whole."""
FAIL_CLOSED_VERSION = "0.177.3"
"""The first release known to block a call whose hook cannot start."""

_OVERLOADED = -32001
_OVERLOAD_PAUSES = (0.05, 0.2, 1.0)
# Only the first token is Codex's own: the terminal's, further on, has a version too.
_USER_AGENT = re.compile(r"[^/\s]+/(\S+)")

_decode_delta = msgspec.json.Decoder(_wire.MessageDelta).decode
_decode_address = msgspec.json.Decoder(_wire.Address).decode

log = logging.getLogger("harness_codex")


class Listener(Protocol):
    """An attempt that is running on one of the child's threads. See `CodexAttempt`."""

    turn_id: str | None
    heard_at: float
    emit: Callable[[HarnessEvent], None]
    translator: Translator
    permissions: Permissions

    def hear(self, method: str, turn_id: str | None, params: Raw) -> None: ...
    def lose(self, failure: HostError) -> None: ...
    async def serve(self, method: str, params: Raw) -> object: ...
    async def wait_turn_id(self) -> str | None: ...


class CodexConnection(Connection):
    """A running Codex, shared by all attempts that have the same account and guard.

    `thread_config` holds the settings that each of its threads must be started with.
    """

    def __init__(
        self,
        program: Program,
        account: Account,
        guard: Guard,
        *,
        context: HarnessContext,
        settings: HarnessSettings,
    ) -> None:
        env = _launch.environment(account, context.state_dir)
        if program.helpers:
            env["PATH"] = os.environ.get("PATH", os.defpath) + os.pathsep + program.helpers
        overrides = _launch.overrides(account, env | settings.env)
        self._relay = None
        if guard.hooked:
            from harness_codex._relay import Relay

            self._relay = Relay(self._judge)
            overrides |= self._relay.overrides
        command = [*program.command, *_launch.as_arguments(overrides)]
        super().__init__("codex", command, context=context, settings=settings, env=env)
        context.secrets.add(account.key)
        self.account, self.guard = account, guard
        self.version: str | None = None
        self.is_modern = self.hooks_fail_closed = False
        self.lacks_login = False
        self.thread_config: _wire.Json = {}
        self.threads = Threads(self, settings.max_threads)
        self.listeners: dict[str, Listener] = {}
        """The running attempts, by thread."""
        self.streaming: dict[str, Listener] = {}
        """Those of them that take deltas: their turn has an id, and no result yet."""
        self.other_turns: dict[str, str] = {}
        """The running turn of each thread that we did not start, such as a subagent's."""
        self.warnings = ChildWarnings(
            "Codex",
            context.secrets,
            lambda: [listener.translator.notices for listener in self.listeners.values()],
            each_line=True,
        )

    async def handshake(self) -> None:
        await self._greet()
        self.thread_config = self.guard.thread_config(modern=self.is_modern)
        if self.account.source == "login":
            with suppress(ProtocolError):  # If it cannot tell us, the first turn will.
                login = await self.call("account/read", {}, _wire.AccountReply)
                self.lacks_login = login.requires_openai_auth and not login.account
        if self.account.has_own_provider and self.account.base_url is None:
            # Our provider replaces Codex's built-in one, so it follows the user's URL for that.
            with suppress(ProtocolError):  # A Codex that cannot read its config starts no thread.
                stock = await self.call("config/read", {}, _wire.ConfigReply)
                if url := stock.config.get("openai_base_url"):
                    self.thread_config[f"model_providers.{_launch.PROVIDER}.base_url"] = url
        if self._relay:
            self._relay.listen(self.tasks)
            # A release that cannot list hooks does not ask for trust either.
            if listed := await self.call_if_known("hooks/list", {}, _wire.HookList):
                self.thread_config["hooks.state"] = self._relay.trust(listed)

    async def call(self, method: str, params: object, result: type[T]) -> T:
        """Send a request, and retry while Codex's queue is full. A refusal names the method."""
        for pause in _OVERLOAD_PAUSES:
            try:
                return await self.request(method, params, result)
            except RpcError as error:
                if error.code != _OVERLOADED:
                    message = f"{self.name} refused {method}: {error}"
                    raise RpcError(error.code, message, error.data) from None
            await anyio.sleep(pause)
        raise OverloadedError(f"{self.name} is too busy to take {method}; try again later")

    async def call_if_known(self, method: str, params: object, result: type[T]) -> T | None:
        """Like `call`, but returns None if this release of Codex lacks the method."""
        try:
            return await self.call(method, params, result)
        except RpcError as error:
            if error.code == METHOD_NOT_FOUND or f"unknown variant `{method}`" in error.message:
                return None
            raise

    def on_notification(self, method: str, params: Raw) -> None:
        try:
            if method == "item/agentMessage/delta":  # This is nearly all traffic, so it goes first.
                delta = _decode_delta(params)
                listener = self.streaming.get(delta.thread_id)
                if listener and listener.turn_id == delta.turn_id:
                    listener.heard_at = self.read_at
                    listener.emit(TextDelta(delta.item_id, delta.delta))
                    return
            if not is_routine(method):
                self._route_notification(method, params)
        except (msgspec.DecodeError, UnicodeError):
            self.warnings.warn(f"skipped a malformed {method} from Codex")

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        address = decode(params, _wire.Address, what=f"Codex's request {method}")
        if address.thread_id is None:
            self.warnings.warn(f"refused a request that this host does not know: {method}")
            return await super().on_request(method, params, id)
        if listener := await self._listener_for(address.thread_id, address.turn_id):
            return await listener.serve(method, params)
        raise RpcError(INVALID_REQUEST, "no turn of the host is running on this thread")

    def on_noise(self, line: bytes) -> None:
        self.warnings.on_noise(line)

    def on_close(self, failure: HostError) -> None:
        if self._relay:
            self._relay.close()
        for listener in list(self.listeners.values()):
            listener.lose(failure)

    async def _greet(self) -> None:
        params = {
            "clientInfo": {"name": "harness-host", "version": __version__},
            "capabilities": {"experimentalApi": True, "optOutNotificationMethods": _wire.MUTED},
        }
        # We parse these first, so that `packaging` is imported while Codex is still starting.
        modern, fails_closed = map(version_key, (MODERN_VERSION, FAIL_CLOSED_VERSION))
        greeting = await self.request("initialize", params, _wire.Greeting)
        found = _USER_AGENT.match(greeting.user_agent or "")
        for floor in filter(None, (MIN_VERSION, self.settings.min_version)):
            self.version = require_version(found[1] if found else None, floor, program=self.name)
        release = version_key(self.version or "")
        assert release and modern and fails_closed  # noqa: PT018
        self.is_modern, self.hooks_fail_closed = release >= modern, release >= fails_closed
        self.notify("initialized", {})

    def _route_notification(self, method: str, params: Raw) -> None:
        address = _decode_address(params)
        turn_id = address.turn.id if address.turn else address.turn_id
        if method == "serverRequest/resolved":
            self.cancel_request(msgspec.json.decode(params, type=_wire.Resolved).request_id)
        elif method == "configWarning":  # It is about the machine, and comes at every start.
            log.info("Codex warns: %s", self.context.secrets.redact(str(params, "utf-8")))
        elif address.thread_id is None:
            for listener in list(self.listeners.values()):
                if turn_id:
                    listener.hear(method, turn_id, params)
                else:
                    listener.translator.feed(method, params)
        elif (thread := self.threads.loaded.get(address.thread_id)) is None:
            self._track_other_turn(method, address)
        elif thread.id != address.thread_id:  # It is about one of that thread's subagents.
            self._track_other_turn(method, address)
            self._note_item(thread, method, params)
            if (parent := self.listeners.get(thread.id)) and method == "hook/completed":
                parent.translator.feed(method, params)
        else:
            self._note_item(thread, method, params)
            if running := self.listeners.get(thread.id):
                running.hear(method, turn_id, params)
            elif method == "thread/tokenUsage/updated":
                thread.total = msgspec.json.decode(params, type=_wire.UsageReport).token_usage.total

    def _track_other_turn(self, method: str, address: _wire.Address) -> None:
        if address.thread_id and address.turn and method == "turn/started":
            self.other_turns[address.thread_id] = address.turn.id
        elif address.thread_id and method == "turn/completed":
            self.other_turns.pop(address.thread_id, None)

    def _note_item(self, thread: Thread, method: str, params: Raw) -> None:
        """Keep what later requests refer to: the ids of subagents, and the changes of a patch."""
        if method not in ("item/started", "item/completed"):
            return
        item = msgspec.json.decode(params, type=_wire.ItemLinksReport).item
        for subagent in filter(None, (item.agent_thread_id, *item.receiver_thread_ids)):
            self.threads.adopt(thread, subagent)
        if (listener := self.listeners.get(thread.id)) and item.type == "fileChange":
            listener.permissions.changes[item.id] = item.changes

    async def _listener_for(self, thread_id: str, turn_id: str | None) -> Listener | None:
        """The attempt that answers a thread's requests. For a subagent, that is its parent's."""
        thread = self.threads.loaded.get(thread_id)
        if thread is None or (listener := self.listeners.get(thread.id)) is None:
            return None
        # A request that names the previous turn is a late one, unless the server reuses its ids.
        if turn_id is not None and turn_id == thread.last_turn:
            return listener if await listener.wait_turn_id() == turn_id else None
        return listener

    async def _judge(self, hook: _wire.HookInput) -> Verdict:
        if listener := await self._listener_for(hook.session_id, hook.turn_id):
            return await listener.permissions.judge(hook)
        return Verdict(False, "no turn of the host is running on this thread")


def is_routine(method: str) -> bool:
    """Whether we know this notification, and have no use for it."""
    return method.startswith(_wire.ROUTINE_PREFIXES)
