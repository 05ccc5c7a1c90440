"""The task that takes one turn from its caller's request to its one end."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import anyio
from msgspec.structs import replace

from harness_host._options import TurnOptions
from harness_host._selection import Choice
from harness_host._services import Services
from harness_host._tracing import Span
from harness_host.turns._attempt import NEVER_BEGAN, AttemptRun, Shared
from harness_host.turns._backlog import Backlog
from harness_host.turns._chain import Chain
from harness_host.turns._clock import Clock
from harness_host.turns._feed import Feed
from harness_host.turns._mirror import Mirror
from harness_host.turns._outlet import Outlet
from harness_host.turns._people import People
from harness_host.turns._request import Request, resolve_request
from harness_protocol import Entry, TurnResult, events
from harness_protocol.errors import AbortedError, BusyError, CrashedError, HostError, InputError
from harness_protocol.hooks import EndEvent, TurnContext

# A steer joins a running turn only if it would have run under the same terms.
_TERMS = ("agent", "model", "runtime", "workspace", "access", "images", "output")

log = logging.getLogger("harness_host")


class Runner:
    """Starts at once. A `prompt` of None compacts; a `key` of None makes a one-off turn.

    `admitted` is set once the turn is stored, or waits behind another, or has ended.
    """

    def __init__(
        self,
        services: Services,
        key: str | None,
        prompt: str | None,
        options: TurnOptions,
        *,
        default_model: str | None = None,
        stream: bool = False,
    ) -> None:
        self.id = os.urandom(8).hex()
        self.result: TurnResult | None = None
        self.cause: BaseException | None = None
        self.admitted, self.done = anyio.Event(), anyio.Event()
        self.outlet = Outlet(Feed(self.stop) if stream else None, services.secrets)
        self._services, self._key, self._options = services, key, options
        self._default_model = default_model
        self._mirror = Mirror(services.secrets, services.tasks)
        self._backlog = Backlog(services.hooks, services.tasks, services.background)
        self._span = Span.of_turn(self.id, key)
        self._clock, self._chain, self._held = Clock(), Chain(), ExitStack()
        self._scope = anyio.CancelScope()
        self._stopped = self._announced = self._joined = self._steered = False
        self._failure: HostError | None = None
        self._request: Request | None = None
        self._attempt_began, self._steering = anyio.Event(), anyio.Lock(fast_acquire=True)
        self._ticket = None if key is None else services.lanes.join(key, self)
        if self._ticket is not None:
            self._held.callback(self._ticket.leave)
        services.runners.add(self)
        services.tasks.spawn(self._main, prompt)

    def stop(self, failure: HostError | None = None) -> None:
        """Interrupt the turn, or with a `failure`, fail it. The first reason counts."""
        if not self._stopped:
            self._stopped, self._failure = True, failure
            self._scope.cancel()
            if self._chain.attempts:
                self._chain.attempts[-1].cancel_calls()

    async def steer(self, text: str) -> bool:
        """Add a message to the running attempt. False if it cannot be seen there."""
        await self._attempt_began.wait()
        async with self._steering:
            if self.done.is_set() or not self._chain.attempts:
                return False
            attempt = self._chain.attempts[-1]
            await attempt.underway.wait()
            if self._stopped or not attempt.harness.contract.steering:
                return False
            try:
                if not await attempt.harness.steer(attempt.id, text):
                    return False
            except HostError:
                return False  # The turn itself reports what went wrong.
            self._steered = True
            self._mirror.record(f"steer {len(self._mirror.entries)}", Entry("user", text))
            return True

    async def _main(self, prompt: str | None) -> None:
        began_at = anyio.current_time()
        result = TurnResult(status="interrupted", replay_safe=False)
        try:
            with self._span.current(), self._held:
                with self._stoppable():
                    self._request = await resolve_request(
                        self._services.config, prompt, self._options
                    )
                    await self._admit(self._request)
                if self._request and not (self._stopped or self._joined):
                    await self._try_models(self._request)
                self._clock.stop()
                result = await self._settle(anyio.current_time() - began_at)
        except Exception as error:
            result = self._failed(result, self._as_host_error(error))
        finally:
            self._end(result)

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        """A stretch that `stop` cancels, and whose exception stops the turn."""
        try:
            with anyio.CancelScope() as self._scope:
                if self._stopped:
                    self._scope.cancel()
                yield
        except Exception as error:
            self.stop(self._as_host_error(error))

    def _as_host_error(self, error: Exception) -> HostError:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, HostError):
            return error
        self.cause = error
        who = (
            f"runtime {self._chain.attempts[-1].harness.id}" if self._chain.attempts else "the host"
        )
        return CrashedError(f"{who} raised {error!r}")

    async def _admit(self, request: Request) -> None:
        """Wait until the session is ours, here and in every other process."""
        if request.timeout:
            self._services.tasks.spawn(self._clock.run, request.timeout, self.stop)
        if self._key is None or self._ticket is None:
            return
        if ahead := self._ticket.ahead:
            if running := ahead[0].runner:
                self._joined = await self._join(running, request)
                if self._joined:
                    return
                self._on_busy()
            self.admitted.set()
            await self._ticket.wait_turn()
        store = self._services.store
        self._held.callback((await store.leases.acquire(self._key, self._on_busy)).release)
        self._mirror.state = await store.session_state(self._key)
        if request.prompt is None and not self._mirror.state.turns:
            raise InputError(f"session {self._key} has nothing to compact")

    async def _join(self, running: "Runner", request: Request) -> bool:
        if self._options.get("if_busy") != "steer" or request.prompt is None:
            return False
        same = all(self._options.get(name) == running._options.get(name) for name in _TERMS)
        return same and not request.images and await running.steer(request.prompt)

    def _on_busy(self) -> None:
        if self._options.get("if_busy") == "reject":
            raise BusyError(f"session {self._key} is running a turn; try again when that ends")
        self.admitted.set()

    async def _try_models(self, request: Request) -> None:
        state, agent, options = self._mirror.state, request.agent, self._options
        chosen = options.get("model") or state.chosen_model or self._default_model
        strict = chosen or options.get("runtime") or request.prompt is None
        shared = self._share(request)
        reason = None
        for model in (chosen or agent.model, *(() if strict else agent.fallbacks)):
            try:
                choice = self._select(model, request)
            except HostError as error:
                self._chain.refuse(model, error)
                return
            if self._chain.has_tried(choice.route.ref):
                continue
            self._introduce(choice, reason)
            await self._run_attempt(choice, shared)
            reason = self._chain.reason_to_go_on()
            if reason is None or self._stopped or self._steered:
                return

    def _share(self, request: Request) -> Shared:
        people = People(
            turn_id=self.id,
            session=self._key,
            options=self._options,
            clock=self._clock,
            put=self.outlet.put,
            keep_secret=lambda texts: self._held.enter_context(
                self._services.secrets.holding(texts)
            ),
        )
        return Shared(
            services=self._services,
            request=request,
            outlet=self.outlet,
            mirror=self._mirror,
            people=people,
            backlog=self._backlog,
            span=self._span,
        )

    def _select(self, model: str, request: Request) -> Choice:
        return self._services.selector.select(
            model,
            agent=request.agent,
            runtime=self._options.get("runtime"),
            channel=self._options.get("channel") or self._mirror.state.channel,
            access=request.access,
            recorded=self._mirror.state.runtime,
        )

    def _introduce(self, choice: Choice, fallback_reason: str | None) -> None:
        self._announce(choice.route.ref, choice.harness.id)
        if self._chain.attempts:
            last = self._chain.attempts[-1]
            last.projection.messages.discard_drafts()
            if last.thread is not None:
                last.thread.abandon()
            message = (
                f"{last.choice.route.ref} failed ({fallback_reason}); trying {choice.route.ref}"
            )
            self.outlet.put(events.Notice(message, "fallback"))
        for warning in choice.warnings:
            log.warning("%s", warning)
            self.outlet.warn(warning)

    async def _run_attempt(self, choice: Choice, shared: Shared) -> None:
        request = shared.request
        turn = TurnContext(
            turn_id=self.id,
            session=self._key,
            channel=choice.selection.channel,
            agent=request.agent.id,
            workspace=request.workspace,
            access=request.access,
            model=choice.route.ref,
            runtime=choice.harness.id,
        )
        attempt = AttemptRun(f"{self.id}.{len(self._chain.attempts) + 1}", choice, turn, shared)
        self._chain.attempts.append(attempt)
        self._attempt_began.set()
        with self._stoppable():
            try:
                if len(self._chain.attempts) == 1:
                    await self._store_prompt(request, choice)
                await attempt.run(await attempt.prepare())
            except HostError as error:
                attempt.fail(error)
        if attempt.result.status == "interrupted" and not self._stopped:
            self.stop(
                AbortedError(f"{choice.harness.id} interrupted the turn, though nobody asked")
            )
        if self._failure is not None and attempt.result.status == "interrupted":
            attempt.fail(self._failure)
        await attempt.close()

    async def _store_prompt(self, request: Request, choice: Choice) -> None:
        if request.prompt is not None:
            self._mirror.record("user", Entry("user", request.prompt, request.images))
        if self._key is not None:
            chosen = choice.selection
            await self._mirror.begin(
                self._services.store,
                self._key,
                self.id,
                chosen.channel,
                chosen.model,
                chosen.runtime,
            )
        self.admitted.set()

    async def _settle(self, seconds: float) -> TurnResult:
        if self._joined:
            return TurnResult(status="completed", steered=True, replay_safe=False)
        if self._steering.locked():  # A steer that was taken belongs in this turn's transcript.
            with anyio.move_on_after(1):
                async with self._steering:
                    pass
        result = self._chain.result(self._request)
        if self._failure is not None:
            result = self._failed(result, self._failure)
        if result.error is not None:
            redacted = self._mirror.redacted
            attempts = tuple(map(redacted, result.attempts))
            result = replace(result, error=redacted(result.error), attempts=attempts)
        unheard = (
            result.error and result.error.kind in (*NEVER_BEGAN, "auth") and result.replay_safe
        )
        try:
            await self._mirror.end(result, heard=not unheard)
        except HostError as error:
            result = self._failed(result, error)
        if self._chain.attempts:
            turn, entries = self._chain.attempts[-1].turn, tuple(self._mirror.entries)
            await self._services.engine.after_turn(turn, entries, result, self.outlet.warn)
            if self._request and self._request.prompt is not None:
                self._backlog.add("agent_end", EndEvent(turn, entries, result, seconds))
                self._span.set_content(entries[0].text, self._services.secrets.redact(result.text))
        return result

    def _failed(self, result: TurnResult, error: HostError) -> TurnResult:
        info = self._mirror.redacted(error.info)
        return replace(result, status="failed", error=info, outcome=None, silent=False)

    def _announce(self, model: str | None, runtime: str | None) -> None:
        if not self._announced:
            self._announced = True
            self.outlet.put(events.TurnStarted(self.id, self._key, model, runtime))

    def _end(self, result: TurnResult) -> None:
        self.result, self._stopped = result, True
        self._clock.stop()
        self._announce(result.model, result.runtime)
        self.outlet.put(events.TurnEnded(result))
        if self.outlet.feed is not None:
            self.outlet.feed.close()
        self._span.set_usage(result.usage)
        self._span.end(result.error.kind if result.error else None)
        self._services.runners.remove(self)
        for event in (self.admitted, self._attempt_began, self.done):
            event.set()
