"""The model's part. Like a real model, it knows only what each request tells it."""

import json
import time

from benchmarks.real_soak import marks
from benchmarks.real_soak.durable.ledger import Ledger, Request
from benchmarks.real_soak.durable.plan import Call, Job
from benchmarks.real_soak.words import answer_to, words_in
from harness_host.testing import ModelRequest, ScriptedModel, call, comment, fail, say, shell
from harness_protocol.script import Step, ToolUse, together

PACE_SECONDS = 0.01  # A reply has to last a while, or few faults would fall into one.
MAKE_IT_AGAIN = "is now approved, but has not run"


class SoakModel(ScriptedModel):
    """A scripted model that enters each request in the ledger, under the job that it serves."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def _default_reply(self, request: ModelRequest) -> list[Step]:
        """A `default` script counts the replies so far, which a continued turn would upset."""
        self.requests.clear()  # Whole requests would fill the memory.
        self.side_requests.clear()
        words = [found for message in request.messages for found in words_in(message.text)]
        if not (prompts := [found for found in words if found.part == "prompt"]):
            self._ledger.mishaps.append(f"no job asked the model {request.prompt[-200:]!r}")
            return [fail(400)]
        story = self._ledger.stories[prompts[-1].act]
        # `messages` has no arguments of calls, and those tell one call from another.
        items = [json.dumps(item) for item in request.body.get("input") or request.body["messages"]]
        job, whole = story.job, "".join(items)
        known = [each.id for each in job.calls if each.id in whole]
        results = [each.id for each in job.calls if each.result in whole]
        story.requests.append(Request(time.time(), words, known, results))
        return _reply(job, items)


def _reply(job: Job, items: list[str]) -> list[Step]:
    for calls in job.replies:
        if due := [_use(each, job.runtime) for each in calls if _is_due(each, items)]:
            use = together(*due) if len(due) > 1 else due[0]
            return [comment("Let me see about that. " * 4, pace=PACE_SECONDS), use]
    return [say(answer_to(job), pace=PACE_SECONDS)]


def _is_due(planned: Call, items: list[str]) -> bool:
    """Whether the model sees no trace of the call, or was last told to make it again."""
    mentions = [item for item in items if planned.id in item]
    return not mentions or (planned.is_native and MAKE_IT_AGAIN in mentions[-1])


def _use(planned: Call, runtime: str) -> ToolUse:
    if not planned.is_native:
        return call(planned.tool, name=planned.id, ticks=planned.ticks)
    command = marks.command(planned.id, planned.ticks)
    if runtime.startswith("codex") and planned.is_long:  # By default, Codex waits only 10 s.
        return call("exec_command", cmd=command, yield_time_ms=30_000)
    return shell(command, approval="It leaves a mark" if planned.is_guarded else None)
