"""One turn's notifications, as our events and its one result. A state machine with no I/O."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from harness_codex import _failures, _wire
from harness_codex._tools import TOOL_ITEMS, tool_finished
from harness_protocol import Access, AttemptResult, HostError, PlanStep, TokenUsage, errors, events
from harness_protocol.transport import Notices

_PLAN_STATUSES: dict[str, Any] = {"inProgress": "in_progress", "completed": "completed"}
_ECHOES = ("userMessage", "hookPrompt", "functionCallOutput")
_HARMLESS = ("dynamicToolCall", "sleep")


class _UnknownItem(Exception):
    pass


class Translator:
    """Translates one turn. It takes the notifications in any order, and any number of times.

    `result` is set once, and no event follows it. `ended` says that Codex has ended the turn too.
    `acted` says that a native tool may have run.

    `total` is the thread's token count before the turn. With `total_comes_first` we do not know
    that count, and Codex will report it before the model's first word. `hooked` says that every
    command passes our hook first.
    """

    def __init__(
        self,
        emit: Callable[[events.HarnessEvent], None],
        *,
        access: Access,
        hooked: bool = False,
        total: _wire.Tokens | None = None,
        total_comes_first: bool = False,
    ) -> None:
        self._emit, self._access, self._hooked = emit, access, hooked
        self.total, self._total_comes_first = total, total_comes_first
        self.result: AttemptResult | None = None
        self.ended = False
        self.acted = False
        self._started: set[str] = set()
        self._finished: set[str] = set()
        self._streaming: list[str] = []
        self._reasoned: set[str] = set()
        self.notices = Notices(self._emit_notice)
        self._plan: events.PlanUpdated | None = None
        self._answered = False
        self._failure: _wire.Failure | None = None
        self._model: str | None = None
        self._usage = TokenUsage()
        self._model_calls = 0
        self._harmless_calls = 0
        self._broke_a_reply = False

    def feed(self, method: str, params: Raw) -> None:
        if self.result is not None and method != "turn/completed":
            return
        if method not in _HANDLERS:
            self._pass_on(method, params)
            return
        decode, handle = _HANDLERS[method]
        try:
            handle(self, decode(params))
        except (msgspec.ValidationError, _UnknownItem):
            self.acted = True  # It may have been about a tool.
            self._pass_on(method, params)

    def notice(self, message: str, kind: Any = "warning") -> None:
        self.notices.give(events.Notice(message, kind))

    def report_unlisted(self, started: events.ToolStarted, finished: events.ToolFinished) -> None:
        """Report a call that only a hook saw, unless Codex has an item for it."""
        if self.result is None and started.item_id not in self._started:
            self._started.add(started.item_id)
            self._finished.add(started.item_id)
            self._emit(started)
            self._emit(finished)

    def fail(self, error: HostError, *, replay_safe: bool = False) -> None:
        """End the turn on our side."""
        if self.result is None:
            self.result = AttemptResult(
                status="failed", error=error.info, replay_safe=replay_safe, model=self._model
            )

    def recover(self, turn: _wire.TurnState | None) -> None:
        """End a turn whose end Codex never reported. `turn` is its stored state, if any."""
        self.notice("Codex never reported the end of the turn, but its thread is idle")
        if turn is None:
            status = "failed" if self._failure else "completed" if self._answered else "interrupted"
            turn = _wire.TurnState("", status)
        self.acted = True  # If the end was lost, reports of tools may have been lost too.
        self._end(_wire.TurnReport(turn))

    def _emit_notice(self, notice: events.Notice) -> None:
        if self.result is None:
            self._emit(notice)

    def _pass_on(self, method: str, params: Raw) -> None:
        if self.result is None:
            self._emit(events.Native(method, msgspec.json.decode(params)))

    def _nothing_ran(self, *, completed: bool) -> bool:
        """Whether we are certain that no native tool ran.

        Codex sends no item for a command that its sandbox blocked, although part of that command
        may have run. The only trace is one more model call than we can explain.
        """
        if self.acted:
            return False
        if self._hooked or self._access == "full":
            return True
        unexplained = self._model_calls - completed
        # A host tool or a plan also explains a further model call. A blocked command may have been
        # called together with it, but under `read-only` that command cannot have changed anything.
        if self._access == "read-only":
            unexplained = max(unexplained - self._harmless_calls, 0)
        return unexplained == 0 and not self._broke_a_reply

    def _end(self, report: _wire.TurnReport) -> None:
        turn = report.turn
        self.ended = True
        if self.result is not None:
            return
        if turn.status == "completed":
            if not self._answered and turn.items and turn.items[-1].type == "agentMessage":
                self._complete_item(_wire.ItemReport(turn.items[-1]))
            safe = self._nothing_ran(completed=True)
            self.result = AttemptResult(replay_safe=safe, model=self._model)
        elif turn.status == "interrupted":
            self.fail(errors.AbortedError("Codex interrupted the turn, although nobody asked"))
        else:
            self._fail_with(turn.error or self._failure or _wire.Failure())

    def _fail_with(self, failure: _wire.Failure) -> None:
        self._broke_a_reply |= _failures.broke_a_reply(failure)
        self.fail(_failures.classify(failure), replay_safe=self._nothing_ran(completed=False))

    def _hear_error(self, report: _wire.ErrorReport) -> None:
        if not report.will_retry:
            self._failure = report.error
        elif _failures.is_hopeless(report.error):
            self._fail_with(report.error)
        else:
            self._broke_a_reply |= _failures.broke_a_reply(report.error)
            self._discard_streaming()
            self.notice(_failures.describe(report.error), "retry")

    def _discard_streaming(self) -> None:
        while self._streaming:
            self._finished.add(item_id := self._streaming.pop(0))
            self._emit(events.MessageDiscarded(item_id))

    def _start_item(self, report: _wire.ItemReport) -> None:
        item = report.item
        if item.type == "webSearch" and not item.query and item.id not in self._finished:
            self.acted = True  # We announce it at its end, which is when the query comes.
        elif item.id not in self._started:
            self._started.add(item.id)
            self._announce(item)

    def _announce(self, item: _wire.Item) -> None:
        self._total_comes_first &= item.type in _ECHOES
        if item.type in TOOL_ITEMS:
            self.acted = True
            self._emit(TOOL_ITEMS[item.type](item))
        elif item.type == "agentMessage":
            self._streaming.append(item.id)
        elif item.type == "contextCompaction":
            self._harmless_calls += 1
            self._emit(events.Compaction("started"))
        elif item.type in _HARMLESS:
            self._harmless_calls += 1
        elif item.type == "subAgentActivity":
            self.acted = True
        elif item.type not in ("reasoning", "plan", *_ECHOES):
            raise _UnknownItem

    def _complete_item(self, report: _wire.ItemReport) -> None:
        item = report.item
        if item.id in self._finished:
            return
        self._finished.add(item.id)
        self._start_item(report)
        if item.type in TOOL_ITEMS:
            self._emit(tool_finished(item))
        elif item.type == "agentMessage":
            self._complete_message(item)
        elif item.type == "reasoning" and item.id not in self._reasoned:
            parts = item.summary or msgspec.json.decode(item.content, type=list[str])
            self._reason(_wire.Delta(item.id, "\n\n".join(parts)))
        elif item.type == "plan":
            self._publish(events.PlanUpdated(text=item.text))
        elif item.type == "contextCompaction":
            self._emit(events.Compaction("finished"))

    def _complete_message(self, item: _wire.Item) -> None:
        if item.id in self._streaming:
            self._streaming.remove(item.id)
        lines = [item.text]
        for question in item.questions or ():
            if question.title not in item.text:
                lines += [question.title, *(f"- {option}" for option in question.options or ())]
        final = item.phase != "commentary" and item.delivery != "async"
        self._answered |= final
        self._emit(events.Message(item.id, "\n".join(lines), "final" if final else "commentary"))

    def _say(self, delta: _wire.Delta) -> None:
        self._emit(events.TextDelta(delta.item_id, delta.delta))

    def _reason(self, delta: _wire.Delta) -> None:
        if delta.delta:
            self._reasoned.add(delta.item_id)
            self._emit(events.ReasoningDelta(delta.item_id, delta.delta))

    def _begin_thought(self, part: _wire.ItemPart) -> None:
        if part.item_id in self._reasoned:
            self._emit(events.ReasoningDelta(part.item_id, "\n\n"))

    def _show_output(self, delta: _wire.Delta) -> None:
        if delta.item_id in self._started and delta.item_id not in self._finished:
            self._emit(events.ToolOutput(delta.item_id, delta.delta))

    def _update_plan(self, report: _wire.PlanReport) -> None:
        steps = (PlanStep(s.step, _PLAN_STATUSES.get(s.status, "pending")) for s in report.plan)
        self._publish(events.PlanUpdated(tuple(steps), report.explanation or ""))

    def _publish(self, plan: events.PlanUpdated) -> None:
        if plan != self._plan:
            self._plan = plan
            self._harmless_calls += 1
            self._emit(plan)

    def _count(self, report: _wire.UsageReport) -> None:
        total, last = report.token_usage.total, report.token_usage.last
        if self._total_comes_first:
            self.total, self._total_comes_first = total, False
        if total == self.total:  # Codex repeats the latest count, even that of an earlier turn.
            return
        self.total = total
        if spent := last.input_tokens + last.output_tokens:
            self._model_calls += 1
            call = TokenUsage(
                input_tokens=last.input_tokens,
                output_tokens=last.output_tokens,
                cached_input_tokens=last.cached_input_tokens,
                reasoning_tokens=last.reasoning_output_tokens,
                total_tokens=spent,
            )
            self._usage = self._usage.plus(call)
            self._emit(events.Usage(*msgspec.structs.astuple(self._usage)))

    def _reroute(self, change: _wire.Reroute) -> None:
        self._model = change.to_model
        self.notice(f"the provider rerouted {change.from_model} to {change.to_model}", "reroute")

    def _warn(self, warning: _wire.Words) -> None:
        self.notice(warning.message)

    def _end_hook(self, report: _wire.HookEnd) -> None:
        run = report.run
        ours = self._hooked and (run.event_name, run.source) == ("preToolUse", "sessionFlags")
        if ours and run.status == "failed":  # Codex goes on as if the call had been allowed.
            self.fail(errors.CrashedError("Codex could not run the hook that checks its tools"))


_HANDLERS: dict[str, tuple[Callable[[Raw], Any], Callable[[Translator, Any], None]]] = {
    method: (Decoder(params).decode, handle)
    for method, params, handle in (
        ("turn/started", _wire.Wire, lambda *_: None),
        ("turn/completed", _wire.TurnReport, Translator._end),
        ("turn/plan/updated", _wire.PlanReport, Translator._update_plan),
        ("item/started", _wire.ItemReport, Translator._start_item),
        ("item/completed", _wire.ItemReport, Translator._complete_item),
        ("item/agentMessage/delta", _wire.Delta, Translator._say),
        ("item/reasoning/summaryPartAdded", _wire.ItemPart, Translator._begin_thought),
        ("item/reasoning/summaryTextDelta", _wire.Delta, Translator._reason),
        ("item/reasoning/textDelta", _wire.Delta, Translator._reason),
        ("item/commandExecution/outputDelta", _wire.Delta, Translator._show_output),
        ("thread/tokenUsage/updated", _wire.UsageReport, Translator._count),
        ("model/rerouted", _wire.Reroute, Translator._reroute),
        ("hook/completed", _wire.HookEnd, Translator._end_hook),
        ("error", _wire.ErrorReport, Translator._hear_error),
        ("warning", _wire.Words, Translator._warn),
        ("guardianWarning", _wire.Words, Translator._warn),
    )
}
