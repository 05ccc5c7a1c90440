"""Spans and observer hooks for the tools and compactions that pass in an attempt's events."""

from harness_host._tracing import UNTRACED, Span
from harness_host.turns._backlog import Backlog
from harness_protocol import ToolCall, ToolResult, events
from harness_protocol.hooks import CompactionEvent, ToolResultEvent, TurnContext


class Watcher:
    def __init__(self, turn: TurnContext, span: Span, backlog: Backlog) -> None:
        self._turn, self._span, self._backlog = turn, span, backlog
        self._running: dict[str, tuple[events.ToolStarted, Span]] = {}

    def span_of(self, item_id: str) -> Span:
        return self._running[item_id][1] if item_id in self._running else UNTRACED

    def observe(self, event: events.HarnessEvent) -> None:
        match event:
            case events.ToolStarted():
                self._running[event.item_id] = event, self._span.of_tool(event)
            case events.ToolFinished():
                self._finished(event)
            case events.Compaction(phase="started"):
                self._backlog.add("before_compaction", CompactionEvent(self._turn, event.summary))
            case events.Compaction():
                self._backlog.add("after_compaction", CompactionEvent(self._turn, event.summary))

    def _finished(self, end: events.ToolFinished) -> None:
        started, span = self._running.pop(end.item_id)
        failed = end.status != "completed"
        span.end(end.status if failed else None)
        if started.native:  # The pipeline tells the hooks of host tools itself.
            call = ToolCall(started.item_id, started.name, started.arguments)
            result = ToolResult(end.output, end.media, is_error=failed)
            self._backlog.add("after_tool_call", ToolResultEvent(self._turn, call, True, result))
