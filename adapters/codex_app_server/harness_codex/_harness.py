"""The harness as the host sees it. The driver is imported only when it is first needed."""

from typing import TYPE_CHECKING

from harness_codex._program import Program, find_program, why_missing
from harness_codex._routes import why_not
from harness_protocol import (
    ACCESS_LEVELS,
    Attempt,
    AttemptResult,
    Binding,
    Contract,
    Harness,
    HarnessContext,
    HarnessSettings,
    HostLink,
    Report,
    Route,
    Support,
)

if TYPE_CHECKING:
    from harness_codex._children import Children
    from harness_codex._driver import Driver
    from harness_protocol.transport import ReplayRules

# Codex accepts a host tool with one of these names, and then may run its own.
_NATIVE_NAMES = (
    "Bash apply_patch close_agent exec exec_command image_generation list_agent_models "
    "list_mcp_resource_templates list_mcp_resources local_shell read_mcp_resource "
    "request_permissions request_user_input resume_agent send_input shell shell_command "
    "spawn_agent tool_search update_plan view_image wait_agent web_search write_stdin"
)


class CodexHarness(Harness):
    """Runs turns on `codex app-server`. One child serves all the sessions of an account."""

    id = "codex"
    label = "OpenAI Codex"
    aliases = ("codex-app-server",)
    placement = "child process"

    def __init__(self, settings: HarnessSettings | None = None) -> None:
        self._settings = settings or HarnessSettings()
        self._program: Program | None = None
        self._children: Children | None = None
        self._driver: Driver | None = None
        self.contract = Contract(
            history="harness",
            access=ACCESS_LEVELS,
            host_tools=True,
            native_tool_hooks=True,
            approvals=True,
            questions=True,
            steering=True,
            images=True,
            output_schema=True,
            compaction="events",
            turns_per_child=self._settings.max_threads,
            reserved_names=tuple(_NATIVE_NAMES.split()),
            project_instructions=True,
            os_sandbox=True,
            network=True,
            writable=True,
            env=True,
            skills=True,
            files=True,
            max_tokens=True,
            max_tool_calls=True,
            credentials=True,
            config=True,
            branch=True,
            unsupported=(
                "request params",
                "rewriting a native tool's arguments or result",
                "the text of a compaction's summary",
            ),
        )

    @property
    def version(self) -> str | None:  # type: ignore[override]
        return self._driver.version if self._driver else None

    def supports(self, route: Route, *, pinned: bool) -> Support:
        if reason := why_not(route, pinned=pinned):
            return Support(False, reason=reason)
        missing = None if self._find_program() else why_missing(self._settings)
        return Support(True, 100, "Codex runs this Responses route", missing)

    def replay_rules(self) -> "ReplayRules":
        from harness_codex._replay_rules import CodexRules

        return CodexRules()

    async def open(self, context: HarnessContext) -> None:
        from harness_codex._eraser import Eraser

        self._context = context
        self._eraser = Eraser(context)

    async def aclose(self) -> None:
        if self._driver:
            await self._driver.aclose()
        elif self._children:
            await self._children.pool.aclose()
        if hasattr(self, "_eraser"):  # It may be closed without ever being opened.
            await self._eraser.aclose()

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        with self._eraser.using_home():
            return await self._require_driver(attempt).run(attempt, host, compact=False)

    async def compact(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        with self._eraser.using_home():
            return await self._require_driver().run(attempt, host, compact=True)

    def binds_again(self, binding: Binding) -> bool:
        return self._driver is not None and self._driver.binds_again(binding)

    async def steer(self, attempt_id: str, text: str) -> bool:
        return self._driver is not None and await self._driver.steer(attempt_id, text)

    async def reset(self, session: str, binding: Binding | None) -> None:
        if self._driver and binding:
            await self._driver.unload(binding.thread)
        await self._eraser.erase(session)

    async def inspect(self, route: Route | None) -> Report:
        with self._eraser.using_home():
            return await self._require_driver().inspect(route or Route(provider="openai", model=""))

    def _find_program(self) -> Program | None:
        self._program = self._program or find_program(self._settings)
        return self._program

    def _require_driver(self, first: Attempt | None = None) -> "Driver":
        if self._driver is None:
            from harness_codex._children import Children

            # If the driver's import fails, the next attempt must not spawn a second child.
            self._children = self._children or Children(self._context, self._settings)
            if first is not None:  # Codex then starts up while the rest is imported.
                self._children.spawn_first(first)
            from harness_codex._driver import Driver

            self._driver = Driver(self._children, self._settings, self._context.state_dir)
        return self._driver
