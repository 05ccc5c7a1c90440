"""The harness as the host sees it. The driver is imported only when the harness is opened."""

from typing import TYPE_CHECKING

from harness_claude._program import find_command, how_to_install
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
    from harness_protocol.transport import ReplayRules


class ClaudeHarness(Harness):
    """Runs pinned Anthropic Messages routes on the Claude CLI, with a child for each session."""

    id = "claude-cli"
    label = "Claude CLI"
    placement = "child process"
    contract = Contract(
        history="harness",
        access=ACCESS_LEVELS,
        host_tools=True,
        native_tool_hooks=True,
        approvals=True,
        questions=True,
        steering=True,
        images=True,
        compaction="summary",
        unsupported=("request params", "background commands"),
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
    )

    def __init__(self, settings: HarnessSettings) -> None:
        self._settings = settings

    def supports(self, route: Route, *, pinned: bool) -> Support:
        if not pinned:
            return Support(False, reason="runs only when pinned")
        if route.api != "anthropic-messages":
            return Support(False, reason=f"needs the api anthropic-messages, not {route.api}")
        if route.params:
            return Support(False, reason="cannot send the route's params")
        missing = None if find_command(self._settings) else how_to_install(self._settings)
        return Support(True, self._settings.priority, "an Anthropic Messages route", missing)

    def replay_rules(self) -> "ReplayRules":
        from harness_claude._replay_rules import ClaudeRules

        return ClaudeRules()

    async def open(self, context: HarnessContext) -> None:
        from harness_claude._driver import Driver

        self._driver = Driver(context, self._settings, self._on_version)

    async def aclose(self) -> None:
        await self._driver.aclose()

    async def inspect(self, route: Route | None) -> Report:
        return await self._driver.inspect(route)

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self._driver.run(attempt, host)

    async def compact(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self._driver.run(attempt, host, compact=True)

    def binds_again(self, binding: Binding) -> bool:
        return hasattr(self, "_driver") and self._driver.binds_again(binding)

    async def steer(self, attempt_id: str, text: str) -> bool:
        return await self._driver.steer(attempt_id, text)

    async def reset(self, session: str, binding: Binding | None) -> None:
        await self._driver.reset(session, binding)

    def _on_version(self, version: str | None) -> None:
        self.version = version
