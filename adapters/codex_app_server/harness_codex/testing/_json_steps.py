"""The JSON forms of the steps that only the fake app-server can play."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from harness_codex.testing import _steps
from harness_protocol.script import Step
from harness_protocol.script_file import JsonStep


class FaultStep(JsonStep, frozen=True):
    """Misbehave here. Only fake-codex plays this step."""

    fault: Annotated[str, Meta(extra_json_schema={"enum": list(_steps.TURN_FAULTS)})]

    def step(self) -> Step:
        if self.fault in _steps.PROCESS_FAULTS:
            advice = f"use --fault {self.fault} or FAKE_CODEX_FAULT"
            raise ValueError(f"{self.fault!r} is a fault of the process: {advice}")
        return _steps.fault(self.fault)


class McpCallStep(JsonStep, frozen=True):
    """Call a tool of the MCP server with this name. Only fake-codex plays this step."""

    server: str = field(name="mcp_call")
    tool: str
    arguments: dict[str, Any] = {}
    result: str = ""

    def step(self) -> Step:
        return _steps.McpCall(self.server, self.tool, self.arguments, self.result)


class WebSearchStep(JsonStep, frozen=True):
    """Search the web for this. Only fake-codex plays this step."""

    query: str = field(name="web_search")

    def step(self) -> Step:
        return _steps.web_search(self.query)


class ElicitStep(JsonStep, frozen=True):
    """Have an MCP server ask for a form with these fields. Only fake-codex plays this step."""

    elicit: str
    properties: dict[str, dict[str, Any]] = {}

    def step(self) -> Step:
        return _steps.Elicit(self.elicit, {"type": "object", "properties": self.properties})


class CompactionStep(JsonStep, frozen=True):
    """Compact the thread. Only fake-codex plays this step."""

    compaction: Literal[True]

    def step(self) -> Step:
        return _steps.compaction()


class FloodStep(JsonStep, frozen=True):
    """Answer in this many deltas, which ends the turn. Only fake-codex plays this step."""

    flood: Annotated[int, Meta(ge=0, le=10_000_000)]

    def step(self) -> Step:
        return _steps.flood(self.flood)


class NotifyStep(JsonStep, frozen=True):
    """Send a notification with this method. Only fake-codex plays this step."""

    notify: str
    params: dict[str, Any] = {}

    def step(self) -> Step:
        return _steps.Notify(self.notify, self.params)


OWN_STEPS: tuple[type[JsonStep], ...] = (
    FaultStep,
    McpCallStep,
    WebSearchStep,
    ElicitStep,
    CompactionStep,
    FloodStep,
    NotifyStep,
)
