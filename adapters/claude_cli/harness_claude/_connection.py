"""One Claude CLI child: its handshake, and the routing of its messages to the running attempt."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import anyio
from msgspec import Raw
from msgspec.structs import replace

from harness_claude import _wire as wire
from harness_claude._launch import PIPED, Launch
from harness_claude._permissions import Permissions
from harness_protocol import (
    HarnessContext,
    HarnessSettings,
    HostError,
    HostLink,
    ToolCall,
    ToolResult,
)
from harness_protocol.deadlines import EXIT_GRACE_SECONDS, NATIVE_STOP_SECONDS, TERM_GRACE_SECONDS
from harness_protocol.errors import HandshakeError
from harness_protocol.events import Notice
from harness_protocol.mcp_tools import McpTools
from harness_protocol.transport import (
    INVALID_REQUEST,
    ChildWarnings,
    Connection,
    Notices,
    RequestId,
    RpcError,
    decode,
    require_version,
)

# The first release that can be told to take a prompt as plain text.
MIN_VERSION = "2.1.248"
# Every interrupt is followed by closing the child. This is what is left, less some to spare.
INTERRUPT_SECONDS = NATIVE_STOP_SECONDS - EXIT_GRACE_SECONDS - TERM_GRACE_SECONDS - 0.5

# A hook may wait for a person. The host's own timeout bounds the turn.
_HOOK = {"hookCallbackIds": ["gate"], "onFailure": "block", "timeout": 14 * 24 * 3600}
# The CLI writes a larger result to a file, and shows the model only the path. It accepts no higher
# limit than this.
_TOOL_META = {"anthropic/maxResultSizeChars": 500_000}


def check_version(found: str | None, settings: HarnessSettings, program: str) -> str:
    version = require_version(found, MIN_VERSION, program=program)
    return require_version(version, settings.min_version or MIN_VERSION, program=program)


class Listener(Protocol):
    """The attempt that is running on the child. See `ClaudeAttempt`."""

    host: HostLink
    permissions: Permissions
    notices: Notices
    done: anyio.Event

    def feed(self, kind: str, frame: Raw) -> None: ...


class ClaudeConnection(Connection):
    """A running CLI. It holds one thread, and runs one attempt at a time.

    `revision` is the id of the last attempt that it ran. `thread_is_lost` says that it failed to
    start because it could not resume its thread.
    """

    dialect = wire.ControlDialect()

    def __init__(
        self,
        command: Sequence[str],
        launch: Launch,
        thread_flags: Sequence[str],
        *,
        context: HarnessContext,
        settings: HarnessSettings,
    ) -> None:
        env = launch.env | settings.env
        piped = {pipe: env.pop(name) for name, pipe in PIPED.items() if env.get(name)}
        super().__init__(
            "claude-cli",
            [*command, *launch.arguments, *thread_flags],
            context=context,
            settings=replace(settings, env=env),
            piped=piped,
            cwd=launch.workspace,
        )
        self.launch = launch
        self.greeting = wire.Greeting()
        self.revision = ""
        self.thread_is_lost = False
        self.listener: Listener | None = None
        self.warnings = ChildWarnings(
            "the Claude CLI",
            context.secrets,
            lambda: [self.listener.notices] if self.listener else [],
        )
        self._greeted = False
        self._mcp = McpTools(
            launch.tools, self._call_tool, tool_meta=_TOOL_META, call_id_key="claudecode/toolUseId"
        )

    async def handshake(self) -> None:
        params = {
            "hooks": {"PreToolUse": [_HOOK]},
            "appendSystemPrompt": self.launch.instructions,
            "systemPromptSnapshot": False,  # Else a resumed thread keeps its old instructions.
        }
        self.greeting = greeting = await self.request("initialize", params, wire.Greeting)
        self._greeted = True
        version = check_version(greeting.claude_code_version, self.settings, self.name)
        if not (greeting.hook_on_failure_supported and greeting.hooks_applied):
            raise HandshakeError(
                f"{self.name} is version {version}, which would run a tool whose check failed;"
                " upgrade it with `claude update`"
            )

    async def stop(self) -> None:
        """Interrupt the turn, so that the thread records it; then end the whole process tree."""
        try:
            with anyio.move_on_after(INTERRUPT_SECONDS, shield=True), suppress(HostError):
                await self.request("interrupt", {"cancel_queued": True}, object, lane="urgent")
        finally:
            await self.aclose()

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "control_cancel_request":
            self.cancel_request(decode(params, wire.CancelRequest, what=method).request_id)
        elif self.listener is not None:
            self.listener.feed(method, params)
        elif method == "result" and not self._greeted:  # This is how it refuses to resume.
            self.thread_is_lost = True
            said = "; ".join(decode(params, wire.Result, what=method).errors)
            self.fail(HandshakeError(f"{self.name} did not start: {said}"))

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        match method:
            case "mcp_message":
                reply = await self._mcp.answer(decode(params, wire.McpMessage, what=method).message)
                return {"mcp_response": reply or {"jsonrpc": "2.0", "result": {}}}
            case "hook_callback":
                callback = decode(params, wire.HookCallback, what=method)
                return await self._running().permissions.before_tool(callback.input)
            case "can_use_tool":
                request = decode(params, wire.ToolRequest, what=method)
                return await self._running().permissions.can_use_tool(request)
        refusal = Notice(f"refused the Claude CLI's unknown request {method!r}")
        self._running().notices.give(refusal)
        return await super().on_request(method, params, id)

    def on_noise(self, line: bytes) -> None:
        self.warnings.on_noise(line)

    def on_close(self, failure: HostError) -> None:
        if self.listener is not None:
            self.listener.done.set()

    def _running(self) -> Listener:
        if self.listener is None:
            raise RpcError(INVALID_REQUEST, "no turn is running")
        return self.listener

    async def _call_tool(self, call: ToolCall) -> ToolResult:
        return await self._running().host.call_tool(call)


class VersionQuery(Connection):
    """Runs the CLI with `--version`, to explain a failed start.

    A release that is too old rejects our flags, or leaves its version out of the handshake.
    """

    def __init__(
        self, command: Sequence[str], *, context: HarnessContext, settings: HarnessSettings
    ) -> None:
        super().__init__("claude-cli", [*command, "--version"], context=context, settings=settings)
        self._said: list[bytes] = []
        self._ended = anyio.Event()

    async def ask(self) -> str | None:
        try:
            await self.start()
            with anyio.move_on_after(min(self.request_timeout, 2)):
                await self._ended.wait()
        finally:
            await self.aclose()
        return self._said[0].decode(errors="replace") if self._said else None

    def on_noise(self, line: bytes) -> None:
        if line.rstrip().endswith(b"(Claude Code)"):
            self._said = line.split()

    def on_close(self, failure: HostError) -> None:
        self._ended.set()
