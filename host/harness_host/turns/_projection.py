"""Putting what a harness emits into an order that callers and the transcript can rely on."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import UNSET
from msgspec.structs import astuple, replace

from harness_host.tools._plain import plain_record
from harness_host.turns._event_log import EventLog
from harness_protocol import (
    Entry,
    Media,
    TokenUsage,
    ToolCall,
    ToolStatus,
    entry_text,
    events,
    is_silent,
    may_become_silent,
    plain_text,
)
from harness_protocol.errors import ProtocolError
from harness_protocol.events import TextDelta

# Up to this size, a held message is checked for `NO_REPLY` after every delta. Past it, as in a long
# <think> block, it is checked ever more rarely, or holding it would take quadratic time.
_ALWAYS_JUDGED_BYTES = 512
_NOT_RUN = "Not run: the turn ended before the call was allowed."
# `EventLog` makes these plain, and only if it keeps them.
_UNSTORED = frozenset((events.Notice, events.Native))


class Projection:
    """Makes the events of one attempt well formed. It is a state machine with no I/O.

    Values are made storable, repeats are dropped, every tool call that starts also finishes, once,
    and nothing passes after `close`. `record` adds a transcript entry, or replaces the one with the
    same key. `observe` is given model calls, usage, and the starts and ends of tool calls and
    compactions.
    """

    def __init__(
        self,
        event_log: EventLog,
        record: Callable[[str, Entry], None],
        observe: Callable[[events.HarnessEvent], None],
    ) -> None:
        self._events, self._record, self._observe = event_log, record, observe
        self.messages = Messages(event_log.put, event_log.put_delta, self._record_message)
        self.native_calls = 0  # The native calls that may have run. Denied ones do not count.
        self.media: list[Media] = []
        self.usage = TokenUsage()
        self.plan = ""
        self.reasoning = ""
        self.earlier_ids: set[str] = set()
        self._tool_ids: set[str] = set()
        self._running: dict[str, events.ToolStarted] = {}
        self._claimed: set[str] = set()
        self._held: set[str] = set()
        self._ran: set[str] = set()
        self._released: set[str] = set()
        self._provider_data: dict[str, dict[str, Any]] = {}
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
            events.ProviderData: self._keep_provider_data,
            events.ModelCall: observe,
            events.Notice: event_log.put,
            events.Native: event_log.put,
        }

    @property
    def model_spoke(self) -> bool:
        return bool(self.messages.spoke or self._tool_ids or self.reasoning or self.plan)

    @property
    def running_calls(self) -> list[events.ToolStarted]:
        """The calls that are known to be at work: they were let run, or have given output."""
        at_work = self._released - self._held
        return [call for id, call in self._running.items() if id in at_work]

    def emit(self, event: events.HarnessEvent, /) -> None:
        # Nearly all events add plain text to a message that is being shown, so that goes first.
        if type(event) is TextDelta and type(event.text) is type(event.item_id) is str:
            draft = self.messages.drafts.get(event.item_id)
            if draft is not None and draft.held is None and self._handlers:
                try:
                    draft.utf8 += event.text.encode()
                except UnicodeEncodeError:  # A lone surrogate, which is mended below.
                    pass
                else:
                    self._events.put_delta(event)
                    return
        if handler := self._handlers.get(type(event)):
            handler(event if type(event) in _UNSTORED else plain_record(event))
        elif self._handlers:
            raise ProtocolError(f"a harness cannot emit {type(event).__name__}")

    def emit_text(self, item_id: str, texts: Sequence[str], /) -> None:
        """Like `emit` with a `TextDelta` for each text, but quicker. All must be valid Unicode."""
        draft = self.messages.drafts.get(item_id)
        if draft is not None and draft.held is None and self._handlers:
            draft.utf8 += "".join(texts).encode()
            self._events.put_texts(item_id, texts)
        else:
            for text in texts:
                self.emit(TextDelta(item_id, text))

    def claim(self, item_id: str, name: str) -> str:
        """An id for a host call. One that is taken will not do, as it would count as a repeat."""
        item_id = plain_text(item_id)
        # The harness may have announced this very call, though it need not.
        announced = self._running.get(item_id)
        if not (announced and announced.name == name) or item_id in self._claimed:
            while item_id in self._tool_ids or item_id in self.earlier_ids:
                item_id = f"{item_id}-{len(self._tool_ids)}"
        self._claimed.add(item_id)
        return item_id

    def reopen(self, started: events.ToolStarted) -> None:
        """Take over a call that started before the turn was parked, and has not run."""
        self._tool_ids.add(started.item_id)
        self._held.add(started.item_id)
        self._running[started.item_id] = started
        self._observe(started)

    def hold(self, item_id: str) -> None:
        """Note that a call, which need not have started yet, cannot run until `release`.

        This does nothing for a call that has given output.
        """
        if item_id not in self._ran:
            self._held.add(item_id)
            self._record_open(item_id)

    def release(self, item_id: str) -> bool:
        """Note that a call may run from now on. Returns whether it was held."""
        self._released.add(item_id)
        if was_held := item_id in self._held:
            self._held.remove(item_id)
            self._record_open(item_id)
        return was_held

    def close(self) -> None:
        """End the tool calls that are still open, and drop any later event."""
        for item_id in list(self._running):
            self._tool_finished(events.ToolFinished(item_id, "unknown"))
        self._handlers.clear()

    def _keep_provider_data(self, kept: events.ProviderData) -> None:
        self._provider_data[kept.item_id] = kept.data

    def _record_message(self, item_id: str, entry: Entry) -> None:
        data = self._provider_data.get(item_id)
        self._record(f"text {item_id}", replace(entry, provider_data=data))

    def _reasoning(self, delta: events.ReasoningDelta) -> None:
        self.reasoning = self.reasoning or delta.text.strip()  # We only need to know of any.
        self._events.put_delta(delta)

    def _plan(self, plan: events.PlanUpdated) -> None:
        if plan != self._last_plan:
            self._last_plan = plan
            entry = Entry("plan", plan.text, steps=plan.steps)
            self.plan = entry_text(entry)
            self._record("plan", entry)
            self._events.put(plan)

    def _tool_started(self, started: events.ToolStarted) -> None:
        if started.item_id not in self._tool_ids:
            self.messages.demote()
            self._tool_ids.add(started.item_id)
            self._running[started.item_id] = started
            self.native_calls += started.native
            self._record_open(started.item_id)
            self._observe(started)
            self._events.put(started)

    def _tool_output(self, output: events.ToolOutput) -> None:
        if started := self._running.get(output.item_id):
            self._ran.add(output.item_id)  # Whatever the harness asked, the call runs.
            self.release(output.item_id)
            if output.subagent != started.subagent:
                output = replace(output, subagent=started.subagent)
            self._events.put_delta(output)

    def _tool_finished(self, finished: events.ToolFinished) -> None:
        id, name = finished.item_id, finished.name or "unknown"
        if id not in self._tool_ids:
            self._tool_started(events.ToolStarted(id, name, subagent=finished.subagent))
        if started := self._running.pop(id, None):
            if finished.status == "unknown":
                status, output = self._unreported_end(id, finished.output)
                finished = replace(finished, status=status, output=output)
            finished = replace(finished, name=started.name, subagent=started.subagent)
            self.native_calls -= started.native and finished.status == "denied"
            self.media += finished.media
            self._record_tool(started, finished.status, finished.output, finished.media)
            self._observe(finished)
            self._events.put(finished)

    def _unreported_end(self, item_id: str, output: str = "") -> tuple[ToolStatus, str]:
        """The end of a call that was never released is known, even if the harness cannot tell."""
        return ("denied", _NOT_RUN) if item_id in self._held else ("unknown", output)

    def _record_open(self, item_id: str) -> None:
        """Store an open call as if it ended now, so that it has a result if the host is killed."""
        if started := self._running.get(item_id):
            self._record_tool(started, *self._unreported_end(item_id))

    def _record_tool(
        self,
        started: events.ToolStarted,
        status: ToolStatus,
        output: str,
        media: tuple[Media, ...] = (),
    ) -> None:
        subagent = started.subagent or UNSET
        call = ToolCall(started.item_id, started.name, started.arguments, subagent=subagent)
        data = self._provider_data.get(call.id)
        entry = Entry("tool", output, media, call=call, status=status, provider_data=data)
        self._record(f"tool {call.id}", entry)

    def _compaction(self, compaction: events.Compaction) -> None:
        if compaction.phase == "finished":
            self._compactions += 1
            self._record(f"compaction {self._compactions}", Entry("compaction", compaction.summary))
        self._observe(compaction)
        self._events.put(compaction)

    def _usage(self, usage: events.Usage) -> None:
        if (counts := TokenUsage(*astuple(usage))) != self.usage:
            self.usage = counts
            self._observe(usage)
            self._events.put(usage)


class _Draft:
    """A message that is still streaming. Its deltas are `held` while it may be `NO_REPLY`."""

    __slots__ = ("held", "judged_at", "utf8")

    def __init__(self) -> None:
        self.utf8 = bytearray()
        self.held: list[events.TextDelta] | None = []
        self.judged_at = 0

    @property
    def text(self) -> str:
        return self.utf8.decode()


class Messages:
    """The assistant's messages. At most one is final, and `NO_REPLY` is never shown.

    We cannot know that a message is the final one until the turn ends, so the latest candidate
    waits in `answer`. `delivered` says that some whole message has been passed on. `drafts` has
    the messages that are still streaming, by id.
    """

    def __init__(
        self,
        put: Callable[[events.AnyEvent], None],
        put_delta: Callable[[events.TextDelta], None],
        record: Callable[[str, Entry], None],
    ) -> None:
        self._put, self._put_delta, self._record = put, put_delta, record
        self.drafts: dict[str, _Draft] = {}
        self._ended: set[str] = set()
        self.answer: events.Message | None = None
        self.delivered = False

    @property
    def answer_text(self) -> str:
        return self.answer.text if self.answer else ""

    @property
    def spoke(self) -> bool:
        return bool(self.drafts or self._ended)

    def delta(self, delta: events.TextDelta) -> None:
        draft = self.drafts.get(delta.item_id)
        if draft is None:
            if delta.item_id in self._ended:
                return
            draft = self.drafts[delta.item_id] = _Draft()
        draft.utf8 += delta.text.encode()
        if draft.held is None:
            self._put_delta(delta)
            return
        draft.held.append(delta)
        if (size := len(draft.utf8)) < _ALWAYS_JUDGED_BYTES or size > draft.judged_at * 1.1:
            draft.judged_at = size
            if not may_become_silent(draft.text):
                self._release(draft)

    def message(self, message: events.Message) -> None:
        if message.item_id in self._ended:
            return
        self._ended.add(message.item_id)
        draft = self.drafts.pop(message.item_id, None) or _Draft()
        if not message.text.strip():
            self._withdraw(message.item_id, draft)
            return
        if message.phase == "final":
            self.demote()
            self.answer = message
        self._record(message.item_id, Entry("assistant", message.text, phase=message.phase))
        if is_silent(message.text):
            self._withdraw(message.item_id, draft)
            return
        self._release(draft)
        # A reader that only prints deltas must see the whole message too.
        if len(message.text) > len(streamed := draft.text) and message.text.startswith(streamed):
            self._put_delta(events.TextDelta(message.item_id, message.text[len(streamed) :]))
        if message.phase != "final":
            self._deliver(message)

    def discard(self, discarded: events.MessageDiscarded) -> None:
        self._ended.add(discarded.item_id)
        if draft := self.drafts.pop(discarded.item_id, None):
            self._withdraw(discarded.item_id, draft)

    def demote(self) -> None:
        """The model went on working, so what looked like the answer was only commentary."""
        if (answer := self.answer) is not None:
            self.answer = None
            self._record(answer.item_id, Entry("assistant", answer.text, phase="commentary"))
            self._deliver(replace(answer, phase="commentary"))

    def complete(self) -> None:
        """The attempt completed. If it has no answer, its last unfinished message becomes that."""
        if self.answer is None and self.drafts:
            item_id, draft = next(reversed(self.drafts.items()))
            self.message(events.Message(item_id, draft.text))
        self._discard_drafts()

    def take_back(self) -> None:
        """Withdraw the answer, because another attempt follows and will give its own."""
        self._discard_drafts()
        if (answer := self.answer) is not None and not is_silent(answer.text):
            self._record(answer.item_id, Entry("assistant", answer.text, phase="commentary"))
            self._put(events.MessageDiscarded(answer.item_id))

    def finish(self) -> str:
        """Deliver the answer, as no attempt follows. Returns it, or else the unfinished text."""
        partial = ""
        for item_id, draft in self.drafts.items():
            if draft.held is None:
                self._record(item_id, Entry("assistant", partial := draft.text))
        if self.answer is None:
            return partial
        self._deliver(self.answer)
        return self.answer.text

    def _discard_drafts(self) -> None:
        for item_id in list(self.drafts):
            self.discard(events.MessageDiscarded(item_id))

    def _release(self, draft: _Draft) -> None:
        held, draft.held = draft.held, None
        for delta in held or ():
            self._put_delta(delta)

    def _withdraw(self, item_id: str, draft: _Draft) -> None:
        if draft.held is None:
            self._put(events.MessageDiscarded(item_id))

    def _deliver(self, message: events.Message) -> None:
        if not is_silent(message.text):
            self.delivered = True
            self._put(message)
