"""The task that takes one turn from its caller's request to its one end."""

import os
from contextlib import ExitStack

import anyio

from harness_host._options import TurnOptions
from harness_host._selection import Choice
from harness_host._services import Services, serving
from harness_host._tracing import Span
from harness_host.turns._attempt import NEVER_BEGAN, Shared
from harness_host.turns._backlog import Backlog
from harness_host.turns._chain import Chain
from harness_host.turns._clock import Clock
from harness_host.turns._feed import Feed
from harness_host.turns._mirror import Mirror
from harness_host.turns._outlet import Outlet
from harness_host.turns._people import People
from harness_host.turns._request import Request, resolve_request
from harness_host.turns._result import as_failed, redacted
from harness_host.turns._stopper import Stopper
from harness_protocol import Entry, Secrets, TurnResult, events
from harness_protocol.errors import BusyError, HostError, InputError
from harness_protocol.hooks import EndEvent, TurnContext

# A steer joins a running turn only if it would have run under the same terms.
_TERMS = ("agent", "model", "runtime", "workspace", "access", "output")


class Runner:
    """Starts at once. A `prompt` of None compacts; a `key` of None makes a one-off turn.

    `admitted` is set once the turn is stored or has ended.
    `default_model` is the host's, which a model stored with the session comes before.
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
        if not services.takes_turns:
            raise RuntimeError("the Host is closed")
        self.id = os.urandom(8).hex()
        self.result: TurnResult | None = None
        self.admitted, self.done, self._chosen = anyio.Event(), anyio.Event(), anyio.Event()
        self._secrets = Secrets(services.secrets)
        self.stopper = Stopper()
        self.outlet = Outlet(Feed(self.stopper.stop) if stream else None, self._secrets)
        self._services, self._key, self._prompt = services, key, prompt
        self._options, self._default_model = options, default_model
        self._mirror = Mirror(self._secrets, services.tasks)
        self._backlog = Backlog(services.hooks, services.background)
        self._span, self._clock = Span.of_turn(self.id, key), Clock()
        self._began_at = anyio.current_time()
        self._chain: Chain | None = None
        self._held = ExitStack()  # The place in line, the lease, and secret answers.
        self._ticket = None if key is None else services.lanes.join(key, self)
        if self._ticket is not None:
            self._held.callback(self._ticket.leave)
        services.runners.add(self)
        services.tasks.spawn(self._main)

    @property
    def is_stored(self) -> bool:
        return self._mirror.number > 0

    async def steer(self, text: str) -> bool:
        await self._chosen.wait()
        return self._chain is not None and not self.done.is_set() and await self._chain.steer(text)

    async def _main(self) -> None:
        result = TurnResult(status="interrupted", replay_safe=False)
        try:
            serving.set(self._services)
            with self._span.current(), self._held:
                try:
                    result = await self._run()
                except Exception as error:
                    result = self._failed(result, self.stopper.blame("the host", error))
                finally:
                    self._clock.stop()
                    with anyio.CancelScope(shield=True):  # Even as the program exits.
                        result = await self._settle(result)
        except Exception as error:
            result = self._failed(result, self.stopper.blame("the host", error))
        finally:
            self._end(result)

    async def _run(self) -> TurnResult:
        with self.stopper.stoppable("the host"):
            request = await resolve_request(self._services.config, self._prompt, self._options)
            if self._prompt is not None:
                self._mirror.record("user", Entry("user", self._prompt, request.images))
            if request.timeout:
                self._services.tasks.spawn(self._clock.run, request.timeout, self.stopper.stop)
            if await self._join_running_turn(request):
                return TurnResult(status="completed", steered=True, replay_safe=False)
            await self._wait_for_session()
        if self.stopper.stopped:
            return TurnResult(status="interrupted")
        options, agent = self._options, request.agent
        chosen = options.get("model") or self._mirror.state.chosen_model or self._default_model
        strict = chosen or options.get("runtime") or self._prompt is None
        self._chain = Chain(self._share(request), self.stopper)
        models = (chosen or agent.model, *(() if strict else agent.fallbacks))
        return await self._chain.run(models, self._begin)

    async def _join_running_turn(self, request: Request) -> bool:
        if self._options.get("if_busy") != "steer" or self._ticket is None or request.images:
            return False
        running = next((ticket.runner for ticket in self._ticket.ahead), None)
        if running is None or running._prompt is None or self._prompt is None:
            return False
        if any(self._options.get(name) != running._options.get(name) for name in _TERMS):
            return False
        await running.admitted.wait()
        # With no chain yet, it is itself waiting for another process.
        return running._chain is not None and await running.steer(self._prompt)

    async def _wait_for_session(self) -> None:
        """Wait until the session is ours, here and in every other process, and load it."""
        if self._key is None or self._ticket is None:
            return
        if ahead := [ticket.runner for ticket in self._ticket.ahead if ticket.runner]:
            await self._on_busy(ahead[-1])
        await self._ticket.wait_turn()
        store = self._services.store
        self._held.callback((await store.leases.acquire(self._key, self._on_busy)).release)
        self._mirror.state = await store.session_state(self._key)
        if self._prompt is None and not self._mirror.state.turns:
            raise InputError(f"session {self._key} has nothing to compact")

    async def _on_busy(self, ahead: "Runner | None" = None) -> None:
        assert self._key is not None
        if self._options.get("if_busy") == "reject":
            raise BusyError(f"session {self._key} is running a turn; try again when that ends")
        if ahead is not None:
            await ahead.admitted.wait()  # So that messages are stored in the order of asking.
        await self._mirror.hold(self._services.store, self._key, self.id)
        self.admitted.set()

    def _share(self, request: Request) -> Shared:
        people = People(
            turn_id=self.id,
            session=self._key,
            options=self._options,
            clock=self._clock,
            outlet=self.outlet,
            keep_secret=lambda answers: self._held.enter_context(self._secrets.holding(answers)),
        )
        return Shared(
            turn_id=self.id,
            session=self._key,
            services=self._services,
            request=request,
            outlet=self.outlet,
            mirror=self._mirror,
            people=people,
            backlog=self._backlog,
            span=self._span,
        )

    async def _begin(self, choice: Choice) -> None:
        chosen = choice.selection
        self._announce(chosen.model, chosen.runtime)
        if self._key is not None:
            await self._mirror.begin(self._services.store, self._key, self.id, chosen)
        self.admitted.set()

    async def _settle(self, result: TurnResult) -> TurnResult:
        """Store the result, and tell the context engine and the hooks."""
        if self.stopper.failure is not None:
            result = self._failed(result, self.stopper.failure)
        heard = bool(self._chain and self._chain.attempts)
        if (error := result.error) is not None:
            heard &= not (result.replay_safe and error.kind in (*NEVER_BEGAN, "auth"))
        result = redacted(result, self._secrets)
        try:
            if self._key is not None and self._was_stopped_in_line(result):
                await self._mirror.hold(self._services.store, self._key, self.id)
            await self._mirror.end(result, heard=heard)
        except HostError as failure:
            result = self._failed(result, failure)
        if self._chain is not None and self._chain.attempts:
            await self._tell_plugins(self._chain.attempts[-1].turn, result)
        if self._prompt is not None:
            self._span.set_content(self._prompt, result.text, self._secrets)
        return result

    async def _tell_plugins(self, turn: TurnContext, result: TurnResult) -> None:
        engine = self._services.engine
        if engine.is_custom or self._services.hooks.has("agent_end"):
            entries = self._mirror.redacted_entries()
            await engine.after_turn(turn, entries, result, self.outlet.warn)
            if self._prompt is not None:
                seconds = anyio.current_time() - self._began_at
                self._backlog.add("agent_end", EndEvent(turn, entries, result, seconds))

    def _was_stopped_in_line(self, result: TurnResult) -> bool:
        """Unlike a refusal, this may have no caller left to hear of it and keep the message."""
        stopped = result.error.kind == "timeout" if result.error else result.status == "interrupted"
        return stopped and self._chain is None

    def _failed(self, result: TurnResult, error: HostError) -> TurnResult:
        return redacted(as_failed(result, error.info), self._secrets)

    def _announce(self, model: str | None, runtime: str | None) -> None:
        if not self._chosen.is_set():
            self._chosen.set()
            self.outlet.put(events.TurnStarted(self.id, self._key, model, runtime))

    def _end(self, result: TurnResult) -> None:
        self.result = result
        self._clock.stop()
        self._announce(result.model, result.runtime)
        self.outlet.end(result)
        self._span.set_usage(result.usage)
        self._span.end(result.error.kind if result.error else None)
        self._services.runners.remove(self)
        self.admitted.set()
        self.done.set()
