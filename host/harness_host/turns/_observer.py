"""Reporting an attempt's tool calls and compactions to the tracer and to the observer hooks."""

from msgspec import Struct

from harness_host.plugins._hooks import HookQueue
from harness_host.telemetry._tracing import UNTRACED, Span
from harness_protocol import ToolCall, ToolResult, events
from harness_protocol.hooks import CompactionEvent, ToolResultEvent, TurnContext


class Observer(Struct):
    """Gives each tool call a span under the attempt's `span`, and queues the hooks."""

    context: TurnContext
    span: Span
    hook_queue: HookQueue
    _running: dict[str, tuple[events.ToolStarted, Span]] = {}

    def span_of(self, item_id: str) -> Span:
        return self._running[item_id][1] if item_id in self._running else UNTRACED

    def observe(self, event: events.HarnessEvent) -> None:
        match event:
            case events.ToolStarted():
                self._running[event.item_id] = event, self.span.of_tool(event)
            case events.ToolFinished():
                self._finished(event)
            case events.Compaction(phase="started"):
                self.hook_queue.add(
                    "before_compaction", CompactionEvent(self.context, event.summary)
                )
            case events.Compaction():
                self.hook_queue.add(
                    "after_compaction", CompactionEvent(self.context, event.summary)
                )

    def _finished(self, end: events.ToolFinished) -> None:
        started, span = self._running.pop(end.item_id)
        failed = end.status != "completed"
        span.end(end.status if failed else None)
        if started.native:  # For a host tool, the pipeline has already run the hook.
            call = ToolCall(started.item_id, started.name, started.arguments)
            result = ToolResult(end.output, end.media, is_error=failed)
            self.hook_queue.add(
                "after_tool_call", ToolResultEvent(self.context, call, True, result)
            )
