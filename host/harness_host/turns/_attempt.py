"""One try of a turn on one model and one runtime."""

from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from harness_host._handlers import Credentials
from harness_host._spec import TurnSettings
from harness_host.plugins._hooks import HookQueue, Hooks, call_user_code
from harness_host.selection._selector import Choice
from harness_host.tools._pipeline import Pipeline
from harness_host.tools._plain import plain_record
from harness_host.turns._approvals import Approvals
from harness_host.turns._binding import ThreadBinding
from harness_host.turns._budget import Budget
from harness_host.turns._changes import Changes
from harness_host.turns._credentials import fetch_key
from harness_host.turns._event_log import EventLog
from harness_host.turns._link import Link
from harness_host.turns._observer import Observer
from harness_host.turns._prepare import Preparer
from harness_host.turns._projection import Projection
from harness_host.turns._transcript import Transcript
from harness_host.turns._writer import TurnWriter
from harness_protocol import (
    Approval,
    Attempt,
    AttemptResult,
    AttemptSummary,
    Secrets,
    Waits,
    classify_outcome,
)
from harness_protocol.errors import HostError, ProtocolError
from harness_protocol.hooks import OutputEvent, PromptEvent, TurnContext

if TYPE_CHECKING:
    from harness_host.telemetry._spans import TurnTrace
    from harness_host.tools.search._router import ToolRouter
    from harness_host.turns._resumption import Resumption


class AttemptRunner:
    """Runs one attempt, and judges whether it is safe to repeat. After `run`, always call `close`.

    `began` says that the harness was called. `underway` is set once the harness can be steered,
    or never will be. An attempt with a `resumption` goes on with a turn that was parked.
    """

    def __init__(
        self,
        id: str,
        choice: Choice,
        context: TurnContext,
        settings: TurnSettings,
        *,
        thread: ThreadBinding,
        preparer: Preparer,
        approvals: Approvals,
        budget: Budget,
        changes: Changes,
        secrets: Secrets,
        hooks: Hooks,
        hook_queue: HookQueue,
        events: EventLog,
        transcript: Transcript,
        writer: TurnWriter,
        trace: "TurnTrace | None",
        resumption: "Resumption | None",
    ) -> None:
        self.id, self.choice, self.context, self.thread = id, choice, context, thread
        self.harness = choice.harness
        self._settings, self._preparer, self._approvals = settings, preparer, approvals
        self._hooks, self._hook_queue, self._events = hooks, hook_queue, events
        self._budget, self._changes, self._secrets = budget, changes, secrets
        self._has_prompt = settings.spec.kind == "prompt"
        self.underway = anyio.Event()
        self.began = self.closed = False
        self.result = AttemptResult(status="interrupted")
        self._trace, self._writer = trace, writer
        if trace is not None:
            trace.use_route(choice.route, self.harness.id)
        observer = Observer(context, trace, hook_queue, budget)
        self.projection = Projection(
            events, lambda key, entry: transcript.record(f"{id} {key}", entry), observer.observe
        )
        if writer.is_submitted:  # A new process may give its calls the same ids as the last one.
            self.projection.earlier_ids = {e.call.id for e in transcript.entries if e.call}
        self._pipeline = Pipeline(
            turn=context,
            policy=settings.agent.tool_policy,
            hooks=hooks,
            approve=self._approve,
            count=budget.admit,
            record=self.projection,
            commit=self._before_acting,
            require_lease=writer.require_lease,
            span_of=observer.span_of,
        )
        self._catch_up = None
        if resumption is not None:
            self._catch_up = partial(resumption.catch_up, self._pipeline, observer)
        self._router: ToolRouter | None = None
        self._link: Link | None = None
        self._waits = Waits(events.warn)
        self._own_key: str | None = None

    @property
    def was_stopped_early(self) -> bool:
        """Whether the attempt was stopped while the harness had yet to send its prompt."""
        return self._waits.was_stopped_early and not self.projection.model_spoke

    @property
    def is_aside(self) -> bool:
        """Whether the attempt waits for a person, or for another turn."""
        return self._waits.is_aside and not self.closed

    @property
    def replay_safe(self) -> bool:
        """Whether trying the prompt again can repeat no action, and no message that was shown."""
        if not self.began or self.was_stopped_early:
            return True
        native_ran = self.projection.native_calls > 0
        shown = self.projection.messages.delivered and self._events.shows_messages
        return self.result.replay_safe and not (native_ran or self._pipeline.acted or shown)

    @property
    def summary(self) -> AttemptSummary:
        seen, route, outcome = self.projection, self.choice.route, None
        if self.result.status == "completed" and self._has_prompt:
            outcome = classify_outcome(
                text=seen.messages.answer_text, reasoning=seen.reasoning, plan=seen.plan
            )
        return AttemptSummary(
            model=f"{route.provider}/{self.result.model or route.model}",
            runtime=self.harness.id,
            status=self.result.status,
            outcome=None if seen.media else outcome,
            error=self.result.error,
        )

    async def has_key_of(self, credentials: Credentials | None) -> bool:
        """Whether another turn's `credentials` give the key that this attempt runs with."""
        if credentials == self._settings.credentials:
            return True
        await self.underway.wait()
        try:
            key = await fetch_key(credentials, self.context) if credentials else None
        except HostError:
            return False  # That turn reports the failure when it asks for itself.
        return key == self._own_key

    async def run(self) -> None:
        """Prepare the attempt, give it to the harness, and set `result`. Cancelling interrupts."""
        with self._waits.as_current():
            async with AsyncExitStack() as cleanup:
                await self._run(cleanup)

    async def _run(self, cleanup: AsyncExitStack) -> None:
        if self._settings.launched:  # The last attempt may have been on another machine.
            await self._changes.forget()
        attempt, self._router = await self._preparer.prepare(
            self.id,
            self.choice,
            self.context,
            self._settings,
            thread=self.thread,
            pipeline=self._pipeline,
            budget=self._budget,
            secrets=self._secrets,
            changes=self._changes,
            cleanup=cleanup,
            catch_up=self._catch_up,
        )
        self._own_key = attempt.route.api_key if attempt.credentials else None
        if self._trace is not None:
            attempt = replace(attempt, traced=True)
            self._trace.begin_attempt(attempt, wants_json=self._settings.output is not None)
        self._link = Link(
            emit=self.projection.emit,
            emit_text=self.projection.emit_text,
            thread=self.thread,
            approvals=self._approvals,
            call_tool=(self._router or self._pipeline).call,
            check_tool=self._pipeline.check,
            approve=self._pipeline.approve_native,
            on_bound=self.underway.set,
        )
        if self._has_prompt:
            names = tuple(tool.name for tool in attempt.tools)
            sent = PromptEvent(self.context, attempt.prompt, attempt.instructions, names)
            await self._hooks.observe("llm_input", sent)
            if attempt.access != "read-only" and self.harness.contract.native_tools:
                await self._changes.watch()
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self.harness.contract.native_tools:
            attempt = await self._guard_native_tools(attempt)
        self.result = await self._call_harness(attempt, self._link)

    async def _approve(self, approval: Approval, is_host_tool: bool) -> bool:
        if approved := await self._approvals.approve(approval, is_host_tool):
            await self._changes.watch()
        return approved

    async def _before_acting(self) -> None:
        await self._changes.watch()
        await self._writer.before_acting()

    async def _guard_native_tools(self, attempt: Attempt) -> Attempt:
        """See to it that the runtime's own tools act only once the store knows, and under a lease.

        A child process may act without asking, or while its host dies, whatever its contract says.
        If the lease is lost, the watchdog kills it.
        """
        writer = self._writer
        if self.harness.contract.native_tool_hooks and self.harness.placement == "in-process":
            is_checked = attempt.check_tools or writer.is_submitted or writer.has_lease
            return replace(attempt, check_tools=is_checked)
        if writer.is_submitted:
            session, changed = self.thread.transcript.session, self.thread.transcript.bindings
            session = replace(session, bindings=session.bindings | changed)
            await writer.before_attempt(session, self.harness.id)
            await anyio.lowlevel.checkpoint_if_cancelled()
        return attempt

    def fail(self, error: HostError) -> None:
        self.result = plain_record(error.as_result(replay_safe=error.info.never_began))

    def cancel_calls(self) -> None:
        """Cancel the tool calls, approvals and questions that the harness has open."""
        self._waits.is_stopping = True
        if self._link is not None:
            self._link.cancel()

    async def close(self) -> None:
        """End whatever the attempt left open, and report it to the tracer and the hooks."""
        self.closed = True
        self.underway.set()
        if self._link is not None:
            await self._link.aclose()
        if self._router is not None:
            await self._router.aclose()
        seen, completed = self.projection, self.result.status == "completed"
        seen.close()
        if completed:
            seen.messages.complete()
        if self.result.binding is not None:
            self.thread.rebind(self.result.binding)
        if completed or seen.model_spoke:
            self.thread.confirm()
        if self._trace is not None and self.result.error is not None:
            self._trace.fail_attempt(self.result.error.kind)
        if self.began and self._has_prompt:
            output = OutputEvent(self.context, seen.messages.answer_text, seen.usage)
            self._hook_queue.add("llm_output", output)

    async def _call_harness(self, attempt: Attempt, link: Link) -> AttemptResult:
        self.began = True
        # Otherwise the harness has to make a thread first, and `bind` tells us when it has.
        if not self.thread.is_native or attempt.binding is not None:
            self.underway.set()
        work = self.harness.run if self._has_prompt else self.harness.compact
        result = await call_user_code(work, attempt, link)
        if isinstance(result, AttemptResult) and (result.status != "failed" or result.error):
            return plain_record(result)
        raise ProtocolError(
            f"runtime {self.harness.id} must return an AttemptResult, with any error in it"
        )
