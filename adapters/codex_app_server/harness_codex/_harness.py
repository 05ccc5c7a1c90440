"""The harness as the host sees it. All that talks to Codex is imported when first used."""

from harness_codex._program import find_program, why_missing
from harness_codex._routes import why_not
from harness_protocol import (
    ACCESS_LEVELS,
    Attempt,
    AttemptResult,
    Contract,
    Harness,
    HarnessSettings,
    HostLink,
    Route,
    Support,
)


class CodexHarness(Harness):
    id = "codex"
    label = "OpenAI Codex"
    aliases = ("codex-app-server",)
    placement = "child process"
    contract = Contract(history="harness", access=ACCESS_LEVELS)

    def __init__(self, settings: HarnessSettings | None = None) -> None:
        self._settings = settings or HarnessSettings()

    def supports(self, route: Route, *, pinned: bool) -> Support:
        if reason := why_not(route, pinned=pinned):
            return Support(False, reason=reason)
        missing = None if find_program(self._settings) else why_missing(self._settings)
        return Support(True, 100, "Codex runs this Responses route", missing)

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        raise NotImplementedError
