"""The harness as the host sees it. The loop and the SDKs are imported at the first turn."""

from typing import TYPE_CHECKING

from harness_embedded._pool import ConnectionPool
from harness_embedded._settings import Settings
from harness_protocol import (
    ACCESS_LEVELS,
    Attempt,
    AttemptResult,
    AuthState,
    Binding,
    Contract,
    Harness,
    HarnessContext,
    HostLink,
    Report,
    Route,
    Support,
    __version__,
)
from harness_protocol.errors import HostError, SelectionError

if TYPE_CHECKING:
    from harness_embedded._attempt import EmbeddedAttempt
    from harness_embedded._past import Pasts
    from harness_protocol.transport import ReplayRules


class EmbeddedHarness(Harness):
    """Runs turns in this process, with a loop of our own on a plain model API."""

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
        unsupported=("web search",),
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
    )

    def __init__(self, settings: Settings, *, has_native_config: bool = False) -> None:
        self._settings, self._has_native_config = settings, has_native_config
        self._running: dict[str, EmbeddedAttempt] = {}
        self._pasts: Pasts | None = None

    def supports(self, route: Route, *, pinned: bool) -> Support:
        return Support(pinned, reason="" if pinned else "runs what no other runtime claims")

    def replay_rules(self) -> "ReplayRules":
        from harness_embedded._replayed import EmbeddedRules

        return EmbeddedRules()

    async def open(self, context: HarnessContext) -> None:
        self._pool = ConnectionPool(context.secrets)
        self._context = context

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def negotiate(self) -> None:
        if self._has_native_config:
            raise SelectionError(
                "runtime embedded cannot take harnesses.embedded.config, since it has no program; "
                "put a request's fields in models.providers.<id>.params, and the loop's limits in "
                "plugins.entries.embedded.config"
            )

    async def inspect(self, route: Route | None) -> Report:
        from harness_embedded._shell import sandbox_problem_here

        await self.negotiate()
        return Report(auth=_auth(route), sandbox_problem=await sandbox_problem_here())

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        running = self._running[attempt.id] = self._new_attempt(attempt, host)
        try:
            return await running.run()
        finally:
            del self._running[attempt.id]

    async def steer(self, attempt_id: str, text: str) -> bool:
        if running := self._running.get(attempt_id):
            running.steer(text)
        return running is not None

    async def compact(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self._new_attempt(attempt, host).compact()

    async def reset(self, session: str, binding: Binding | None) -> None:
        if self._pasts is not None:
            self._pasts.forget(session)

    def _new_attempt(self, attempt: Attempt, host: HostLink) -> "EmbeddedAttempt":
        from harness_embedded._attempt import EmbeddedAttempt
        from harness_embedded._past import Pasts

        self._pasts = self._pasts or Pasts(self._context.tasks)
        return EmbeddedAttempt(
            attempt, host, self._pool, self._pasts, self._settings, self._context
        )


def _auth(route: Route | None) -> AuthState:
    from harness_embedded._endpoint import Endpoint

    if route is None:
        return AuthState("unknown", "each provider has its own key")
    try:
        return AuthState("ready", Endpoint.of(route).key_source)
    except HostError as error:
        return AuthState("missing", error.message)
