"""Choosing the runtime for a model, by a pin or by asking the harnesses which of them claims it."""

import logging
from collections.abc import Mapping
from typing import Literal, Protocol

from msgspec import Struct

from harness_host.config import Agent, Config
from harness_host.config._places import mistake, suggest
from harness_host.selection import _pins as pins
from harness_host.selection._pins import AUTO, EMBEDDED, Pin, Policy
from harness_host.selection._routes import Routes
from harness_protocol import Access, Harness, Provider, Record, Route, Support
from harness_protocol.errors import SelectionError

logger = logging.getLogger("harness_host.selection")

Reason = Literal["pinned", "claimed", "unclaimed", "fallback"]


class Registered(Protocol):
    """What the plugins registered. `unavailable` says why a plugin or a harness is off."""

    @property
    def harnesses(self) -> Mapping[str, Harness]: ...
    @property
    def providers(self) -> Mapping[str, Provider]: ...
    @property
    def unavailable(self) -> Mapping[str, str]: ...


class Candidate(Record, frozen=True):
    """A harness that was considered, and its answer."""

    id: str
    label: str
    supported: bool
    priority: int
    reason: str
    missing: str | None


class Selection(Record, frozen=True, kw_only=True):
    """Which runtime runs a model, and why.

    It was `pinned`; or it `claimed` the model under `auto`; or it is `embedded`, because the model
    was `unclaimed` or as the `fallback` of a pin that could not be honoured.
    """

    model: str
    runtime: str
    reason: Reason
    policy: Policy
    candidates: tuple[Candidate, ...]
    execution: str
    channel: str | None


class Choice(Struct, frozen=True):
    """A selection, with the harness and the route that it names. The route has no key yet."""

    harness: Harness
    route: Route
    selection: Selection
    warnings: tuple[str, ...]


class Selector:
    """Selects among the registered harnesses. Raises `ConfigError` for an unknown `kind`."""

    def __init__(self, config: Config, registry: Registered) -> None:
        self._config = config
        self._registry = registry
        self._session_rule = config.runtime_selection == "session"
        self._routes = Routes(config, registry.providers)
        self.authorize = self._routes.authorize
        self.model_refs = self._routes.model_refs
        _refuse_unknown_kinds(config, registry)

    def select(
        self,
        model: str,
        *,
        agent: Agent,
        runtime: str | None = None,
        channel: str | None = None,
        access: Access = "read-only",
        recorded: str | None = None,
        is_switch: bool = False,
    ) -> Choice:
        """Choose the runtime for a model, and log the choice. Raises `SelectionError` if none fits.

        `runtime` is the caller's pin. `recorded` is the runtime of the session's last turn.
        `is_switch` says that the model was chosen since then, so another runtime is no surprise.
        """
        route = self._routes.resolve(model, agent)
        older = pins.whole_agent_pin(agent, ["embeddedHarness"])
        pin = self._pin(route, agent, runtime, recorded, older)
        if "${" in pin.policy.runtime:  # Report the unset variable, and not an unknown runtime.
            self._config.require("models", "providers", route.provider)
        poll = _Poll(self._config, self._registry, route)
        try:
            harness, reason = poll.decide(pin, older)
        except SelectionError as error:
            _log_refusal(route, pin, poll, channel, error)
            raise
        settings = self._config.harnesses.get(harness.id)
        placement = "behind a launcher" if settings and settings.launcher else harness.placement
        selection = Selection(
            model=route.ref,
            runtime=harness.id,
            reason=reason,
            policy=pin.policy,
            candidates=tuple(poll.candidates),
            execution=f"{placement}, {access}",
            channel=channel,
        )
        if logger.isEnabledFor(logging.INFO):
            logger.info("agent harness selected", extra=selection.to_dict())
        warnings = [*pins.ignored_pins(agent, session_rule=self._session_rule), *poll.warnings]
        if recorded not in (None, harness.id) and not (runtime or is_switch or self._session_rule):
            warnings.append(
                f"the session's recorded runtime {recorded} does not choose the runtime, so "
                f'{harness.id} takes over; set runtimeSelection: "session" to keep it'
            )
        return Choice(harness, route, selection, tuple(warnings))

    def declines(self, runtime: str, model: str, agent: Agent) -> bool:
        """Whether the runtime is registered, and would not take the model even if pinned."""
        route = self._routes.resolve(model, agent)
        return _Poll(self._config, self._registry, route).declines(runtime)

    def _pin(
        self,
        route: Route,
        agent: Agent,
        runtime: str | None,
        recorded: str | None,
        older: Pin | None,
    ) -> Pin:
        if runtime and runtime.strip():
            return pins.make_pin(runtime, None, "caller", "the caller")
        scoped = pins.scoped_pin(self._routes.settings(route.provider, route.model, agent))
        if self._session_rule:
            scoped = pins.session_pin(recorded) or scoped or older
        return scoped or pins.NO_PIN


class _Poll:
    """Asks the harnesses about one route, and keeps their answers."""

    def __init__(self, config: Config, registry: Registered, route: Route) -> None:
        self._config = config
        self._registry = registry
        self._route = route
        self.candidates: list[Candidate] = []
        self.warnings: list[str] = []

    def decide(self, pin: Pin, older: Pin | None) -> tuple[Harness, Reason]:
        """Pick the harness. `older` is the agent's `embeddedHarness` pin, which limits `auto`."""
        if pin.policy.runtime != AUTO:
            return self._pinned(pin)
        claimant = self._claimant()
        if older:
            self._require_allowed(claimant, older)
        if claimant:
            return claimant, "claimed"
        self._require_allowed(None, pin)
        return self._embedded(), "unclaimed"

    def declines(self, name: str) -> bool:
        harness = self._find(name)
        return harness is not None and not self._ask(harness, pinned=True).supported

    def _pinned(self, pin: Pin) -> tuple[Harness, Reason]:
        name = pin.policy.runtime
        if (harness := self._find(name)) is None:
            obstacle = self._absence(name)
        elif not (answer := self._ask(harness, pinned=True)).supported:
            obstacle = f"does not support it: {answer.reason or 'no reason given'}; change the pin"
        elif answer.missing:
            obstacle = f"is not installed: {answer.missing}"
        else:
            return harness, "pinned"
        problem = f"{pin.origin} pins {self._route.ref} to runtime {name}, which {obstacle}"
        if pin.policy.fallback == "none":
            raise SelectionError(problem)
        self.warnings.append(f"falling back to {EMBEDDED}: {problem}")
        return self._embedded(), "fallback"

    def _claimant(self) -> Harness | None:
        for name, harness in sorted(self._registry.harnesses.items()):
            if name != EMBEDDED:
                self._ask(harness, pinned=False)
        claims = [candidate for candidate in self.candidates if candidate.supported]
        if not claims:
            return None
        best = max(claims, key=lambda claim: claim.priority)  # Ties go to the first id.
        if best.missing:
            raise SelectionError(
                f"{self._route.ref} runs on {best.id}, which is not installed: {best.missing}; "
                f"or pin the model to another runtime, such as {EMBEDDED}"
            )
        return self._registry.harnesses[best.id]

    def _require_allowed(self, claimant: Harness | None, pin: Pin) -> None:
        policy = pin.policy
        if claimant is None and policy.fallback == EMBEDDED:
            return
        if policy.runtime == AUTO and claimant is None:
            raise SelectionError(
                f"no runtime claims {self._route.ref}, and {pin.origin} forbids falling back to "
                f"{EMBEDDED}; pin a runtime for this model"
            )
        picked = claimant or self._embedded()
        if policy.runtime != AUTO and self._find(policy.runtime) is not picked:
            raise SelectionError(
                f"{self._route.ref} would run on {picked.id}, but {pin.origin} asks for "
                f"{policy.runtime}; run `harness-host doctor --fix` to make that a pin"
            )

    def _ask(self, harness: Harness, *, pinned: bool) -> Candidate:
        settings = self._config.harnesses.get(harness.id)
        try:
            if not pinned and settings and not settings.auto:
                support = Support(False, reason="it runs only when pinned (auto: false)")
            else:
                support = harness.supports(self._route, pinned=pinned)
        except Exception as error:  # Skipping it could hand its turn to another runtime.
            raise SelectionError(
                f"runtime {harness.id} failed when asked about {self._route.ref} ({error!r}); "
                "mend its plugin, or add it to plugins.deny"
            ) from error
        label = harness.label or harness.id
        answer = Candidate(
            harness.id, label, support.supported, support.priority, support.reason, support.missing
        )
        self.candidates.append(answer)
        return answer

    def _find(self, name: str) -> Harness | None:
        harnesses = self._registry.harnesses
        return harnesses.get(name) or next(
            (harness for harness in harnesses.values() if name in harness.aliases), None
        )

    def _absence(self, name: str) -> str:
        settings = self._config.harnesses.get(name)
        unavailable = self._registry.unavailable
        if why := unavailable.get(name) or (settings and unavailable.get(settings.kind or "")):
            return f"is disabled: {why}"
        if settings:
            return 'is not registered: install its plugin, or give it a kind ("acp" or "stdio")'
        return f"is not registered: {suggest(name, self._registry.harnesses)}"

    def _embedded(self) -> Harness:
        if (harness := self._find(EMBEDDED)) is None:
            absence = self._absence(EMBEDDED)
            raise SelectionError(f"{self._route.ref} would run on {EMBEDDED}, which {absence}")
        return harness


def _refuse_unknown_kinds(config: Config, registry: Registered) -> None:
    """Refuse a harness entry that no plugin took up. Its providers would go to another runtime."""
    for name, settings in config.harnesses.items():
        if name in registry.harnesses or {name, settings.kind} & registry.unavailable.keys():
            continue
        if settings.kind or settings.providers:
            problem = f"unknown kind {settings.kind!r}" if settings.kind else "it is missing"
            remedy = 'use "acp" or "stdio", or install the plugin that provides it'
            raise mistake(("harnesses", name, "kind"), f"{problem}; {remedy}")


def _log_refusal(
    route: Route, pin: Pin, poll: _Poll, channel: str | None, error: SelectionError
) -> None:
    record = {
        "model": route.ref,
        "runtime": None,
        "reason": "refused",
        "policy": pin.policy.to_dict(),
        "candidates": [candidate.to_dict() for candidate in poll.candidates],
        "execution": None,
        "channel": channel,
        "error": error.message,
    }
    logger.info("agent harness selected", extra=record)
