"""What a harness emits, put in the order that callers and the transcript can rely on."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import astuple, replace

from harness_host.turns._feed import Delta
from harness_host.turns._messages import Messages
from harness_protocol import Entry, Media, TokenUsage, ToolCall, entry_text, events
from harness_protocol.errors import ProtocolError


class Sink(Protocol):
    def put(self, event: events.AnyEvent, /) -> None: ...
    def put_delta(self, delta: Delta, /) -> None: ...


class Projection:
    """A state machine with no I/O, for one attempt.

    Repeats are dropped, every tool that starts finishes once, and nothing passes after `close`.
    `record` adds or replaces a transcript entry by key. `observe` sees tools and compactions.
    """

    def __init__(
        self,
        sink: Sink,
        record: Callable[[str, Entry], None],
        observe: Callable[[events.HarnessEvent], None],
    ) -> None:
        self._sink, self._record, self._observe = sink, record, observe
        self.messages = Messages(sink.put, sink.put_delta, lambda id, e: record(f"text {id}", e))
        self.native_calls = 0  # Those that may have run, so not the denied ones.
        self.media: list[Media] = []
        self.usage = TokenUsage()
        self.plan = ""
        self.reasoning = ""
        self._tool_ids: set[str] = set()
        self._running: dict[str, events.ToolStarted] = {}
        self._last_plan: events.PlanUpdated | None = None
        self._compactions = 0
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.TextDelta: self.messages.delta,
            events.Message: self.messages.message,
            events.MessageDiscarded: self.messages.discard,
            events.ReasoningDelta: self._reasoning,
            events.PlanUpdated: self._plan,
            events.ToolStarted: self._tool_started,
            events.ToolOutput: self._tool_output,
            events.ToolFinished: self._tool_finished,
            events.Compaction: self._compaction,
            events.Usage: self._usage,
            events.Notice: sink.put,
            events.Native: sink.put,
        }

    @property
    def model_spoke(self) -> bool:
        return bool(self.messages.spoke or self._tool_ids or self.reasoning or self.plan)

    def emit(self, event: events.HarnessEvent, /) -> None:
        if handler := self._handlers.get(type(event)):
            handler(event)
        elif self._handlers:
            raise ProtocolError(f"a harness cannot emit {type(event).__name__}")

    def close(self) -> None:
        for item_id in list(self._running):
            self._tool_finished(events.ToolFinished(item_id, "unknown"))
        self._handlers.clear()

    def _reasoning(self, delta: events.ReasoningDelta) -> None:
        self.reasoning = self.reasoning or delta.text.strip()  # Only its presence matters.
        self._sink.put_delta(delta)

    def _plan(self, plan: events.PlanUpdated) -> None:
        if plan != self._last_plan:
            self._last_plan = plan
            entry = Entry("plan", plan.text, steps=plan.steps)
            self.plan = entry_text(entry)
            self._record("plan", entry)
            self._sink.put(plan)

    def _tool_started(self, started: events.ToolStarted) -> None:
        if started.item_id not in self._tool_ids:
            self.messages.demote()
            self._tool_ids.add(started.item_id)
            self._running[started.item_id] = started
            self.native_calls += started.native
            # Stored as unknown now, so that even a killed host leaves the call with a result.
            self._record_tool(started, events.ToolFinished(started.item_id, "unknown"))
            self._observe(started)
            self._sink.put(started)

    def _tool_output(self, output: events.ToolOutput) -> None:
        if output.item_id in self._running:
            self._sink.put_delta(output)

    def _tool_finished(self, finished: events.ToolFinished) -> None:
        self._tool_started(events.ToolStarted(finished.item_id, finished.name or "unknown"))
        if started := self._running.pop(finished.item_id, None):
            finished = replace(finished, name=started.name)
            self.native_calls -= started.native and finished.status == "denied"
            self.media += finished.media
            self._record_tool(started, finished)
            self._observe(finished)
            self._sink.put(finished)

    def _record_tool(self, started: events.ToolStarted, end: events.ToolFinished) -> None:
        call = ToolCall(started.item_id, started.name, started.arguments)
        entry = Entry("tool", end.output, end.media, call=call, status=end.status)
        self._record(f"tool {call.id}", entry)

    def _compaction(self, compaction: events.Compaction) -> None:
        if compaction.phase == "finished":
            self._compactions += 1
            self._record(f"compaction {self._compactions}", Entry("compaction", compaction.summary))
        self._observe(compaction)
        self._sink.put(compaction)

    def _usage(self, usage: events.Usage) -> None:
        if (counts := TokenUsage(*astuple(usage))) != self.usage:
            self.usage = counts
            self._sink.put(usage)
