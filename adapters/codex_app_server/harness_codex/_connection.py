"""One `codex app-server` child: its handshake, and the routing of its messages to attempts."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import anyio
import msgspec
from msgspec import Raw

from harness_codex import _conflicts, _versions, _wire
from harness_codex._commands import CommandKiller
from harness_codex._deltas import TextListener, take_deltas
from harness_codex._guard import Guard
from harness_codex._launch import Launch
from harness_codex._pacer import Pacer
from harness_codex._retries import Delay, read_delay
from harness_codex._settings import without_settings
from harness_codex._setup import Configuration, Setup
from harness_codex._subagents import Strays, Subagents
from harness_codex._threads import Thread, Threads
from harness_protocol import HarnessContext, HarnessSettings, HostError, Verdict, __version__
from harness_protocol.errors import AbortedError, OverloadedError, ProtocolError
from harness_protocol.transport import (
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    ChildWarnings,
    Connection,
    Lane,
    RequestId,
    RpcError,
    decode,
    request_at_start,
    require_version,
    version_key,
)

# The first child is spawned before these are imported, so that it starts up meanwhile.
if TYPE_CHECKING:
    from harness_codex._permissions import Permissions
    from harness_codex._translator import Translator

T = TypeVar("T")

# Codex passes over a `bwrap` that is under the command's folder, so that must hold no programs.
_TRIAL = {"command": ["/bin/sh", "-c", ":"], "cwd": "/etc", "sandboxPolicy": {"type": "readOnly"}}
_MCP_LINK_BROKE = "Transport"  # As in "Transport closed" and "Transport send error".
_OVERLOADED = -32001
_OVERLOAD_PAUSES = (0.05, 0.2, 1.0)

_decode_address = msgspec.json.Decoder(_wire.Address).decode

log = logging.getLogger("harness_codex")


class Listener(TextListener, Protocol):
    """An attempt that is running on one of the child's threads. See `CodexAttempt`."""

    translator: "Translator"
    permissions: "Permissions"
    subagents: Subagents

    def hear(self, method: str, turn_id: str | None, params: Raw) -> None: ...
    def hear_delay(self, delay: Delay) -> None: ...
    def lose(self, failure: HostError) -> None: ...
    async def serve(self, method: str, params: Raw) -> object: ...
    async def wait_turn_id(self) -> str | None: ...


class CodexConnection(Connection):
    """A running Codex, shared by all attempts that have the same account and guard.

    After the handshake, `needs` is what it should have been started with. If its launch lacked any
    of that, it must run no turn.
    """

    def __init__(
        self, launch: Launch, guard: Guard, *, context: HarnessContext, settings: HarnessSettings
    ) -> None:
        self._relay = None
        if guard.hooked and not context.playback:  # A recording has the calls of the hooks.
            from harness_codex._relay import Relay

            self._relay = Relay(self._judge)
        command = launch.command(self._relay.overrides if self._relay else {})
        super().__init__("codex", command, context=context, settings=settings, env=launch.env)
        context.secrets.add(launch.account.key)
        if tap := self.tap:
            self.tap = lambda sent, line: tap(sent, without_settings(line))
        launch.watch(self.origin)
        self.launch, self.account, self.guard = launch, launch.account, guard
        self.setup = Setup(self, launch)
        self.version: str | None = None
        self.is_modern = self.hooks_fail_closed = False
        self.lacks_login = self._has_sandbox = False
        self._trying_sandbox = anyio.Lock(fast_acquire=True)
        self.needs = launch.needs
        self.hook_trust: _wire.Json = {}
        """The settings that make a thread trust our hooks."""
        self.announced: set[str] = set()
        """The notices about its settings that some turn has had."""
        # Two pacers, so that a turn on a loaded thread does not wait behind other threads' loads.
        self.loads, self.turn_starts = Pacer(self), Pacer(self)
        self.threads = Threads(self, settings, launch.home)
        self.killer = CommandKiller()
        self._strays = Strays(self, self._adopt, self._route_notification)
        self.listeners: dict[str, Listener] = {}
        """The running attempts, by thread."""
        self.streaming: dict[str, Listener] = {}
        """Those of them that take deltas: their turn has an id, and no result yet."""
        self.stopping = 0
        """How many attempts are waiting for Codex to confirm that their turn has stopped."""
        self.runaways: dict[str, float] = {}
        """The threads whose turn we have ended while Codex has not, each with the time of that."""
        self.warnings = ChildWarnings(
            "Codex",
            context.secrets,
            lambda: [listener.translator.notices for listener in self.listeners.values()],
            each_line=True,
        )

    @property
    def worn_out(self) -> bool:
        """Whether the child should take no more turns, so that it can be closed."""
        overdue = anyio.current_time() - self.request_timeout
        return self.threads.worn_out or any(since < overdue for since in self.runaways.values())

    @property
    def heavy_requests(self) -> int:
        """How many thread loads and turn starts Codex has yet to answer."""
        return self.loads.taken + self.turn_starts.taken

    async def handshake(self) -> None:
        await self._greet()
        self.setup.for_policy = self.guard.thread_config(modern=self.is_modern)
        if self._relay:
            self.setup.for_policy |= self._relay.overrides
        found = await self.setup.read(None)
        self.needs = found.needs
        if self.account.source == "login":
            with suppress(ProtocolError):  # If it cannot tell us, the first turn will.
                login = await self.call("account/read", {}, _wire.AccountReply)
                self.lacks_login = login.requires_openai_auth and not login.account
                kind = login.account.type if login.account else None
                _conflicts.require_login_method(found.own, kind, "its present login")
        if self._relay:
            self._relay.listen(self.tasks)
            self.origin.add_file(self._relay.path)
            if self.needs == self.launch.needs and (listed := await self._list_hooks(found)):
                self.hook_trust["hooks.state"] = self._relay.trust(listed)

    async def call(
        self,
        method: str,
        params: object,
        result: type[T],
        *,
        is_wanted: Callable[[], bool] | None = None,
    ) -> T:
        """Send a request, and retry while Codex's queue is full. A refusal names the method.

        With `is_wanted`, each try goes out at once if that says yes, and otherwise the call raises
        `AbortedError`. So no try can follow a later request that is meant to undo it.
        """
        for pause in _OVERLOAD_PAUSES:
            if is_wanted and not is_wanted():
                raise AbortedError(f"{method} was withdrawn")
            try:
                lane: Lane = "urgent" if is_wanted else "normal"
                return await self.request(method, params, result, lane=lane)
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

    def interrupt(self, thread_id: str, turn_id: str = "") -> None:
        """Ask Codex to interrupt a turn. We do not wait, since it may never reply.

        With no `turn_id`, Codex queues the interrupt behind whatever the thread was given before,
        so it also stops a turn that has yet to begin. It would refuse one that names such a turn.
        """
        with suppress(HostError):
            self.post("turn/interrupt", {"threadId": thread_id, "turnId": turn_id})

    async def sandbox_problem(self) -> str | None:
        """Why Codex cannot start its sandbox on this machine, and what to do. None if it can."""
        async with self._trying_sandbox:
            if not self._has_sandbox:
                try:
                    trial = await self.call("command/exec", _TRIAL, _wire.CommandEnd)
                except RpcError as error:
                    trial = _wire.CommandEnd(1, error.message)
                if trial.exit_code:
                    said = " ".join(trial.stderr.split()) or f"exit code {trial.exit_code}"
                    return (
                        f"Codex cannot start its sandbox ({said[:500]}); "
                        "on Linux, install bubblewrap and allow user namespaces"
                    )
                self._has_sandbox = True
        return None

    async def read_thread(self, thread_id: str) -> _wire.ThreadState:
        params = {"threadId": thread_id}
        return (await self.request("thread/read", params, _wire.ThreadReply, lane="urgent")).thread

    async def kill_commands(self, thread_id: str) -> None:
        """End the commands that a thread left running, which an interrupt does not do."""
        method = "thread/backgroundTerminals/clean"
        with suppress(HostError):
            await self.request(method, {"threadId": thread_id}, Raw, lane="urgent")
        await self.killer.kill(thread_id)

    def sift(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return take_deltas(lines, self.streaming, self.read_at)

    def on_notification(self, method: str, params: Raw) -> None:
        try:
            if method == "item/agentMessage/delta":
                # If it is malformed, the translator would suspect a tool behind it.
                msgspec.json.decode(params, type=_wire.MessageDelta)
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

    async def serve_side(self, request: Any) -> None:
        await self._judge(msgspec.convert(request, _wire.HookInput))

    def on_noise(self, line: bytes) -> None:
        self.warnings.on_noise(line)

    def on_stderr(self, line: bytes) -> None:
        super().on_stderr(line)
        if delay := read_delay(line):
            for listener in list(self.listeners.values()):
                listener.hear_delay(delay)

    async def aclose(self) -> None:
        await super().aclose()
        await self.threads.remove_litter()

    def on_close(self, failure: HostError) -> None:
        self.threads.close()
        if self._relay:
            self._relay.close()
        for listener in list(self.listeners.values()):
            listener.lose(failure)

    async def _greet(self) -> None:
        params = {
            "clientInfo": {"name": _versions.CLIENT_NAME, "version": __version__},
            "capabilities": {"experimentalApi": True, "optOutNotificationMethods": _wire.MUTED},
        }
        version_key(_versions.MIN_VERSION)  # This imports `packaging` while Codex is starting.
        greeting = await request_at_start(self, "initialize", params, _wire.Greeting)
        found = _versions.version_in(greeting.user_agent or "")
        for floor in filter(None, (_versions.MIN_VERSION, self.settings.min_version)):
            self.version = require_version(found, floor, program=self.name)
        self.is_modern = not _versions.is_before(found, _versions.MODERN_VERSION)
        self.hooks_fail_closed = not _versions.is_before(found, _versions.FAIL_CLOSED_VERSION)
        self.notify("initialized", {})

    async def _list_hooks(self, found: Configuration) -> _wire.HookList | None:
        """The hooks with their hashes. None if this child cannot tell, or asks for no trust."""
        if self.launch.needs.flags or not self.is_modern:
            listed = await self.call_if_known("hooks/list", {}, _wire.HookList)
            if listed is not None:  # An older release lists only the hooks that it started with.
                self.needs = self.needs._replace(flags=True)
            return listed if self.launch.needs.flags else None
        # Codex lists only a loaded thread's hooks, and a thread needs their trust as it is loaded.
        quiet = {f"mcp_servers.{name}.enabled": False for name in found.own.table("mcp_servers")}
        params = {"ephemeral": True, "serviceName": "harness-host-hooks"}
        thread = await self.threads.start(params | {"config": found.config | quiet})
        try:
            return await self.call_if_known("hooks/list", {"threadId": thread.id}, _wire.HookList)
        finally:
            self.threads.release(thread)

    def _hear_config_warning(self, warning: _wire.Json) -> None:
        summary = self.context.secrets.redact(str(warning.get("summary")))
        if summary.startswith("Invalid configuration"):
            self.setup.complaint = warning.get("details")
        elif summary.startswith("Codex is ignoring"):
            self.warnings.warn(summary)
        else:  # It is about the machine, and comes at every start.
            log.info("Codex warns: %s", summary)

    def _route_notification(self, method: str, params: Raw) -> None:
        address = _decode_address(params)
        turn_id = address.turn.id if address.turn else address.turn_id
        if method == "serverRequest/resolved":
            self.cancel_request(msgspec.json.decode(params, type=_wire.Resolved).request_id)
        elif method == "configWarning":
            self._hear_config_warning(msgspec.json.decode(params, type=_wire.Json))
        elif address.thread_id is None:
            for listener in list(self.listeners.values()):
                if turn_id:
                    listener.hear(method, turn_id, params)
                else:
                    listener.translator.feed(method, params)
        elif (thread := self.threads.loaded.get(address.thread_id)) is None:
            self._strays.hear(address.thread_id, method, params)
        else:
            self._note_item(thread, method, params)
            self._hear(thread, address.thread_id, method, turn_id, params)

    def _hear(
        self, thread: Thread, about: str, method: str, turn_id: str | None, params: Raw
    ) -> None:
        """Take a notification that is `about` a thread of ours, or one of its subagents."""
        if listener := self.listeners.get(thread.id):
            if about == thread.id:
                listener.hear(method, turn_id, params)
            else:
                listener.subagents.hear(about, method, turn_id, params)
        elif method == "turn/started":  # Nothing may run on a thread between our turns.
            self.interrupt(about)
        elif method == "thread/tokenUsage/updated" and about == thread.id:
            thread.total = msgspec.json.decode(params, type=_wire.UsageReport).token_usage.total

    def _adopt(self, parent_id: str, subagent: str) -> bool:
        """Note that a thread has started a subagent. False if that thread is not loaded."""
        if (thread := self.threads.loaded.get(parent_id)) is None:
            return False
        if self.threads.adopt(thread, subagent):
            if listener := self.listeners.get(thread.id):
                listener.subagents.add(subagent)
            self._strays.replay(subagent)
        return True

    def _note_item(self, thread: Thread, method: str, params: Raw) -> None:
        """Keep what later requests depend on, such as subagents and a patch's changes."""
        if method not in ("item/started", "item/completed"):
            return
        item = msgspec.json.decode(params, type=_wire.ItemLinksReport).item
        for subagent in filter(None, (item.agent_thread_id, *item.receiver_thread_ids)):
            self._adopt(thread.id, subagent)
        if item.type == "contextCompaction":
            thread.settings = None
        if item.type == "mcpToolCall" and _MCP_LINK_BROKE in str(item.error) and self.is_modern:
            thread.setup = None  # Codex connects to a server only as it loads the thread.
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
        with self.wiretap.side_request(hook):
            if listener := await self._listener_for(hook.session_id, hook.turn_id):
                return await listener.permissions.judge(hook)
            return Verdict(False, "no turn of the host is running on this thread")


def is_routine(method: str) -> bool:
    """Whether we know this notification, and have no use for it."""
    return method.startswith(_wire.ROUTINE_PREFIXES)
