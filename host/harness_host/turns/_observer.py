"""Reporting what an attempt does to the trace, the hooks and the budget."""

from typing import TYPE_CHECKING

from msgspec import UNSET, Struct

from harness_host.plugins._hooks import HookQueue
from harness_host.telemetry._tracing import UNTRACED, Span
from harness_host.turns._budget import Budget
from harness_protocol import ToolCall, ToolResult, events
from harness_protocol.hooks import CompactionEvent, ToolResultEvent, TurnContext

if TYPE_CHECKING:
    from opentelemetry import trace

    from harness_host.telemetry._spans import TurnTrace


class Observer(Struct):
    """Gives each call a span if the turn is traced, and queues the observer hooks."""

    context: TurnContext
    turn_trace: "TurnTrace | None"
    hook_queue: HookQueue
    budget: Budget
    _running: dict[str, events.ToolStarted] = {}
    _spans: "dict[str, trace.Span]" = {}

    def span_of(self, item_id: str) -> Span:
        return Span(self._spans[item_id]) if item_id in self._spans else UNTRACED

    def observe(self, event: events.HarnessEvent) -> None:
        self.budget.observe(event)
        match event:
            case events.ToolStarted():
                self._running[event.item_id] = event
                if self.turn_trace is not None:
                    self._spans[event.item_id] = self.turn_trace.start_tool(event)
            case events.ToolFinished():
                self._finished(event)
            case events.ModelCall() if self.turn_trace is not None:
                self.turn_trace.add_model_call(event)
            case events.Compaction(phase="started"):
                self.hook_queue.add(
                    "before_compaction", CompactionEvent(self.context, event.summary)
                )
            case events.Compaction():
                self.hook_queue.add(
                    "after_compaction", CompactionEvent(self.context, event.summary)
                )

    def _finished(self, end: events.ToolFinished) -> None:
        started = self._running.pop(end.item_id)
        if self.turn_trace is not None:
            self.turn_trace.end_tool(self._spans.pop(end.item_id), started, end)
        if started.native:  # For a host tool, the pipeline has already run the hook.
            subagent = started.subagent or UNSET
            call = ToolCall(started.item_id, started.name, started.arguments, subagent=subagent)
            result = ToolResult(end.output, end.media, is_error=end.status != "completed")
            self.hook_queue.add(
                "after_tool_call", ToolResultEvent(self.context, call, True, result)
            )
