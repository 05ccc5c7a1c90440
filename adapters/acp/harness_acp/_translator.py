"""One attempt's updates and reply, as our events and result. A state machine with no I/O."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal

import msgspec

from harness_acp import _wire as wire
from harness_acp._tools import ACTING, Call, CallTracker
from harness_protocol import Attempt, AttemptResult, HostError, PlanStep, events
from harness_protocol.errors import ModelError

_CUT_SHORT = {
    "max_tokens": "the answer is cut short: the model reached its limit of output tokens",
    "max_turn_requests": "the agent stopped early, at its limit of model requests for a turn",
}
_FAILED = {
    "refusal": "the agent refused to go on; reword the request",
    "error": "the agent stopped with an error that it did not name; see its stderr with --verbose",
}
_STEP_STATES: dict[str, Literal["pending", "in_progress", "completed"]] = {
    "in_progress": "in_progress",
    "completed": "completed",
}


class _Todos(msgspec.Struct):
    todos: tuple[wire.PlanEntry, ...]


class Translator:
    """Translates one turn. Feed it the updates, then call `complete`, `fail` or `abandon`.

    It emits nothing after that. `heard` says that the agent has shown a sign of taking the prompt.
    """

    def __init__(self, attempt: Attempt, emit: Callable[[events.HarnessEvent], None]) -> None:
        self._attempt, self._sink = attempt, emit
        self.calls = CallTracker(self.emit, [tool.name for tool in attempt.tools], self._on_ran)
        self.heard = self.compacted = False
        self._ended = self._in_doubt = False
        self._numbers = itertools.count(1)
        self._message = self._thought = ""
        self._message_id: str | None = None
        self._text: list[str] = []
        self._summary: list[str] = []
        self._compactions: dict[str, str] = {}
        self._plan = events.PlanUpdated()

    @property
    def replay_safe(self) -> bool:
        return not (self._in_doubt or self.calls.may_have_acted)

    def emit(self, event: events.HarnessEvent) -> None:
        if not self._ended:
            self._sink(event)

    def feed(self, update: wire.Update) -> None:
        self.heard = True
        match update:
            case wire.MessageChunk():
                self._say(update)
            case wire.ThoughtChunk(content=block) if block.words:
                self._thought = self._thought or f"thought-{next(self._numbers)}"
                self.emit(events.ReasoningDelta(self._thought, block.words))
            case wire.CallFields():
                if self.calls.is_new(update):
                    self.end_message()
                self.calls.update(update)
            case wire.Plan(entries=entries):
                self._show_plan(entries)
            case wire.PlanReplaced(plan=plan):
                self._show_plan(plan.entries, plan.content)
            case wire.PlanRemoved():
                self._show_plan(())
            case wire.Advice(title=title, description=description):
                self.emit(events.Notice(f"{title}: {description}" if description else title))
            case wire.SummaryChunk(content=block):
                self._summary.append(block.words)
            case wire.Compacting():
                self._compact(update)
            case wire.Unknown(params=params):
                self._in_doubt = True  # It may tell of a tool.
                self.emit(events.Native("session/update", params))

    def end_message(self) -> None:
        """End the current message. ACP marks no such end, so we infer it from what comes next."""
        text, self._text, self._thought = "".join(self._text), [], ""
        if text:
            self.emit(events.Message(self._message, text))

    def complete(self, reply: wire.PromptReply) -> AttemptResult:
        """End with the agent's reply."""
        with suppress(msgspec.ValidationError):
            self.emit(_usage(msgspec.convert(reply.usage, wire.Tokens)))
        if reply.stop_reason == "cancelled":
            self.abandon()
            return AttemptResult(status="interrupted", replay_safe=self.replay_safe)
        if reply.stop_reason in _FAILED:
            return self.fail(ModelError(_FAILED[reply.stop_reason]))
        self.calls.end()  # A call that started after the answer would make it commentary.
        self.end_message()
        if reply.stop_reason != "end_turn":
            unknown = f"the agent stopped for an unknown reason: {reply.stop_reason}"
            self.emit(events.Notice(_CUT_SHORT.get(reply.stop_reason, unknown)))
        self.abandon()
        return AttemptResult(replay_safe=self.replay_safe)

    def fail(self, error: HostError, *, in_doubt: bool = False) -> AttemptResult:
        self.abandon()
        return error.as_result(replay_safe=self.replay_safe and not in_doubt)

    def abandon(self) -> None:
        self.calls.end()
        self._ended = True

    def _say(self, chunk: wire.MessageChunk) -> None:
        if not (words := chunk.content.words):
            if chunk.content.type != "text":
                self.emit(events.Native("session/update", {"update": chunk.to_dict()}))
            return
        if chunk.message_id and self._message_id not in (None, chunk.message_id):
            self.end_message()
        if not self._text:
            self._message, self._thought = f"message-{next(self._numbers)}", ""
        self._message_id = chunk.message_id or self._message_id
        self._text.append(words)
        self.emit(events.TextDelta(self._message, words))

    def _show_plan(self, entries: Iterable[wire.PlanEntry], text: str = "") -> None:
        steps = (PlanStep(e.content, _STEP_STATES.get(e.status, "pending")) for e in entries)
        if (plan := events.PlanUpdated(tuple(steps), text)) != self._plan:
            self._plan = plan
            self.emit(plan)

    def _compact(self, update: wire.Compacting) -> None:
        before = self._compactions.get(update.compaction_id)
        if before is None:
            self.emit(events.Compaction("started"))
        elif before != "in_progress":
            return
        self._compactions[update.compaction_id] = update.status
        if update.summary is not None:
            self._summary = [block.words for block in update.summary]
        if update.status == "completed":
            self.compacted = True
            self.emit(events.Compaction("finished", "".join(self._summary)))
            self._summary = []
        elif update.status != "in_progress":
            self.emit(events.Notice(f"the agent did not compact: {update.error or update.status}"))
            self._summary = []

    def _on_ran(self, call: Call) -> None:
        if call.fields.status != "completed":
            return
        attempt = self._attempt
        guarded = attempt.access != "full" or attempt.check_tools
        if guarded and call.name in ACTING and not call.asked:
            self.emit(
                events.Notice(
                    f"the agent ran {call.name} without asking, although its config says "
                    "asksFirst; make it ask in its own settings"
                )
            )
        with suppress(msgspec.ValidationError):  # opencode's plan is the input of a tool.
            self._show_plan(msgspec.convert(call.arguments, _Todos).todos)


def _usage(tokens: wire.Tokens) -> events.Usage:
    """The agent's token counts, in our terms.

    Our input includes the cached tokens, and our output the thoughts. Agents differ on this, so we
    use the total to tell which of them the agent counted apart.
    """
    given, made, total = tokens.input_tokens, tokens.output_tokens, tokens.total_tokens
    if given is not None and made is not None and total is not None:
        cached = (tokens.cached_read_tokens or 0) + (tokens.cached_write_tokens or 0)
        thoughts, apart = tokens.thought_tokens or 0, total - given - made
        if apart in (cached, cached + thoughts):
            given += cached
            apart -= cached
        if apart == thoughts:
            made += thoughts
    return events.Usage(given, made, tokens.cached_read_tokens, tokens.thought_tokens, total)
