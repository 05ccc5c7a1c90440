"""One Claude CLI child: its handshake, and the routing of its messages to the running attempt."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import anyio
import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from harness_claude import _wire as wire
from harness_claude._config import PLACE
from harness_claude._folder import ThreadFolder, as_storage_error
from harness_claude._launch import OWN_SETTINGS, Launch
from harness_claude._permissions import Permissions
from harness_claude._sandbox import cannot_start, check_applied
from harness_claude._shell import carriers, shell_setup
from harness_claude._skills import write_plugin
from harness_claude._usage import total_of
from harness_claude._user import bad_settings
from harness_claude._variables import HEADERS, PIPED, chosen_clouds
from harness_claude._version import check_version
from harness_protocol import (
    HarnessContext,
    HarnessSettings,
    HostError,
    HostLink,
    TokenUsage,
    ToolCall,
    ToolResult,
    run_in_thread,
)
from harness_protocol.deadlines import EXIT_GRACE_SECONDS, NATIVE_STOP_SECONDS, TERM_GRACE_SECONDS
from harness_protocol.errors import AbortedError, ConfigError, HandshakeError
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
    request_at_start,
)

# Every interrupt is followed by ending the child. One that has stopped within the first of these
# times can still be closed in order. One that has not is killed, after the second at the latest.
INTERRUPT_SECONDS = NATIVE_STOP_SECONDS - EXIT_GRACE_SECONDS - TERM_GRACE_SECONDS - 0.1
_LONGEST_INTERRUPT_SECONDS = NATIVE_STOP_SECONDS - 1

# A hook may wait for a person. The host's own timeout bounds the turn.
_HOOK = {"hookCallbackIds": ["gate"], "onFailure": "block", "timeout": 14 * 24 * 3600}
_AFTER_GLOB = {"matcher": "Glob", "hookCallbackIds": ["glob"], "onFailure": "block"}
_BEFORE_MODEL = {"hookCallbackIds": ["meter"]}
# With a sandbox, one bad setting stops the CLI before the handshake, and only this names it.
_INVALID = re.compile(r"failed validation[^(]*\(([\w.]+)")
# The CLI writes a larger result to a file, and shows the model only the path. It accepts no higher
# limit than this.
_TOOL_META = {"anthropic/maxResultSizeChars": 500_000}


class Listener(Protocol):
    """The attempt that is running on the child. See `ClaudeAttempt`."""

    host: HostLink
    permissions: Permissions
    notices: Notices
    done: anyio.Event

    def feed(self, kind: str, frame: Raw) -> None: ...

    async def meter(self) -> None: ...


class ClaudeConnection(Connection):
    """A running CLI. It holds one thread, and runs one attempt at a time.

    `revision` is the id of the last attempt that it ran. `thread_is_lost` says that it failed to
    start because it could not resume its thread. `on_gone` is called once it has exited.
    `applied` is what it has made of its flags and settings, and `settings_error` says why it runs
    without the user's. `spent` is the thread's usage as of its last result, if we know it.
    """

    dialect = wire.ControlDialect()

    def __init__(
        self,
        command: Sequence[str],
        launch: Launch,
        folder: ThreadFolder,
        thread_flags: Sequence[str],
        *,
        on_gone: Callable[["ClaudeConnection"], None],
        context: HarnessContext,
        settings: HarnessSettings,
    ) -> None:
        env = launch.env | (folder.env if launch.account.users_home is None else {})
        env |= {"CLAUDE_ENV_FILE": str(folder.shell_setup)} | carriers(launch.shell_env)
        # For a cloud's gateway, the CLI takes a key only from its environment.
        secrets = [] if chosen_clouds(env) else list(filter(env.get, PIPED))
        piped = {PIPED[name]: env.pop(name) for name in secrets}
        # The user's settings can hold secrets, so they are kept off the command line.
        self._given = launch.all_settings(folder)
        is_plain = self._given == OWN_SETTINGS
        given = msgspec.json.encode(OWN_SETTINGS).decode() if is_plain else folder.settings
        super().__init__(
            "claude-cli",
            [*command, *launch.arguments(folder), f"--settings={given}", *thread_flags],
            context=context,
            settings=replace(settings, env=env),
            piped=piped,
            cwd=launch.workspace,
        )
        headers = (line.partition(":") for line in env.get(HEADERS, "").splitlines())
        context.secrets.add_named({name: value.strip() for name, _, value in headers})
        self.launch, self.folder = launch, folder
        self._on_gone = on_gone
        self.greeting, self.applied = wire.Greeting(), wire.Settings()
        self.settings_error: ConfigError | None = None
        self.revision = ""
        self.spent: TokenUsage | None = None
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

    async def start(self) -> None:
        self.check()  # It may have been closed while it waited for its start.
        launch, folder = self.launch, self.folder
        try:
            folder.make(shell_setup(launch, folder))
            if self._given != OWN_SETTINGS:
                folder.write_settings(self._given)
            with as_storage_error(f"write {folder.plugin}"):
                write_plugin(folder.plugin, launch.skills)
        except HostError as error:
            self.fail(error)
            raise
        for file in launch.files:
            self.origin.add_file(file)
        self.origin.add(folder.is_intact)
        await super().start()

    async def aclose(self) -> None:
        await super().aclose()
        with anyio.CancelScope(shield=True):
            await run_in_thread(self.folder.tidy)
        self._on_gone(self)

    async def handshake(self) -> None:
        params = {
            "hooks": {
                "PreToolUse": [_HOOK],
                "PostToolUse": [_AFTER_GLOB],
                "PostToolBatch": [_BEFORE_MODEL],
            },
            "appendSubagentSystemPrompt": self.launch.subagent_instructions,
            "forwardSubagentText": True,  # Else we miss the calls of a subagent's own subagents.
            "appendSystemPrompt": self.launch.instructions,
            "systemPromptSnapshot": False,  # Else a resumed thread keeps its old instructions.
        }
        self.greeting = greeting = await request_at_start(self, "initialize", params, wire.Greeting)
        self._greeted = True
        version = check_version(greeting.claude_code_version, self.settings, self.name)
        if not (greeting.hook_on_failure_supported and greeting.hooks_applied):
            raise HandshakeError(
                f"{self.name} is version {version}, which would run a tool whose check failed;"
                " upgrade it with `claude update`"
            )
        self.applied = await request_at_start(self, "get_settings", {}, wire.Settings)
        for error in self.applied.errors:
            if error.file.endswith(self.folder.settings.name):
                await self._on_bad_settings(error)
        if self.launch.sandbox is not None:
            check_applied(self._given["sandbox"], self.applied.effective.get("sandbox", {}))
            if not greeting.sandbox_enabled:
                raise cannot_start(
                    "it says that its sandbox is off; upgrade it with `claude update`"
                )

    async def _on_bad_settings(self, error: wire.SettingsError) -> None:
        """The CLI has dropped the whole file that we gave it, with our own settings in it."""
        launch = self.launch
        if error.path.partition(".")[0] in launch.config:
            raise ConfigError(f"the Claude CLI refuses {PLACE}.{error.path}: {error.message}")
        self.settings_error = bad_settings(launch.settings_file, f"{error.path}: {error.message}")
        if launch.needs_settings or launch.sandbox is not None or launch.config:
            raise self.settings_error
        own = launch.own_settings(self.folder)
        await request_at_start(self, "apply_flag_settings", {"settings": own}, object)

    async def totals(self) -> TokenUsage | None:
        """All that the thread has used so far. None if this release of the CLI cannot tell."""
        with suppress(RpcError):
            params = {"skip_behaviors": True}
            spending = await self.request("get_usage", params, wire.Spending)
            return total_of(spending.session.model_usage.values())
        return None

    async def stop(self, ended: anyio.Event) -> None:
        """Interrupt the turn, so that the thread records it; then end the whole process tree.

        A child that has not `ended` its turn in time may not have read the interrupt, so it gets no
        more time to run.
        """
        late = anyio.current_time() + INTERRUPT_SECONDS
        try:
            with anyio.move_on_after(_LONGEST_INTERRUPT_SECONDS, shield=True), suppress(HostError):
                await self.request("interrupt", {"cancel_queued": True}, object, lane="urgent")
                await ended.wait()
        finally:
            if not ended.is_set() or anyio.current_time() > late:
                self.fail(AbortedError(f"{self.name} did not stop in time"))
            await self.aclose()

    def on_notification(self, method: str, params: Raw) -> None:
        if method == "control_cancel_request":
            self.cancel_request(decode(params, wire.CancelRequest, what=method).request_id)
        elif self.listener is not None:
            self.listener.feed(method, params)
        elif method == "result" and not self._greeted:
            self._on_refusal(decode(params, wire.Result, what=method))

    def _on_refusal(self, result: wire.Result) -> None:
        """The CLI will not start: it cannot provide a sandbox, or cannot resume its thread."""
        said = "; ".join(result.errors)
        if "sandbox" not in (result.startup_failure_reason or ""):
            self.thread_is_lost = True
            self.fail(HandshakeError(f"{self.name} did not start: {said}"))
        elif (bad := _INVALID.search(said)) and bad[1].partition(".")[0] in self.launch.config:
            self.fail(ConfigError(f"the Claude CLI refuses {PLACE}.{bad[1]}: {said}"))
        elif self.launch.sandbox is not None and not bad:
            self.fail(cannot_start(said))
        elif "sandbox" in self.launch.config and not bad:
            self.fail(ConfigError(f"the Claude CLI refuses {PLACE}.sandbox: {said}"))
        else:
            self.fail(bad_settings(self.launch.settings_file, said))

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        match method:
            case "mcp_message":
                reply = await self._mcp.answer(decode(params, wire.McpMessage, what=method).message)
                return {"mcp_response": reply or {"jsonrpc": "2.0", "result": {}}}
            case "hook_callback":
                callback = decode(params, wire.HookCallback, what=method)
                if callback.callback_id == "glob":
                    return self._running().permissions.after_glob(callback.input)
                if callback.callback_id == "meter":
                    await self._running().meter()
                    return {}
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
        running = self._running()
        subagent = running.permissions.subagent_of(call.id) or UNSET
        return await running.host.call_tool(replace(call, subagent=subagent))
