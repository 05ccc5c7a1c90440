"""One running CLI, which holds one thread."""

import uuid
from collections.abc import Sequence
from contextlib import suppress

import anyio
from msgspec import Raw
from msgspec.structs import replace

from harness_claude import _wire as wire
from harness_claude._account import PIPED
from harness_claude._launch import Launch
from harness_claude._turn import Turn
from harness_protocol import (
    AttemptResult,
    HarnessContext,
    HarnessSettings,
    HostError,
    Media,
    ToolCall,
    ToolResult,
)
from harness_protocol.errors import HandshakeError
from harness_protocol.mcp_tools import McpTools
from harness_protocol.transport import (
    INVALID_REQUEST,
    Connection,
    RequestId,
    RpcError,
    decode,
    require_version,
)

# The first release that can be told to take a prompt as plain text.
MIN_VERSION = "2.1.248"
INTERRUPT_SECONDS = 1.0

# A hook may wait for a person. The host's own timeout bounds the turn.
_HOOK = {"hookCallbackIds": ["gate"], "onFailure": "block", "timeout": 14 * 24 * 3600}
# Past this size, the most that the CLI accepts, it gives the model a file's path for a result.
_TOOL_META = {"anthropic/maxResultSizeChars": 500_000}


def check_version(found: str | None, settings: HarnessSettings, program: str) -> str:
    version = require_version(found, MIN_VERSION, program=program)
    return require_version(version, settings.min_version or MIN_VERSION, program=program)


class Cli(Connection):
    """`revision` is the last attempt that it ran. `thread_is_lost` explains a failed start."""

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
        self.turn: Turn | None = None
        self._greeted = self._noise_is_unreported = False
        self._mcp = McpTools(
            launch.tools, self._call_tool, tool_meta=_TOOL_META, call_id_key="claudecode/toolUseId"
        )

    async def handshake(self) -> None:
        params = {
            "hooks": {"PreToolUse": [_HOOK]},
            "appendSystemPrompt": self.launch.instructions,
            "systemPromptSnapshot": False,  # Or a resumed thread keeps its first instructions.
        }
        self.greeting = greeting = await self.request("initialize", params, wire.Greeting)
        self._greeted = True
        version = check_version(greeting.claude_code_version, self.settings, self.name)
        if not (greeting.hook_on_failure_supported and greeting.hooks_applied):
            raise HandshakeError(
                f"{self.name} is version {version}, which would run a tool whose check failed;"
                " upgrade it with `claude update`"
            )

    def begin(self, turn: Turn) -> None:
        self.turn, self.revision = turn, turn.attempt.id
        if self._noise_is_unreported:
            self.on_noise(b"")

    def prompt(self, text: str, images: Sequence[Media] = ()) -> None:
        """Send a user message, in which the CLI expands no `/command` and no `@file`."""
        content = [*map(_image, images), *([{"type": "text", "text": text}] if text else [])]
        self._send_user(content if images else text, client_composed=True)

    def compact(self, missed: str) -> None:
        """Add what the thread missed, without asking the model; then have it summarised."""
        if missed:
            self._send_user(missed, client_composed=True, shouldQuery=False)
        self._send_user("/compact")

    async def wait_result(self) -> AttemptResult:
        turn = self._running()
        await self.wait_alive(turn.done, self._ask_state)
        if turn.translator.result is None:
            self.check()
        assert turn.translator.result is not None
        return turn.translator.result

    async def stop(self) -> None:
        """Interrupt the turn, so that the thread records it; then end the whole process tree."""
        self.turn = None
        try:
            with anyio.move_on_after(INTERRUPT_SECONDS, shield=True), suppress(HostError):
                await self.request("interrupt", {"cancel_queued": True}, object, lane="urgent")
        finally:
            await self.aclose()

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "control_cancel_request":
            self.cancel_request(decode(params, wire.CancelRequest, what=method).request_id)
        elif self.turn is not None:
            self.turn.feed(method, params)
        elif method == "result" and not self._greeted:  # How the CLI refuses to resume.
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
                return await self._running().gate.before_tool(callback.input)
            case "can_use_tool":
                request = decode(params, wire.ToolRequest, what=method)
                return await self._running().gate.can_use_tool(request)
        self._running().warn_once(f"refused the Claude CLI's unknown request {method!r}")
        return await super().on_request(method, params, id)

    def on_noise(self, line: bytes) -> None:
        self._noise_is_unreported = self.turn is None
        if self.turn is not None:
            self.turn.warn_once("skipped output of the Claude CLI that is not a message")

    def on_close(self, failure: HostError) -> None:
        if self.turn is not None:
            self.turn.done.set()

    def _send_user(self, content: object, **flags: bool) -> None:
        id = str(uuid.uuid4())
        self.notify("user", {"uuid": id, "message": {"role": "user", "content": content}, **flags})
        self._running().translator.prompts.add(id)

    def _running(self) -> Turn:
        if self.turn is None:
            raise RpcError(INVALID_REQUEST, "no turn is running")
        return self.turn

    async def _call_tool(self, call: ToolCall) -> ToolResult:
        return await self._running().host.call_tool(call)

    async def _ask_state(self) -> None:
        turn = self._running()
        if turn.translator.tip is None:
            await self.request("get_binary_version", {}, object, lane="urgent")
            return
        # Only `initialize` tells the state. It also re-sends open requests, of which there are
        # none after an answer.
        state = await self.request("initialize", {}, wire.Greeting, lane="urgent")
        if state.session_state == "idle":
            turn.translator.end_unannounced()
            turn.done.set()


class VersionQuery(Connection):
    """Runs `--version`, which works on a release too old to take our flags or to name itself."""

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


def _image(media: Media) -> wire.Json:
    source = {"type": "base64", "media_type": media.mime_type, "data": media.base64}
    return {"type": "image", "source": source}
