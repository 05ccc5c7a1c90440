"""The harness. Every host imports it, so the loop and the SDKs wait for the first turn."""

from typing import TYPE_CHECKING

from harness_embedded._clients import Clients
from harness_embedded._settings import Settings
from harness_protocol import (
    ACCESS_LEVELS,
    Attempt,
    AttemptResult,
    AuthState,
    Contract,
    Harness,
    HarnessContext,
    HostLink,
    Report,
    Route,
    Support,
    __version__,
)
from harness_protocol.errors import HostError

if TYPE_CHECKING:
    from harness_embedded._loop import Loop


class EmbeddedHarness(Harness):
    id = "embedded"
    label = "Embedded"
    aliases = ("openclaw", "pi")
    version = __version__
    contract = Contract(
        loop="host",
        history="host",
        access=ACCESS_LEVELS,
        host_tools=True,
        native_tool_hooks=True,
        approvals=True,
        steering=True,
        images=True,
        output_schema=True,
        compaction="summary",
        reserved_names=("read", "write", "edit", "exec", "update_plan"),
        unsupported=("an OS sandbox for exec", "web search"),
    )

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running: dict[str, Loop] = {}

    def supports(self, route: Route, *, pinned: bool) -> Support:
        return Support(pinned, reason="" if pinned else "runs what no other runtime claims")

    async def open(self, context: HarnessContext) -> None:
        self._clients = Clients(context.secrets)

    async def aclose(self) -> None:
        await self._clients.aclose()

    async def inspect(self, route: Route | None) -> Report:
        from harness_embedded._endpoint import Endpoint

        if route is None:
            return Report(auth=AuthState("unknown", "each provider has its own key"))
        try:
            return Report(auth=AuthState("ready", Endpoint.of(route).key_source))
        except HostError as error:
            return Report(auth=AuthState("missing", error.message))

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        loop = self._running[attempt.id] = self._loop(attempt, host)
        try:
            return await loop.run()
        finally:
            del self._running[attempt.id]

    async def steer(self, attempt_id: str, text: str) -> bool:
        if loop := self._running.get(attempt_id):
            loop.steer(text)
        return loop is not None

    async def compact(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self._loop(attempt, host).compact()

    def _loop(self, attempt: Attempt, host: HostLink) -> "Loop":
        from harness_embedded._loop import Loop

        return Loop(attempt, host, self._clients, self._settings)
