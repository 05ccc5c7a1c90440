"""The harness. Every host imports it, so the loop and the SDKs wait for the first turn."""

from harness_protocol import (
    ACCESS_LEVELS,
    Attempt,
    AttemptResult,
    Contract,
    Harness,
    HostLink,
    Route,
    Support,
    __version__,
)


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

    def supports(self, route: Route, *, pinned: bool) -> Support:
        return Support(pinned, reason="" if pinned else "runs what no other runtime claims")

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        raise NotImplementedError
