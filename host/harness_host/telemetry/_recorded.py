"""Noting the host's part in each attempt, so that a replay needs nothing but the recording."""

import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from harness_host.config import Config
from harness_host.telemetry._notes import (
    Answered,
    AttemptBegan,
    OfferedTool,
    Steered,
    Stopped,
    current_attempt,
)
from harness_host.telemetry._recorder import Recorder
from harness_protocol import (
    Answers,
    Approval,
    Attempt,
    AttemptResult,
    Harness,
    HostLink,
    Question,
    ToolCall,
    ToolResult,
    Verdict,
    events,
)

Work = Callable[[Attempt, HostLink], Awaitable[AttemptResult]]
Runner = Any
"""The `Runner` of a turn, which belongs to a higher layer."""

log = logging.getLogger("harness_host")


class HarnessWrapper:
    """Stands in for a harness, and passes each of its attempts through `around`."""

    def __init__(self, harness: Harness) -> None:
        self.harness = harness

    def __getattr__(self, name: str) -> Any:
        return getattr(self.harness, name)

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self.around(self.harness.run, attempt, host)

    async def compact(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self.around(self.harness.compact, attempt, host)

    async def around(self, work: Work, attempt: Attempt, host: HostLink) -> AttemptResult:
        raise NotImplementedError


class RecordedHarness(HarnessWrapper):
    """Notes a harness's attempts, or warns that they leave nothing in the recording.

    `runners` gives the turns that the host is running.
    """

    def __init__(
        self,
        harness: Harness,
        recorder: Recorder,
        config: Config,
        runners: Callable[[], Collection[Runner]],
    ) -> None:
        super().__init__(harness)
        self._recorder, self._config, self._runners = recorder, config, runners
        self._can_replay = hasattr(harness, "replay_rules")

    async def steer(self, attempt_id: str, text: str) -> bool:
        if self._can_replay:
            self._recorder.note(Steered(attempt_id, text))
        return await self.harness.steer(attempt_id, text)

    async def around(self, work: Work, attempt: Attempt, host: HostLink) -> AttemptResult:
        if not self._can_replay:
            return await self._warning_if_unrecorded(work, attempt, host)
        recorder, runners = self._recorder, self._runners()
        runner = next(each for each in runners if attempt.id.startswith(each.id))

        def note_stop() -> None:
            # The recorder calls this, so that a stop is noted ahead of the messages that it causes.
            if runner.stopper.stopped:
                recorder.watchers.remove(note_stop)
                failure = runner.stopper.failure
                recorder.note(Stopped(attempt.id, failure and failure.info))

        recorder.note(self._describe(attempt, runner))
        recorder.watchers.append(note_stop)
        current_attempt.set(attempt.id)
        try:
            return await work(attempt, _RecordedLink(host, attempt.id, recorder))
        finally:
            if note_stop in recorder.watchers:
                note_stop()
            if note_stop in recorder.watchers:
                recorder.watchers.remove(note_stop)

    async def _warning_if_unrecorded(
        self, work: Work, attempt: Attempt, host: HostLink
    ) -> AttemptResult:
        try:
            return await work(attempt, host)
        finally:
            if not self._recorder.rows[self.harness.id]:
                message = (
                    f"runtime {self.harness.id} cannot be recorded, since the host sees none of "
                    f"its traffic; {self._recorder.path} lacks this turn"
                )
                log.warning("%s", message)
                host.emit(events.Notice(message))

    def _describe(self, attempt: Attempt, runner: Runner) -> AttemptBegan:
        id, route, handlers = self.harness.id, attempt.route, runner.handlers
        settings, plugin = self._config.harnesses.get(id), self._config.plugins.entries.get(id)
        limits = plugin.config.items() if plugin else ()
        given = {
            t.name: OfferedTool(t.name, t.needs_approval, t.replay_safe) for t in handlers.tools
        }
        return AttemptBegan(
            id=attempt.id,
            harness=id,
            kind=settings.kind if settings else None,
            asks_first=bool(settings and settings.asks_first),
            limits={name: value for name, value in limits if type(value) in (int, float)},
            is_alone=not self._recorder.watchers,
            session=attempt.session,
            compacts=runner.spec.kind == "compact",
            prompt=runner.spec.prompt,
            provider=route.provider,
            model=route.model,
            api=route.api,
            server=route.base_url and urlsplit(route.base_url).netloc.rpartition("@")[2],
            workspace=attempt.workspace,
            writable=attempt.writable,
            access=attempt.access,
            thinking=attempt.thinking,
            context_tokens=attempt.plan.context_tokens,
            output_schema=attempt.output_schema or runner.spec.output_schema,
            tools=tuple(given.get(tool.name) or OfferedTool(tool.name) for tool in attempt.tools),
            check_tools=attempt.check_tools,
            denied_tools=attempt.denied_tools,
            os_sandbox=attempt.os_sandbox,
            max_tokens=attempt.max_tokens,
            max_tool_calls=attempt.max_tool_calls,
            has_approve=handlers.approve is not None,
            has_ask=handlers.ask is not None,
        )


class _RecordedLink:
    """A `HostLink` that notes the host's answers."""

    def __init__(self, host: HostLink, attempt_id: str, recorder: Recorder) -> None:
        self.emit, self.bind, self.history = host.emit, host.bind, host.history
        self._host, self._note = host, recorder.note
        self._answered = partial(Answered, attempt_id)

    async def call_tool(self, call: ToolCall, /) -> ToolResult:
        result = await self._host.call_tool(call)
        self._note(self._answered("tool", call.name, call.id, result=result))
        return result

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        verdict = await self._host.check_tool(call)
        self._note(self._answered("check", call.name, call.id, verdict=verdict))
        return verdict

    async def approve(self, approval: Approval, /) -> bool:
        approved = await self._host.approve(approval)
        self._note(self._answered("approval", approval.tool, approval.item_id, approved=approved))
        return approved

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        answers = await self._host.ask(questions)
        self._note(self._answered("questions", answers=answers))
        return answers
