"""The harness as the host sees it. The driver is imported only when it is first needed."""

from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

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
from harness_protocol.errors import SelectionError
from harness_protocol.transport import ReplayRules, configured_support

if TYPE_CHECKING:
    from harness_acp._driver import Driver
    from harness_protocol._acp import Greeting

# Agents that ask before they act still read and search without asking.
_NEVER_ASKED = ("read", "web_search")


class AcpHarness(Harness):
    """An agent that speaks ACP 1 on the stdio of `settings.command`, with a child per session."""

    placement = "child process"

    def __init__(self, id: str, settings: HarnessSettings) -> None:
        self.id, self.label, self._settings = id, f"{id} (ACP)", settings
        self.contract = Contract(
            history="harness",
            access=ACCESS_LEVELS if settings.asks_first else ("full",),
            host_tools=True,
            native_tool_hooks=settings.asks_first,
            approvals=True,
            questions=True,
            steering=True,
            images=True,
            compaction="summary",
            # Only a running agent tells us which one it is. `require_options` then has the say.
            project_instructions=True,
            network=True,
            writable=True,
            env=True,
            skills=True,
            files=True,
            max_tool_calls=True,
            credentials=True,
            unsupported=(
                "hooks on native tools that the agent runs without asking",
                "denying read or web_search",
                "compaction on request",
                "recovery of a lost end of turn",
                "some options, depending on the agent",
            ),
        )

    def supports(self, route: Route, *, pinned: bool) -> Support:
        return configured_support(self.id, self._settings, route, pinned=pinned)

    def replay_rules(self) -> ReplayRules:
        from harness_acp._replay_rules import AcpRules

        return AcpRules()

    async def open(self, context: HarnessContext) -> None:
        self._context = context

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        if unseen := [tool for tool in _NEVER_ASKED if tool in attempt.denied_tools]:
            raise SelectionError(
                f"runtime {self.id} cannot enforce a rule against {' or '.join(unseen)}, since ACP "
                "agents do that without asking; allow it here, and forbid it in the agent itself"
            )
        if attempt.network is False:
            raise SelectionError(
                f"runtime {self.id} cannot keep commands off the network, since it has no "
                "os_sandbox; leave network out, or use another runtime"
            )
        return await self._driver.run(attempt, host)

    async def steer(self, attempt_id: str, text: str) -> bool:
        return await self._driver.steer(attempt_id, text)

    async def inspect(self, route: Route | None) -> Report:
        return await self._driver.inspect()

    async def reset(self, session: str, binding: Binding | None) -> None:
        if binding is not None or "_driver" in vars(self):
            await self._driver.reset(session, binding)

    async def aclose(self) -> None:
        if "_driver" in vars(self):
            await self._driver.aclose()

    @cached_property
    def _driver(self) -> "Driver":
        from harness_acp._driver import Driver

        return Driver(self.id, self._context, self._settings, self._on_greeting)

    def _on_greeting(self, greeting: "Greeting") -> None:
        """Only a running agent can tell us its version, and whether it takes images and steers."""
        images = greeting.agent_capabilities.prompt_capabilities.image
        self.version = greeting.version
        self.contract = replace(self.contract, images=images, steering=greeting.steers)
