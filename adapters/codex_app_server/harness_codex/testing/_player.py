"""Plays the steps of one turn."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

from harness_codex.testing import _steps
from harness_codex.testing._faults import STRIKES
from harness_codex.testing._steps import Json
from harness_codex.testing._tools import use_tool
from harness_codex.testing._turn import Interrupted, Turn
from harness_protocol import script
from harness_protocol.script import Step

_USAGE_LIMITS = ("usage_limit_reached", "insufficient_quota", "usage_not_included")


def play(turn: Turn, steps: Sequence[Step]) -> bool:
    """Run a turn that has begun to its end, and return whether it completed."""
    try:
        error = _Player(turn).play(steps)
    except Interrupted:
        turn.end("interrupted")
        return False
    if error:
        is_limit = error["codexErrorInfo"] == "usageLimitExceeded"
        turn.update_goal(status="usageLimited" if is_limit else "blocked")
    elif _steps.Unscripted() in steps:
        turn.update_goal(status="complete")  # Or the default would be played for ever.
    turn.end("failed" if error else "completed", error)
    return not error


class _Player:
    """Turns the steps of one turn into the notifications and requests that Codex would send."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._usage = script.Usage()
        self._streaming = False

    def play(self, steps: Sequence[Step]) -> Json | None:
        """Play the steps, and return the turn's error if it fails."""
        turn = self._turn
        for index, step in enumerate(steps):
            turn.sleep(0)
            self._take_steers()
            if isinstance(step, script.Fail | script.Cut):
                return self._fail(step)
            self._perform(step, steps[index:])
            if script.ends_reply(step):
                self._end_message()
                turn.count(self._usage)
                self._usage, self._streaming = script.Usage(), False
        self._take_steers()
        return None

    def _perform(self, step: Step, ahead: Sequence[Step]) -> None:
        turn = self._turn
        match step:
            case script.Think():
                self._think(step)
            case script.Text():
                self._say(step, ahead)
            case script.ToolUse():
                self._end_message()
                use_tool(turn, step)
            case script.Together(uses):
                self._end_message()
                self._use_together(uses)
            case script.Usage():
                self._usage = step
            case script.Reroute(model):
                models = {"fromModel": turn.thread.options["model"], "toModel": model}
                turn.notify("model/rerouted", **models, reason="highRiskCyberActivity")
            case script.Pause(seconds):
                turn.sleep(seconds)
            case _steps.Hold(gate):
                self._in_threads([lambda: turn.thread.director.hold(gate)])
            case _steps.Compaction():
                item = turn.start_item("contextCompaction", "compaction")
                turn.thread.compact()
                turn.complete_item(item)
            case _steps.Notify(method, params):
                turn.notify(method, **params)
            case _steps.Fault(name) if name in STRIKES:
                STRIKES[name](turn)

    def _take_steers(self) -> None:
        turn = self._turn
        while turn.steers:
            if not turn.thread.old:
                turn.message = None  # A steer cuts off the open message, which never completes.
            turn.hear(turn.steers.pop(0))

    def _think(self, step: script.Think) -> None:
        turn, self._streaming = self._turn, True
        item = turn.start_item("reasoning", "rs", summary=[], content=[])
        turn.notify("item/reasoning/summaryPartAdded", itemId=item["id"], summaryIndex=0)
        turn.stream("item/reasoning/summaryTextDelta", step, itemId=item["id"], summaryIndex=0)
        turn.complete_item(item, summary=[step.text])

    def _say(self, step: script.Text, ahead: Sequence[Step]) -> None:
        turn, self._streaming = self._turn, True
        if turn.message is None:
            phase = next((s.phase for s in ahead if isinstance(s, script.Say)), None)
            turn.message = turn.start_item("agentMessage", "msg", text="", phase=phase)
        turn.stream("item/agentMessage/delta", step, itemId=turn.message["id"])
        turn.message["text"] += step.text
        if isinstance(step, script.Say):
            self._end_message()

    def _end_message(self) -> None:
        turn = self._turn
        if turn.message:
            turn.thread.record(message=("assistant", turn.message["text"]))
            turn.complete_item(turn.message)
            turn.message = None

    def _use_together(self, uses: Sequence[script.ToolUse]) -> None:
        if self._turn.thread.old:
            for use in uses:
                use_tool(self._turn, use)
        else:
            self._in_threads([partial(use_tool, self._turn, use) for use in uses])

    def _in_threads(self, jobs: Sequence[Callable[[], None]]) -> None:
        turn, finished = self._turn, []

        def run(job: Callable[[], None]) -> None:
            try:
                job()
            except Interrupted:
                turn.change(interrupted=True)
            finished.append(job)
            turn.change()

        for job in jobs:
            threading.Thread(target=run, args=(job,), daemon=True).start()
        turn.wait_until(lambda: len(finished) == len(jobs))

    def _fail(self, step: script.Fail | script.Cut) -> Json:
        if isinstance(step, script.Cut):
            message = "stream disconnected before completion"
            return self._turn.report_error(message, "other", will_retry=False)
        in_stream = step.in_stream or self._streaming
        info = _error_info(step, in_stream, self._turn.thread.old)
        message = step.message if in_stream else f"unexpected status {step.status}: {step.message}"
        return self._turn.report_error(message, info, will_retry=False)


def _error_info(failure: script.Fail, in_stream: bool, old: bool) -> Json | str:
    """What Codex makes of a provider's error."""
    status = {"httpStatusCode": failure.status}
    match failure.code, failure.status, in_stream:
        case code, _, _ if code in _USAGE_LIMITS:
            return "usageLimitExceeded"
        case "context_length_exceeded", _, _ if in_stream or not old:
            return "contextWindowExceeded"
        case ("server_is_overloaded", _, _) | (None, 529, True):
            return "serverOverloaded"
        case _, 429, True if not old:
            return "rateLimitExceeded"
        case _, 429, False:
            return {"responseTooManyFailedAttempts": status}
        case _, 500, False:
            return "internalServerError"
        case _, number, False if number != 400 and not old:
            return {"httpConnectionFailed": status}
    return "other"
