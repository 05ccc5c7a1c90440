"""One turn's notifications, as our events and its one result. A state machine with no I/O."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from harness_codex import _failures, _wire
from harness_codex._model_calls import ModelCalls
from harness_codex._rollout import Command
from harness_codex._scripts import ScriptCalls, is_from_script
from harness_codex._tools import is_tool, tool_finished, tool_started
from harness_protocol import Access, AttemptResult, HostError, PlanStep, TokenUsage, errors, events
from harness_protocol.transport import Notices

_PLAN_STATUSES: dict[str, Any] = {"inProgress": "in_progress", "completed": "completed"}
_HARMLESS = ("dynamicToolCall", "sleep")
_ABOUT_TOOLS = ("item/started", "item/completed", "item/commandExecution/outputDelta")


class _UnknownItem(Exception):
    pass


class Translator:
    """Translates one turn. It takes the notifications in any order, and any number of times.

    `result` is set once, and `feed` gives no event after that. `ended` says that Codex has ended
    the turn too, and `ran_to_its_end` that it was not interrupted. `acted` says that a native tool
    may have run. What a subagent does goes to `feed_tool` and `add_usage`. `close` comes last.

    `total` is the thread's token count before the turn. With `total_comes_first` we do not know
    that count, and Codex will report it before the model's first word. `hooked` says that every
    command passes our hook first, and `has_scripts` that this Codex can run scripts.
    `change_of_model` is the notice to give if the turn begins with a compaction. `doubts_images`
    says that the server may not take images, and the caller sets `has_new_images` when it adds one
    to the thread. `earlier_commands` are the ids of those that earlier turns left running.

    If `must_go_on` says so when Codex completes its turn, there is no result yet, and `is_paused`
    is set. Either `complete` follows, or `reopen` and the notifications of a further Codex turn.
    """

    def __init__(
        self,
        emit: Callable[[events.HarnessEvent], None],
        *,
        access: Access,
        hooked: bool = False,
        has_scripts: bool = False,
        change_of_model: str | None = None,
        doubts_images: bool = False,
        calls: ModelCalls | None = None,
        total: _wire.Tokens | None = None,
        total_comes_first: bool = False,
        earlier_commands: Collection[str] = (),
    ) -> None:
        self._emit, self._access, self._hooked = emit, access, hooked
        self._has_scripts, self._script_calls = has_scripts, ScriptCalls()
        self._earlier_commands = earlier_commands
        self.calls = calls  # Only in a turn that is traced.
        self.total, self._total_comes_first = total, total_comes_first
        self.result: AttemptResult | None = None
        self.ended = False
        self.ran_to_its_end = False
        self.acted = False
        self.has_subagents = False
        self.expects_command = False
        """The caller sets this when it knows of a command that Codex has yet to announce."""
        self.user_messages = 0
        self.must_go_on: Callable[[], bool] = lambda: False
        self.is_paused = False
        self.turns = 1
        self.has_unread_input = False
        self.retrying: _wire.Failure | None = None
        """The failure that Codex is retrying, until the model is heard from again."""
        self.questions: list[list[_wire.AsyncQuestion]] = []
        """The async questions, for the caller to take."""
        self.cleared: dict[str, events.ToolStarted] = {}
        """The calls that the policy has allowed, as the hook saw them."""
        self.followed: dict[str, events.ToolFinished | None] = {}
        """The caller adds a call's id. It is removed if the call ends before the pause, and else
        is given that end."""
        self._change_of_model, self._doubts_images = change_of_model, doubts_images
        self.has_new_images = self._is_changing_model = False
        self._sleeps: set[str] = set()
        self._held_answer: events.Message | None = None
        self._unlisted: list[tuple[events.ToolStarted, events.ToolFinished]] = []
        self._started: set[str] = set()
        self._finished: set[str] = set()
        self._open_calls: set[str] = set()
        self._commands: set[str] = set()
        self._streaming: list[str] = []
        self._reasoned: set[str] = set()
        self.notices = Notices(self._emit_notice)
        self._plan: events.PlanUpdated | None = None
        self._answered = False
        self._failure: _wire.Failure | None = None
        self._model: str | None = None
        self._usage = TokenUsage()
        self._model_calls = 0
        self._tool_calls = self._harmless_calls = 0
        self._broke_a_reply = False

    @property
    def has_open_calls(self) -> bool:
        """Whether some call had not finished when the result was set."""
        return bool(self._open_calls)

    @property
    def open_calls(self) -> Collection[str]:
        """The calls that had not finished when the result was set."""
        return self._open_calls

    @property
    def ran_commands(self) -> bool:
        return bool(self._commands)

    @property
    def running_commands(self) -> set[str]:
        """The commands that Codex has announced, and not yet reported the end of."""
        return self._commands - self._finished

    @property
    def has_running_commands(self) -> bool:
        return self.expects_command or not self._commands <= self._finished

    @property
    def is_completed(self) -> bool:
        return self.result is not None and self.result.status == "completed"

    @property
    def failed_to_change_model(self) -> bool:
        """Whether the turn failed in the compaction that a change of model caused.

        Codex has the earlier model write that summary, and that model may be why we fell back.
        """
        return self._is_changing_model and bool(self.result and self.result.replay_safe)

    @property
    def is_under_way(self) -> bool:
        """Whether a tool may have run, or a model call has been paid for."""
        return self.acted or self._model_calls > 0

    @property
    def is_sleeping(self) -> bool:
        return not self._sleeps <= self._finished

    @property
    def may_have_used_tools(self) -> bool:
        """Whether a tool may have been called. A script's only trace is a further model call."""
        has_further_call = self._model_calls > self.is_completed or self._broke_a_reply
        return has_further_call or not self.ran_to_its_end

    @property
    def may_have_script(self) -> bool:
        """Whether a script has made a call, or may be behind a model call that no tool explains."""
        explained = self.is_completed + self._tool_calls + self._harmless_calls
        return self._script_calls.any or (self._has_scripts and self._model_calls > explained)

    def feed(self, method: str, params: Raw) -> None:
        if self.result is not None and method != "turn/completed":
            return
        if method not in _HANDLERS:
            self._pass_on(method, params)
            return
        decode, handle = _HANDLERS[method]
        try:
            report = decode(params)
            if self.calls is not None:
                self.calls.hear(report, is_end=method == "item/completed")
            if isinstance(report, _wire.ItemReport) and _goes_on(report.item, self._started):
                self._release_answer()
            handle(self, report)
        except (msgspec.ValidationError, _UnknownItem):
            self.acted = True  # It may have been about a tool.
            self._pass_on(method, params)

    def feed_tool(self, method: str, params: Raw, subagent: str | None = None) -> None:
        """Like `feed`, but take only what concerns a tool call, and do so even after the result."""
        if method in _ABOUT_TOOLS:
            decode, handle = _HANDLERS[method]
            with suppress(msgspec.ValidationError):
                report = decode(params)
                if isinstance(report, _wire.Delta):
                    handle(self, report)
                elif is_tool(report.item):
                    report.item.subagent = subagent
                    handle(self, report)

    def feed_late(self, method: str, params: Raw) -> None:
        """Take a notification that comes after the result, to record what still happened."""
        if self.is_completed and self._held_answer:
            self.feed_tool(method, params)
        elif self.is_completed:
            # Only ends count now. A new call would turn the answer into commentary.
            if method == "item/completed":
                item = msgspec.json.decode(params, type=_wire.ItemLinksReport).item
                if item.id in self._started:
                    self.feed_tool(method, params)
        elif method == "thread/tokenUsage/updated":
            self._count(msgspec.json.decode(params, type=_wire.UsageReport))
        elif method == "turn/completed":
            self.feed(method, params)
        else:
            self.feed_tool(method, params)

    def add_usage(self, call: _wire.Tokens, subagent: str | None = None) -> None:
        """Add the tokens of one model call. Codex counts them once the call's tools have run."""
        if self.result is None:  # A later count is for a call that was cut short.
            self._script_calls.end_model_call(subagent)
        if spent := call.input_tokens + call.output_tokens:
            self._model_calls += 1
            usage = TokenUsage(
                input_tokens=call.input_tokens,
                output_tokens=call.output_tokens,
                cached_input_tokens=call.cached_input_tokens,
                reasoning_tokens=call.reasoning_output_tokens,
                total_tokens=spent,
            )
            self._usage = self._usage.plus(usage)
            self._emit(events.Usage(*msgspec.structs.astuple(self._usage)))

    def close(self) -> None:
        """Emit what was held back."""
        if self.calls is not None:
            self.calls.close(self.result, was_stopped=self.ended and not self.ran_to_its_end)
        self._report_unlisted()
        if not self.ran_to_its_end:
            for call in self.cleared.values():
                if call.name == "exec":
                    self._report_call(call, events.ToolFinished(call.item_id, "unknown"))
        self._release_answer()

    def complete(self) -> None:
        """Give a turn that Codex has completed its result."""
        self.is_paused = False
        if self.result is None:
            safe = self._nothing_ran(completed=True)
            self.result = AttemptResult(replay_safe=safe, model=self._model)

    def reopen(self) -> None:
        """Go on from a pause with a further Codex turn."""
        self.is_paused = self.ended = self.ran_to_its_end = self.has_unread_input = False
        self.turns += 1

    def notice(self, message: str, kind: Any = "warning") -> None:
        self.notices.give(events.Notice(message, kind))

    def report_unlisted(self, started: events.ToolStarted, finished: events.ToolFinished) -> None:
        """Report a call that only a hook saw, unless Codex has an item for it.

        The hook of a call that ran can overtake that call's item, which comes by another channel.
        So such a call is reported only once Codex says that the hook has ended.
        That hook also runs when the model sees the end of an earlier turn's command.
        """
        if finished.status == "denied":
            self._report_call(started, finished)
        elif started.item_id in self.cleared or started.item_id not in self._earlier_commands:
            self._unlisted.append((started, finished))

    def report_unannounced(self, commands: list[Command], subagent: str | None = None) -> None:
        """Report the commands of a thread that was cut short, unless Codex has announced them."""
        for call, has_yielded in commands:
            # A script's own calls have other ids. If one was left open, it stands for the script.
            # With a hook we know all of them, and `close` reports those that have no item.
            if "script" in call.arguments and (
                self._hooked
                or self._script_calls.has_any_of(
                    self._open_calls, subagent, has_yielded=has_yielded
                )
            ):
                continue
            started = msgspec.structs.replace(call, subagent=subagent)
            self._report_call(started, events.ToolFinished(call.item_id, "unknown"))

    def fail(self, error: HostError, *, replay_safe: bool = False) -> None:
        """End the turn on our side."""
        if self.result is None:
            self.result = AttemptResult(
                status="failed", error=error.info, replay_safe=replay_safe, model=self._model
            )

    def fail_with(
        self, failure: _wire.Failure, *, retry_after_seconds: float | None = None
    ) -> None:
        """End the turn on our side, with a failure of the model call."""
        self._broke_a_reply |= _failures.broke_a_reply(failure)
        error = _failures.classify(failure, retry_after_seconds=retry_after_seconds)
        if self._doubts_images:
            error = _failures.refused_image(failure, is_new=self.has_new_images) or error
        self.fail(error, replay_safe=self._nothing_ran(completed=False))

    def recover(self, turn: _wire.TurnState | None) -> None:
        """End a turn whose end Codex never reported. `turn` is its stored state, if any."""
        self.notice("Codex never reported the end of the turn, but its thread is idle")
        if turn is None:
            status = "failed" if self._failure else "completed" if self._answered else "interrupted"
            turn = _wire.TurnState("", status)
        self.acted = True  # If the end was lost, reports of tools may have been lost too.
        self._end(_wire.TurnReport(turn))

    def _report_unlisted(self) -> None:
        while self._unlisted:
            self._report_call(*self._unlisted.pop(0))

    def _report_call(self, started: events.ToolStarted, finished: events.ToolFinished) -> None:
        if started.item_id not in self._started:
            self._started.add(started.item_id)
            self._finished.add(started.item_id)
            self._emit(started)
            self._emit(finished)

    def _release_answer(self) -> None:
        if answer := self._held_answer:
            self._held_answer = None
            self._emit(answer)

    def _emit_notice(self, notice: events.Notice) -> None:
        if self.result is None:
            self._emit(notice)

    def _pass_on(self, method: str, params: Raw) -> None:
        if self.result is None:
            self._emit(events.Native(method, msgspec.json.decode(params)))

    def _nothing_ran(self, *, completed: bool) -> bool:
        """Whether we are certain that no native tool ran.

        Codex sends no item for a command that its sandbox blocked, although part of that command
        may have run, and none yet for one that a script has only just started. The only trace is
        one more model call than we can explain. The same goes for what the model types into an
        earlier turn's command, which passes no hook either.
        """
        unexplained = self._model_calls - completed
        if self.acted or (self._earlier_commands and (unexplained > 0 or self._broke_a_reply)):
            return False
        if self._hooked:
            return True
        if self._access == "full":
            return not self._has_scripts or unexplained <= self._harmless_calls
        # A host tool or a plan also explains a further model call. A blocked command may have been
        # called together with it, but under `read-only` that command cannot have changed anything.
        if self._access == "read-only":
            unexplained = max(unexplained - self._harmless_calls, 0)
        return unexplained == 0 and not self._broke_a_reply

    def _end(self, report: _wire.TurnReport) -> None:
        turn = report.turn
        self.ended = True
        self.ran_to_its_end = turn.status in ("completed", "failed")
        if self.result is not None:
            return
        if turn.status == "completed":
            if not self._answered and turn.items and turn.items[-1].type == "agentMessage":
                self._complete_item(_wire.ItemReport(turn.items[-1]))
            if self.must_go_on():
                self.is_paused = True
            else:
                self.complete()
        elif turn.status == "interrupted":
            self.fail(errors.AbortedError("Codex interrupted the turn, although nobody asked"))
        else:
            self.fail_with(turn.error or self._failure or _wire.Failure())

    def _hear_error(self, report: _wire.ErrorReport) -> None:
        if not report.will_retry:
            self._failure = report.error
        elif _failures.is_hopeless(report.error):
            self.fail_with(report.error)
        else:
            self._broke_a_reply |= _failures.broke_a_reply(report.error)
            self.retrying = report.error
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
        self._total_comes_first &= item.type in _wire.ECHOES
        self.user_messages += item.type == "userMessage"
        if item.type in ("userMessage", "agentMessage", "reasoning"):
            self.has_unread_input = item.type == "userMessage"
        if item.type not in _wire.ECHOES:
            self.retrying = None
        if is_tool(item) or item.type == "dynamicToolCall":
            self._open_calls.add(item.id)
            self._script_calls.add(item.id, item.subagent)
        if item.type == "commandExecution":
            self._commands.add(item.id)
            self.expects_command = False
        if is_tool(item):
            self.acted = True
            self._tool_calls += 1
            self.has_new_images |= item.type == "imageView"
            # An activity does not tell its tool for certain, nor the arguments.
            known = self.cleared.get(item.id) if item.type == "subAgentActivity" else None
            self._emit(known or tool_started(item))
        elif item.type == "agentMessage":
            self._streaming.append(item.id)
        elif item.type == "contextCompaction":
            self._harmless_calls += 1
            if self._change_of_model and not self.user_messages:
                self._is_changing_model = True
                self.notice(self._change_of_model)
            self._emit(events.Compaction("started"))
        elif item.type in _HARMLESS:
            self._harmless_calls += 1
            if item.type == "sleep":
                self._sleeps.add(item.id)
                if item.id in self.cleared:
                    self._emit(self.cleared[item.id])
        elif item.type == "subAgentActivity":
            self.acted = True
        elif item.type not in ("reasoning", "plan", *_wire.ECHOES):
            raise _UnknownItem

    def _complete_item(self, report: _wire.ItemReport) -> None:
        item = report.item
        if item.id in self._finished:
            return
        self._finished.add(item.id)
        self._start_item(report)
        if self.result is None:
            self._open_calls.discard(item.id)
        if is_tool(item):
            self._emit(end := tool_finished(item))
            if item.id in self.followed and self.is_paused:
                self.followed[item.id] = end
            else:
                self.followed.pop(item.id, None)
        elif item.type == "agentMessage":
            self._complete_message(item)
        elif item.type == "reasoning" and item.id not in self._reasoned:
            parts = item.summary or msgspec.json.decode(item.content, type=list[str])
            self._reason(_wire.Delta(item.id, "\n\n".join(parts)))
        elif item.type == "sleep" and item.id in self.cleared:
            self._emit(events.ToolFinished(item.id))
        elif item.type == "plan":
            self._publish(events.PlanUpdated(text=item.text))
        elif item.type == "contextCompaction":
            self._is_changing_model = False
            self._emit(events.Compaction("finished"))

    def _complete_message(self, item: _wire.Item) -> None:
        if item.id in self._streaming:
            self._streaming.remove(item.id)
        if item.questions:
            self._harmless_calls += 1
            self.questions.append(item.questions)
        lines = [item.text]
        for question in item.questions or ():
            if question.title not in item.text:
                lines += [question.title, *(f"- {option}" for option in question.options or ())]
        final = item.phase != "commentary" and item.delivery != "async"
        self._answered |= final
        message = events.Message(item.id, "\n".join(lines), "final" if final else "commentary")
        # The host takes a message that a tool call follows for commentary, and a subagent or a
        # script may still call a tool after the answer.
        if final and (self.has_subagents or self.may_have_script):
            self._release_answer()
            self._held_answer = message
        else:
            self._emit(message)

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
        self.total, self.retrying, self.has_unread_input = total, None, False
        self.add_usage(last)
        if self.calls is not None:
            self.calls.count(last)

    def _reroute(self, change: _wire.Reroute) -> None:
        self._model = change.to_model
        self.notice(f"the provider rerouted {change.from_model} to {change.to_model}", "reroute")

    def _warn(self, warning: _wire.Words) -> None:
        self.notice(warning.message)

    def _end_hook(self, report: _wire.HookEnd) -> None:
        run = report.run
        if run.event_name == "postToolUse":
            self._report_unlisted()
        ours = self._hooked and (run.event_name, run.source) == ("preToolUse", "sessionFlags")
        if ours and run.status == "failed":  # Codex goes on as if the call had been allowed.
            self.fail(errors.CrashedError("Codex could not run the hook that checks its tools"))


def _goes_on(item: _wire.Item, known: Collection[str]) -> bool:
    """Whether an item shows that the turn's own model has gone on working."""
    return item.id not in known and item.type != "subAgentActivity" and not is_from_script(item.id)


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
