"""The life of one turn, from its spec to its stored result."""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from harness_host._background import Background
from harness_host._handlers import Handlers
from harness_host._spec import TurnSettings, TurnSpec, check_folders_if_here, resolve
from harness_host.config import Config
from harness_host.plugins._context_engine import GuardedEngine
from harness_host.plugins._hooks import HookQueue, Hooks
from harness_host.selection._selector import Choice, Selector
from harness_host.store import SessionState
from harness_host.store._interface import SessionStore
from harness_host.store._turn_records import DuplicateTurnError, Ending, NewTurn
from harness_host.telemetry._measuring import count_turn, record_queue_wait, watch_requests
from harness_host.telemetry._tracing import start_trace
from harness_host.turns._approvals import Approvals
from harness_host.turns._attempt import AttemptRunner
from harness_host.turns._binding import ThreadBinding
from harness_host.turns._budget import Budget
from harness_host.turns._changes import Changes
from harness_host.turns._control import Clock, Stopper
from harness_host.turns._eraser import Eraser
from harness_host.turns._event_log import EventLog
from harness_host.turns._fallback import Fallback, as_failed
from harness_host.turns._identity import identified, new_id, terms_of
from harness_host.turns._life import NEXT_STATES, State
from harness_host.turns._masking import with_errors_masked
from harness_host.turns._prepare import Preparer
from harness_host.turns._requests import Requests
from harness_host.turns._stream import Stream
from harness_host.turns._transcript import Transcript
from harness_host.turns._usage import total_usage
from harness_host.turns._writer import TurnWriter
from harness_protocol import Entry, Secrets, Tasks, TokenUsage, TurnResult, events
from harness_protocol.deadlines import STORE_LOCK_SECONDS
from harness_protocol.errors import ConfigError, HostError, InputError, StorageError
from harness_protocol.hooks import EndEvent, TurnContext

if TYPE_CHECKING:
    from harness_host.turns._resumption import Resumption


class Runner:
    """Runs one turn. Making it starts nothing: one task must call `run`.

    Other tasks can read its `events`, `steer` it, stop it through its `stopper`, and wait for its
    states. `result` is None until it has ended. If its idempotency key belongs to an earlier turn,
    it ends at once, with that turn's id in `duplicate_of`.
    """

    def __init__(
        self,
        spec: TurnSpec,
        handlers: Handlers,
        *,
        stream: bool,
        config: Config,
        selector: Selector,
        preparer: Preparer,
        hooks: Hooks,
        engine: GuardedEngine,
        store: SessionStore,
        eraser: Eraser,
        secrets: Secrets,
        tasks: Tasks,
        background: Background,
        state_dir: Path,
        turn: NewTurn | None = None,
        parent_span: Mapping[str, str] | None = None,
    ) -> None:
        self.id = turn.id if turn else new_id()
        if turn is None and spec.session is not None:
            turn = NewTurn(id=self.id, session=spec.session)
        self.spec, self.handlers = spec, handlers
        self.result: TurnResult | None = None
        self.duplicate_of: str | None = None
        self.holds_secret = False
        self._config, self._selector, self._preparer = config, selector, preparer
        self._hooks, self._engine, self._tasks = hooks, engine, tasks
        self._store, self._eraser, self._pid = store, eraser, os.getpid()
        self._secrets = Secrets(secrets)
        self._secret_answers = ExitStack()
        self.stopper, timers = Stopper(), background.timers
        self._clock = Clock(timers, self.stopper)
        reader = Stream(self.stopper.stop) if stream else None
        self.events = EventLog(self._secrets, reader, is_stored=turn is not None)
        self.writer = TurnWriter(
            turn, store, self.events, self._secrets, self.stopper, tasks, timers
        )
        self._transcript = Transcript(store, self.writer, self._secrets)
        self.requests = Requests(self.writer, self.events, self._secrets, self._clock, self.stopper)
        self._approvals = self._new_approvals()
        self._attempt_prefix = self.id
        self._resumption: Resumption | None = None
        self._last_event: events.TurnEnded | None = None
        self._hook_queue, self._spawn = HookQueue(hooks, background), background.spawn
        agent = _agent_id(config, spec)
        self._span, self._trace = start_trace(
            self.id, spec.session, agent, self._secrets, parent_span
        )
        self._asked_at = anyio.current_time()
        self._states = [State.NEW]
        self._state_changed = anyio.Event()
        self._fallback: Fallback | None = None
        self._changes = Changes([state_dir], self.events.warn)
        self._is_left_to_others = False  # Another worker may give the turn quite another end.
        self._store_late: Callable[[], Awaitable[None]] | None = None

    @property
    def is_stored(self) -> bool:
        return self.writer.claim is not None

    @property
    def is_inherited(self) -> bool:
        """Whether we are in a forked child, where nothing runs the turn."""
        return self._pid != os.getpid()

    def has_reached(self, *states: State) -> bool:
        """Whether the turn is in one of these states, or has been."""
        return any(state in self._states for state in states)

    async def wait_for(self, *states: State) -> None:
        """Wait until the turn has reached one of these states, or has ended."""
        while not self.has_reached(*states, State.ENDED):
            await self._state_changed.wait()

    async def wait_stored(self) -> None:
        """Wait until a session's turn has its message stored, or has ended without that."""
        await self.wait_for(State.QUEUED, State.RUNNING)

    async def queue(self) -> None:
        """Store the message of a turn that has to wait. Calling this again does nothing."""
        if not self.has_reached(State.QUEUED):
            await self.writer.store_waiting()
            self._advance(State.QUEUED)

    async def load_session(self, known: SessionState | None) -> SessionState:
        await self._transcript.load_session(known)
        return self._transcript.session

    async def steer(self, text: str, on_taken: Callable[[], None] | None = None) -> bool:
        """Add a user's message to the turn. False if the model will not see it in this turn."""
        # From STARTING on, steers wait in the fallback's lock, which keeps them in order.
        await self.wait_for(State.STARTING)
        if self._fallback is None or self.has_reached(State.SETTLING):
            return False
        return await self._fallback.steer(text, on_taken)

    async def has_key_of(self, other: "Runner") -> bool:
        """Whether this turn has an attempt, with the key that the other turn would get."""
        if not self._attempts:
            return False
        return await self._attempts[-1].has_key_of(other.handlers.credentials)

    def has_asked(self, request_id: str) -> bool:
        return any(request_id == f"{self.id}-{n + 1}" for n in range(self._approvals.count))

    def drain(self) -> None:
        """Called again and again while the host waits for its turns before it closes."""

    def close(self) -> None:
        """The host will wait no longer."""
        self.stopper.stop()

    async def run(self, admit: Callable[[], Awaitable[bool]]) -> None:
        """Take the turn to its one end, whatever happens on the way. A failure becomes its result.

        `admit` is `Scheduler._admit`, which waits until the turn has its session, and loads that.
        It returns False if it gave the prompt to the session's running turn instead.
        """
        result = TurnResult(status="interrupted", replay_safe=False)
        try:
            with self._span.current(), self._secret_answers:
                try:
                    result = await self._execute(admit)
                except Exception as error:
                    result = self._failed(result, self.stopper.blame("the host", error))
                finally:
                    with anyio.CancelScope(shield=True):  # Even as the program exits.
                        result = await self._settle(result)
        except Exception as error:
            result = self._failed(result, self.stopper.blame("the host", error))
        finally:
            self._end(result)
        if self._store_late is not None:
            # The caller has its error. What ran is still worth storing, if the lock goes soon.
            with suppress(StorageError), anyio.move_on_after(STORE_LOCK_SECONDS):
                await self._store_late()
                count_turn(result)

    def _advance(self, state: State) -> None:
        if state not in NEXT_STATES[self._states[-1]]:
            raise RuntimeError(f"a turn cannot go from {self._states[-1].name} to {state.name}")
        self._states.append(state)
        self._state_changed.set()
        self._state_changed = anyio.Event()

    async def _execute(self, admit: Callable[[], Awaitable[bool]]) -> TurnResult:
        spec = self.spec
        with self.stopper.stoppable("the host"):
            try:
                settings = await resolve(self._config, spec, self.handlers)
                await check_folders_if_here(settings, self._config, self._selector, self._store)
                self._secrets.add_named(settings.features.env, of_tenant=True)
                settings = await self._prepare_message(settings)
                if settings.timeout:
                    self._clock.start(settings.timeout)
                if not await self._admit_once(admit):
                    self.writer.drop_entries()  # The turn that took the message has recorded it.
                    return TurnResult(status="completed", steered=True, replay_safe=False)
            except DuplicateTurnError as earlier:
                self.duplicate_of = earlier.id
                return TurnResult(status="completed")
            if spec.kind == "compact" and not self._transcript.session.turns:
                raise InputError(f"session {spec.session} has nothing to compact")
        if self.stopper.stopped:
            return TurnResult(status="interrupted")
        self._advance(State.STARTING)
        self._record_queue_wait()
        if spec.session is not None:
            watch_requests(self._store, self._tasks)
        if spec.kind == "prompt" and not settings.launched:  # Else each attempt says where it runs.
            self._changes.follow(settings.workspace)
        self._fallback = Fallback(
            select=partial(self._select, settings),
            new_attempt=partial(self._new_attempt, settings),
            output=settings.output,
            stopper=self.stopper,
            events=self.events,
            transcript=self._transcript,
            tasks=self._tasks,
        )
        return await self._fallback.run(self._models(settings), partial(self._begin, settings))

    def _record_queue_wait(self) -> None:
        record_queue_wait(anyio.current_time() - self._asked_at, is_submitted=False)

    async def _prepare_message(self, settings: TurnSettings) -> TurnSettings:
        if self.spec.kind == "prompt":
            self._transcript.record("user", Entry("user", self.spec.prompt, settings.media))
        if (turn := self.writer.turn) is not None:
            turn = replace(turn, terms=terms_of(self.spec, self.handlers))
            self.writer.turn = identified(turn, settings)
        return settings

    async def _admit_once(self, admit: Callable[[], Awaitable[bool]]) -> bool:
        """Call `admit`. Raises `DuplicateTurnError` if the idempotency key has been used."""
        if (turn := self.writer.turn) is None or turn.idempotency is None:
            return await admit()
        if self.spec.if_busy != "reject":
            await self.writer.reserve()
            return await admit()
        # A turn that is rejected must not use up its key.
        await self._store.turns.check_duplicate(turn)
        await admit()
        await self.writer.reserve()
        return True

    def _models(self, settings: TurnSettings) -> tuple[str, ...]:
        """The models to try. Whoever names a model or a runtime gets no other in its place."""
        spec, agent = self.spec, settings.agent
        named = spec.model or self._transcript.session.chosen_model or spec.default_model
        if named or spec.runtime or spec.kind == "compact":
            return (named or agent.model,)
        return (agent.model, *agent.fallbacks)

    def _select(self, settings: TurnSettings, model: str) -> Choice:
        session = self._transcript.session
        return self._selector.select(
            model,
            agent=settings.agent,
            runtime=self.spec.runtime,
            channel=self.spec.channel or session.channel,
            access=settings.access,
            recorded=session.runtime,
            is_switch=model == session.chosen_model != session.model,
        )

    def _new_approvals(self) -> Approvals:
        return Approvals(
            turn_id=self.id,
            session=self.spec.session,
            handlers=self.handlers,
            requests=self.requests,
            events=self.events,
            transcript=self._transcript,
            stopper=self.stopper,
            secrets=self._secrets,
            mask=self._hold_secrets,
        )

    def _hold_secrets(self, answers: list[str]) -> None:
        self.holds_secret |= any(answers)
        self._secret_answers.enter_context(self._secrets.holding(answers))

    def _new_attempt(self, settings: TurnSettings, number: int, choice: Choice) -> AttemptRunner:
        id, settings = f"{self._attempt_prefix}.{number}", settings.on(choice.harness.id)
        stored = self._transcript.binding(choice.harness.id)
        binds_again = stored is not None and choice.harness.binds_again(stored.binding)
        self.writer.attempt_to_bind = id if binds_again else None
        own = self._config.harnesses.get(choice.harness.id)
        launcher = own.launcher if own else ()
        self._approvals.place = (settings.workspace, settings.access, *launcher)
        context = TurnContext(
            turn_id=self.id,
            session=self.spec.session,
            channel=choice.selection.channel,
            agent=settings.agent.id,
            workspace=settings.workspace,
            access=settings.access,
            model=choice.route.ref,
            runtime=choice.harness.id,
        )
        thread = ThreadBinding(
            attempt_id=id,
            harness=choice.harness,
            context=context,
            transcript=self._transcript,
            writer=self.writer,
            engine=self._engine,
            histories=self._eraser.histories,
            warn=self.events.warn,
        )
        budget = Budget(
            settings.features,
            choice.harness,
            self.stopper.stop,
            used=total_usage(self._usage()),
            calls=self._calls_made(),
        )
        return AttemptRunner(
            id,
            choice,
            context,
            settings,
            thread=thread,
            preparer=self._preparer,
            approvals=self._approvals,
            budget=budget,
            changes=self._changes,
            secrets=self._secrets,
            hooks=self._hooks,
            hook_queue=self._hook_queue,
            events=self.events,
            transcript=self._transcript,
            writer=self.writer,
            trace=self._trace,
            resumption=self._resumption,
        )

    async def _begin(self, settings: TurnSettings, choice: Choice) -> None:
        """A model has its runtime. If it is the first, the turn can be announced and stored."""
        if not self.has_reached(State.RUNNING):
            self._announce(choice.selection.model, choice.selection.runtime)
            await self._transcript.begin(choice.selection)
            self._advance(State.RUNNING)
        runtime, session = choice.harness.id, self.spec.session
        has_thread = self._transcript.binding(runtime) is not None
        if self._transcript.session.has_erasures and session is not None and not has_thread:
            # Now or never: once the new conversation has a thread, erasing could harm it.
            await self._eraser.erase(session, self.events.warn, runtime)

    async def _settle(self, result: TurnResult) -> TurnResult:
        """Store the result, and tell the context engine and the hooks."""
        self._begin_settling()
        if self.stopper.failure is not None:
            result = self._failed(result, self.stopper.failure)
        result = with_errors_masked(result, self._secrets)
        try:
            if (diff := await self._diff()) is not None:
                result = replace(result, diff=diff)
            result = await self._store_end(result)
        finally:
            self._clock.stop()  # Only now, since the time limit also ends the wait for a lock.
        if self._attempts and not self._is_left_to_others:
            await self._tell_plugins(self._attempts[-1].context, result)
        if self._trace is not None and self.spec.kind == "prompt":
            self._trace.add_messages(self._transcript.entries, result)
        return result

    async def _diff(self) -> str | None:
        return await self._changes.finish(was_stopped=self.stopper.stopped, spawn=self._spawn)

    def _begin_settling(self) -> None:
        if not self.has_reached(State.SETTLING):
            self._advance(State.SETTLING)

    async def _store_end(self, result: TurnResult) -> TurnResult:
        """Store the result and return it, or else return the failure to store it."""
        heard, bindings = self._is_heard(result), self._transcript.bindings
        try:
            if self._was_stopped_in_line(result):
                with suppress(DuplicateTurnError):
                    await self.writer.store_waiting()
            await self.writer.end(*self._ending(result, heard), bindings)
        except HostError as failure:
            if self.is_stored:  # Whoever stores its end will count it.
                self._is_left_to_others = self.writer.is_submitted
                result = self._failed(result, failure)
                ending = self._ending(result, heard)
                if self._store.is_locked and not self.writer.is_submitted:
                    self.writer.mask_unwritten()
                    self._store_late = partial(self.writer.end_late, *ending, bindings)
                return result
            # Else it may have timed out before anything ran, and its caller has the message.
            result = result if result.error else self._failed(result, failure)
            self._last_event = None
        if self.duplicate_of is None:
            count_turn(result)
        return result

    def _ending(self, result: TurnResult, heard: bool) -> tuple[Ending, events.TurnEnded]:
        # All of the log is masked now, since the turn is about to let go of its secret answers.
        self._announce(result.model, result.runtime)
        self.events.unwritten(is_final=True)
        self._last_event = self.events.last_event(result)
        usage, omissions = self._usage(), self._transcript.omissions
        return Ending(
            result=result, heard=heard, usage=usage, omissions=omissions
        ), self._last_event

    def _calls_made(self) -> int:
        return sum(entry.call is not None for entry in self._transcript.entries)

    def _usage(self) -> dict[str, TokenUsage]:
        return self._fallback.usage if self._fallback else {}

    @property
    def _attempts(self) -> list[AttemptRunner]:
        return self._fallback.attempts if self._fallback else []

    @property
    def _was_sent(self) -> bool:
        """Whether a harness may have sent the prompt on."""
        return any(attempt.began and not attempt.was_stopped_early for attempt in self._attempts)

    def _is_heard(self, result: TurnResult) -> bool:
        """Whether a model may have read the turn's message.

        If none can have, later turns leave the message out of their history. The caller is likely
        to send it again, and the model would then see it twice.
        """
        if all(attempt.was_stopped_early for attempt in self._attempts):
            return False
        if result.error is None or not result.replay_safe:
            return True
        return not (result.error.kind == "auth" or result.error.never_began)

    def _was_stopped_in_line(self, result: TurnResult) -> bool:
        """Whether the turn was interrupted, or timed out, before it had its session.

        Its caller may be gone, so we store its message. A refused turn is not stored, since its
        caller gets the error and still has the message.
        """
        stopped = result.error.kind == "timeout" if result.error else result.status == "interrupted"
        return stopped and not self.has_reached(State.STARTING)

    async def _tell_plugins(self, context: TurnContext, result: TurnResult) -> None:
        if self._engine.is_custom or self._hooks.has("agent_end"):
            entries = self._transcript.redacted_entries()
            await self._engine.after_turn(context, entries, result, self.events.warn)
            if self.spec.kind == "prompt":
                seconds = anyio.current_time() - self._asked_at
                self._hook_queue.add("agent_end", EndEvent(context, entries, result, seconds))

    def _failed(self, result: TurnResult, error: HostError) -> TurnResult:
        return with_errors_masked(as_failed(result, error.info), self._secrets)

    def _announce(self, model: str | None, runtime: str | None) -> None:
        self.events.start(events.TurnStarted(self.id, self.spec.session, model, runtime))

    def _end(self, result: TurnResult) -> None:
        self.result = result
        # Entering the turn's span runs the user's tracer. If that raises, `_settle` never runs.
        self._begin_settling()
        self._announce(result.model, result.runtime)
        self.events.end(result, self._last_event)
        if self._trace is not None:
            self._trace.end(result)
        self._advance(State.ENDED)


def _agent_id(config: Config, spec: TurnSpec) -> str | None:
    """None for an agent with no name, and for one that `resolve` is going to refuse."""
    if isinstance(spec.agent, str | None):
        with suppress(ConfigError):
            return config.agent(spec.agent).id
    return None
