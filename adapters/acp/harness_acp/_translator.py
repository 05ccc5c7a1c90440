"""One attempt's updates and reply, as our events and result. A state machine with no I/O."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec.structs import astuple

from harness_acp import _wire as wire
from harness_acp._failures import from_text
from harness_acp._tools import ACTING, Call, CallTracker
from harness_protocol import Attempt, AttemptResult, HostError, PlanStep, events
from harness_protocol import _acp as acp
from harness_protocol.errors import ModelError
from harness_protocol.transport import RpcError

_CUT_SHORT = {
    "max_tokens": "the answer is cut short: the model reached its limit of output tokens",
    "max_turn_requests": "the agent stopped early, at its limit of model requests for a turn",
}
_FAILED = {
    "refusal": "the agent refused to go on; reword the request",
    "error": "the agent stopped with an error that it did not name; see its stderr with --verbose",
}
# claude-agent-acp tells of a failure in a message of one chunk, just before its error reply. We
# hold such a chunk back until we know, or the host would think that the model had answered.
_ERROR_OPENINGS = ("API Error", "Failed to authenticate", "Prompt is too long")
_NOT_AS_CONFIGURED = "although its config says asksFirst; make it ask in its own settings"
_UNSEEN = "in its read-only sandbox, so the tool policy and the hooks did not see the call"
_STEP_STATES: dict[str, Literal["pending", "in_progress", "completed"]] = {
    "in_progress": "in_progress",
    "completed": "completed",
}


class _Todos(msgspec.Struct):
    todos: tuple[acp.PlanEntry, ...]


class Translator:
    """Translates one turn. Feed it the updates, then call `complete`, `fail` or `abandon`.

    It emits nothing after that. `heard` says that the agent has shown a sign of taking the prompt.
    `sandboxed` says that the agent's own sandbox keeps it to the attempt's access.
    """

    def __init__(
        self,
        attempt: Attempt,
        emit: Callable[[events.HarnessEvent], None],
        *,
        sandboxed: bool = False,
    ) -> None:
        self._attempt, self._sink, self._sandboxed = attempt, emit, sandboxed
        self.calls = CallTracker(self.emit, [tool.name for tool in attempt.tools], self._on_ran)
        self.heard = self.compacted = False
        self._ended = self._in_doubt = False
        self._numbers = itertools.count(1)
        self._message = self._thought = self._held = ""
        self._message_id: str | None = None
        self._text: list[str] = []
        self._summary: list[str] = []
        self._compactions: dict[str, str] = {}
        self._plan = events.PlanUpdated()
        self._usage = events.Usage()
        self._failure: list[str] | None = None

    @property
    def replay_safe(self) -> bool:
        return not (self._in_doubt or self.calls.may_have_acted)

    def emit(self, event: events.HarnessEvent) -> None:
        if not self._ended:
            self._sink(event)

    def feed(self, update: wire.Update) -> None:
        self.heard = True
        match update:
            case wire.Failing():
                self._failure = self._failure or []
            case acp.MessageChunk(content=block, message_id=None) if self._failure is not None:
                self._failure.append(block.words)
            case acp.MessageChunk():
                self._say(update)
            case acp.ThoughtChunk(content=block):
                self._think(block.words)
            case acp.CallFields():
                if self.calls.is_new(update):
                    self.end_message()
                self.calls.update(update)
            case acp.Plan(entries=entries):
                self._show_plan(entries)
            case acp.PlanReplaced(plan=plan):
                self._show_plan(plan.entries, plan.content)
            case acp.PlanRemoved():
                self._show_plan(())
            case acp.Advice(title=title, description=description):
                self.emit(events.Notice(f"{title}: {description}" if description else title))
            case acp.SummaryChunk(content=block):
                self._summary.append(block.words)
            case acp.Compacting():
                self._compact(update)
            case wire.Unknown(params=params):
                self._in_doubt = True  # It may tell of a tool.
                self.emit(events.Native("session/update", params))

    def end_message(self) -> None:
        """End the current message. ACP marks no such end, so we infer it from what comes next."""
        self._release()
        text, self._text, self._thought = "".join(self._text), [], ""
        if text:
            self.emit(events.Message(self._message, text))

    def count(self, reply: acp.PromptReply) -> None:
        """Add the tokens of a reply to the turn's, if it tells them."""
        with suppress(msgspec.ValidationError):
            self._add_usage(_usage(msgspec.convert(reply.usage, wire.Tokens)))

    def add_cost(self, usd: float) -> None:
        self._add_usage(events.Usage(cost_usd=usd))

    def _add_usage(self, more: events.Usage) -> None:
        self._usage = events.Usage(*astuple(self._usage.plus(more)))
        self.emit(self._usage)

    def retract(self, error: RpcError) -> str:
        """Take back the last message if it only tells of this error, and return its text."""
        text = "".join(self._text).strip()
        if not (text and (error.code == acp.AUTH_REQUIRED or error.message.endswith(text))):
            return ""
        if not self._held:
            self.emit(events.MessageDiscarded(self._message))
        self._text, self._held = [], ""
        return text

    def complete(self, reply: acp.PromptReply) -> AttemptResult:
        """End with the agent's reply."""
        self.count(reply)
        if self._failure is not None:
            return self.fail(from_text("".join(self._failure)))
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
        self._release()
        self.calls.end()
        self._ended = True

    def _think(self, words: str) -> None:
        # codex-acp puts a blank line before each part of a thought, even the first.
        if words := words if self._thought else words.lstrip("\n"):
            self._thought = self._thought or f"thought-{next(self._numbers)}"
            self.emit(events.ReasoningDelta(self._thought, words))

    def _say(self, chunk: acp.MessageChunk) -> None:
        if not (words := chunk.content.words):
            if chunk.content.type != "text":
                self.emit(events.Native("session/update", {"update": chunk.to_dict()}))
            return
        if chunk.message_id and self._message_id not in (None, chunk.message_id):
            self.end_message()
        if not self._text:
            self._message, self._thought = f"message-{next(self._numbers)}", ""
        self._message_id = chunk.message_id or self._message_id
        self._held += words
        if self._text or not words.startswith(_ERROR_OPENINGS):
            self._release()
        self._text.append(words)

    def _release(self) -> None:
        if self._held:
            self.emit(events.TextDelta(self._message, self._held))
            self._held = ""

    def _show_plan(self, entries: Iterable[acp.PlanEntry], text: str = "") -> None:
        steps = (PlanStep(e.content, _STEP_STATES.get(e.status, "pending")) for e in entries)
        if (plan := events.PlanUpdated(tuple(steps), text)) != self._plan:
            self._plan = plan
            self.emit(plan)

    def _compact(self, update: acp.Compacting) -> None:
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
        # No sandbox that keeps to `read-only` lets an edit through.
        contained = self._sandboxed and (call.name == "exec" or attempt.access != "read-only")
        guarded = attempt.check_tools or (attempt.access != "full" and not contained)
        if guarded and call.name in ACTING and not call.asked:
            why = _UNSEEN if contained else _NOT_AS_CONFIGURED
            self.emit(events.Notice(f"the agent ran {call.name} without asking, {why}"))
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
