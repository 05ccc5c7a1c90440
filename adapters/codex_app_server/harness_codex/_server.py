"""One `codex app-server` child: its handshake, and the routing of its messages to turns."""

import logging
import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import anyio
import msgspec
from msgspec import Raw

from harness_codex import _launch, _wire
from harness_codex._guard import Guard
from harness_codex._notifications import MUTED, is_routine
from harness_codex._program import Program
from harness_codex._threads import Thread, Threads
from harness_protocol import HarnessContext, HarnessSettings, HostError, Verdict, __version__
from harness_protocol.errors import OverloadedError, ProtocolError
from harness_protocol.events import TextDelta
from harness_protocol.transport import (
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Connection,
    RequestId,
    RpcError,
    decode,
    require_version,
    version_key,
)

if TYPE_CHECKING:
    from harness_codex._turn import Turn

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


class AppServer(Connection):
    """Shared by all turns of one account and guard."""

    def __init__(
        self,
        program: Program,
        account: _launch.Account,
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

            self._relay = Relay(self._judge, context.tasks)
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
        self.turns: dict[str, Turn] = {}
        """The running turns whose id is known, by thread."""
        self.other_turns: dict[str, str] = {}
        """The running turn of each thread that we did not start, such as a subagent's."""
        self.unheard: str | None = None
        """A notice that came between turns, for the next."""

    async def handshake(self) -> None:
        await self._greet()
        self.thread_config = self.guard.thread_config(modern=self.is_modern)
        if self.account.source == "login":
            with suppress(ProtocolError):  # If it cannot say, the turn will show.
                login = await self.call("account/read", {}, _wire.AccountReply)
                self.lacks_login = login.requires_openai_auth and not login.account
        if self.account.has_own_provider and self.account.base_url is None:
            # Our provider stands in for Codex's own, so it goes wherever that is set to go.
            with suppress(ProtocolError):  # A Codex that cannot read its config starts no thread.
                stock = await self.call("config/read", {}, _wire.ConfigReply)
                if url := stock.config.get("openai_base_url"):
                    self.thread_config[f"model_providers.{_launch.PROVIDER}.base_url"] = url
        if self._relay:
            await self._relay.listen()
            # A release that cannot list hooks does not ask for trust either.
            if listed := await self.call_if_known("hooks/list", {}, _wire.HookList):
                self.thread_config["hooks.state"] = self._relay.trust(listed)

    async def call(self, method: str, params: object, result: type[T]) -> T:
        """`request`, tried again while Codex's queue is full. A refusal names the method."""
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
        try:
            return await self.call(method, params, result)
        except RpcError as error:
            if error.code == METHOD_NOT_FOUND or f"unknown variant `{method}`" in error.message:
                return None
            raise

    def on_notification(self, method: str, params: Raw) -> None:
        try:
            if method == "item/agentMessage/delta":  # Nearly all traffic, so it skips the rest.
                delta = _decode_delta(params)
                if (turn := self.turns.get(delta.thread_id)) and turn.id == delta.turn_id:
                    turn.heard_at = self.read_at
                    turn.emit(TextDelta(delta.item_id, delta.delta))
                    return
            if not is_routine(method):
                self._route_notification(method, params)
        except (msgspec.DecodeError, UnicodeError):
            self._warn(f"skipped a malformed {method} from Codex")

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        address = decode(params, _wire.Address, what=f"Codex's request {method}")
        if address.thread_id is None:
            self._warn(f"refused a request that this host does not know: {method}")
            return await super().on_request(method, params, id)
        if turn := await self._turn_for(address.thread_id, address.turn_id):
            return await turn.serve(method, params)
        raise RpcError(INVALID_REQUEST, "no turn of the host is running on this thread")

    def on_noise(self, line: bytes) -> None:
        text = self.context.secrets.redact(line[:4096].decode(errors="replace"))
        self._warn(f"skipped output of Codex that is not a message: {text[:200]!r}")

    def on_close(self, failure: HostError) -> None:
        if self._relay:
            self._relay.close()
        for turn in self._running():
            turn.lose(failure)

    async def _greet(self) -> None:
        params = {
            "clientInfo": {"name": "harness-host", "version": __version__},
            "capabilities": {"experimentalApi": True, "optOutNotificationMethods": MUTED},
        }
        greeting = await self.request("initialize", params, _wire.Greeting)
        found = _USER_AGENT.match(greeting.user_agent or "")
        for floor in filter(None, (MIN_VERSION, self.settings.min_version)):
            self.version = require_version(found[1] if found else None, floor, program=self.name)
        self.is_modern = self._is_at_least(MODERN_VERSION)
        self.hooks_fail_closed = self._is_at_least(FAIL_CLOSED_VERSION)
        self.notify("initialized", {})

    def _is_at_least(self, release: str) -> bool:
        ours, floor = version_key(self.version or ""), version_key(release)
        return ours is not None and floor is not None and ours >= floor

    def _route_notification(self, method: str, params: Raw) -> None:
        address = _decode_address(params)
        if method == "serverRequest/resolved":
            self.cancel_request(msgspec.json.decode(params, type=_wire.Resolved).request_id)
        elif method == "configWarning":  # About the machine, and the same at every start.
            log.info("Codex warns: %s", self.context.secrets.redact(str(params, "utf-8")))
        elif address.thread_id is None:
            for turn in self._running():
                if address.turn_named:
                    turn.hear(method, address.turn_named, params)
                else:
                    turn.translator.feed(method, params)
        elif (thread := self.threads.loaded.get(address.thread_id)) is None:
            self._track(method, address)
        elif thread.id != address.thread_id:
            self._track(method, address)
            self._note_item(thread, method, params)
            if thread.turn and method == "hook/completed":
                thread.turn.translator.feed(method, params)
        else:
            self._note_item(thread, method, params)
            if thread.turn:
                thread.turn.hear(method, address.turn_named, params)
            elif method == "thread/tokenUsage/updated":
                thread.total = msgspec.json.decode(params, type=_wire.UsageReport).token_usage.total

    def _track(self, method: str, address: _wire.Address) -> None:
        if address.thread_id and address.turn and method == "turn/started":
            self.other_turns[address.thread_id] = address.turn.id
        elif address.thread_id and method == "turn/completed":
            self.other_turns.pop(address.thread_id, None)

    def _note_item(self, thread: Thread, method: str, params: Raw) -> None:
        """Keep what later requests rely on: who the subagents are, and what a patch holds."""
        if method not in ("item/started", "item/completed"):
            return
        item = msgspec.json.decode(params, type=_wire.ItemLinksReport).item
        for subagent in filter(None, (item.agent_thread_id, *item.receiver_thread_ids)):
            self.threads.adopt(thread, subagent)
        if thread.turn and item.type == "fileChange":
            thread.turn.requests.changes[item.id] = item.changes

    async def _turn_for(self, thread_id: str, turn_id: str | None) -> "Turn | None":
        """The turn that answers for a thread: its own, or that of a subagent's parent."""
        thread = self.threads.loaded.get(thread_id)
        if thread is None or (turn := thread.turn) is None:
            return None
        # The last turn's id marks a late request, unless the server gives this turn the same.
        if turn_id is not None and turn_id == thread.last_turn and await turn.wait_id() != turn_id:
            return None
        return turn

    async def _judge(self, hook: _wire.HookInput) -> Verdict:
        if turn := await self._turn_for(hook.session_id, hook.turn_id):
            return await turn.requests.judge(hook)
        return Verdict(False, "no turn of the host is running on this thread")

    def _running(self) -> "set[Turn]":
        return {thread.turn for thread in self.threads.loaded.values() if thread.turn}

    def _warn(self, message: str) -> None:
        turns = self._running()
        self.unheard = None if turns else message
        for turn in turns:
            turn.translator.notice(message)
