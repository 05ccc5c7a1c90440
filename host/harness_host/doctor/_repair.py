"""Bringing a config up to date without changing what it means. Nothing here touches a file."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from harness_host.config import Agent, Config, model_key
from harness_host.config._places import Place
from harness_host.selection import _pins as pins
from harness_host.selection._pins import AUTO, Pin
from harness_host.selection._routes import Routes, named_models
from harness_host.selection._selector import Selector
from harness_protocol import Provider

Written = dict[str, Any]


def repair(config: Config, providers: Mapping[str, Provider], selector: Selector) -> Written:
    """Rename legacy refs, and move the pins that are ignored to the models that they covered."""
    before = _ModelLookup(config, providers)
    for name in config.agents:
        config.agent(name)  # Raises for an unset variable, which may hide a model to pin.
    renamed, _ = judge_legacy_refs(config, providers)
    written: Written = deepcopy(config.written)
    for agent in config.agents.values():
        if section := _section(written, agent.scopes[0].place):
            _rename_refs(section, renamed)
            for key in pins.ignored_keys(session_rule=before.session_rule):
                section.pop(key, None)
    for name, agent in config.agents.items():  # The defaults come first, so agents inherit.
        after = _ModelLookup(Config(written, config.path), providers)
        runs = {renamed.get(ref, ref) for ref in before.chain(agent)}
        for ref, pin in _wanted_pins(before, agent, renamed, providers).items():
            if ref not in runs and _could_only_fail(pin, ref, agent, selector):
                continue
            if not _alike(pin, after.pin(ref, after.config.agents[name])):
                _write_pin(written, after.config.agents[name], ref, pin)
    return written


class _ModelLookup:
    """Looks up each model's pin and endpoint in a config, as if whole-agent pins still counted.

    A repair compares these answers before and after a change, to keep the config's meaning.
    """

    def __init__(self, config: Config, providers: Mapping[str, Provider]) -> None:
        self.config = config
        self.routes = Routes(config, providers)
        self.session_rule = config.runtime_selection == "session"

    def chain(self, agent: Agent) -> list[str]:
        return [self.routes.resolve(ref, agent).ref for ref in (agent.model, *agent.fallbacks)]

    def refs(self, agent: Agent) -> list[str]:
        """The agent's models, and those of the defaults, whose pins it inherits."""
        defaults = self.config.agents[None]
        chains = (agent.model, *agent.fallbacks, defaults.model, *defaults.fallbacks)
        refs = (self.routes.resolve(ref, agent).ref for ref in (*chains, *named_models(agent)))
        return list(dict.fromkeys(refs))

    def pin(self, ref: str, agent: Agent) -> Pin:
        scoped = pins.scoped_pin(self.routes.settings(*_halves(ref), agent))
        return scoped or pins.whole_agent_pin(agent, pins.WHOLE_AGENT_KEYS) or pins.NO_PIN

    def endpoint(self, ref: str, agent: Agent) -> object:
        route = self.routes.resolve(ref, agent)
        entry = self.config.providers.get(route.provider)
        return route.base_url, route.headers, entry and entry.api_key, entry and entry.api


def _alike(one: Pin, other: Pin) -> bool:
    first, second = one.policy, other.policy
    return (first.runtime, first.fallback) == (second.runtime, second.fallback)


def _could_only_fail(pin: Pin, ref: str, agent: Agent, selector: Selector) -> bool:
    """Whether copying a whole-agent pin to this model could only make its turns fail.

    A pin to the Claude CLI, say, was never meant for another agent's GPT model.
    """
    policy = pin.policy
    fails_closed = policy.source == "agent" and policy.fallback == "none"
    return fails_closed and selector.declines(policy.runtime, ref, agent)


def _halves(ref: str) -> tuple[str, str]:
    provider, _, model = ref.partition("/")
    return provider, model


def _legacy_pin(before: _ModelLookup, ref: str, agent: Agent, legacy: Provider) -> Pin:
    """The pin for a legacy ref: its own, or else the runtime that its provider implies."""
    pin = before.pin(ref, agent)
    if pin.policy.runtime == AUTO and legacy.runtime:
        return pins.make_pin(legacy.runtime, None, "model", ref)
    return pin


def judge_legacy_refs(
    config: Config, providers: Mapping[str, Provider]
) -> tuple[dict[str, str], dict[str, str]]:
    """The refs to rename, with their new form; and those to keep, with the reason."""
    before = _ModelLookup(config, providers)
    renamed: dict[str, str] = {}
    kept: dict[str, str] = {}
    for agent in config.agents.values():
        for ref in before.refs(agent):
            name, model = _halves(ref)
            if (legacy := providers.get(name)) and legacy.replaced_by:
                renamed[ref] = f"{legacy.replaced_by}/{model}"
                if reason := next(_obstacles(before, ref, agent, renamed, legacy), None):
                    kept[ref] = reason
    return {old: new for old, new in renamed.items() if old not in kept}, kept


def _obstacles(
    before: _ModelLookup, old: str, agent: Agent, renamed: Mapping[str, str], legacy: Provider
) -> Iterator[str]:
    """The reasons why renaming `old` would change how the agent runs it, or runs the new ref."""
    new, refs = renamed[old], before.refs(agent)
    if before.endpoint(old, agent) != before.endpoint(new, agent):
        yield f"{new} has another endpoint or key"
    wanted = _legacy_pin(before, old, agent, legacy)
    for other in (ref for ref in refs if ref != old and renamed.get(ref, ref) == new):
        pin = before.pin(other, agent)
        if pin.policy.runtime != AUTO and not _alike(pin, wanted):
            yield f"{other} is pinned differently"
        if before.routes.resolve(other, agent).params != before.routes.resolve(old, agent).params:
            yield f"{other} has other params"
    for scope in agent.scopes:
        section = _section(before.config.written, scope.place) or {}
        if "${" in str(section.get("model")):
            yield "the agent's model comes from a variable"


def _wanted_pins(
    before: _ModelLookup,
    agent: Agent,
    renamed: Mapping[str, str],
    providers: Mapping[str, Provider],
) -> dict[str, Pin]:
    refs = before.refs(agent)
    wanted = {ref: before.pin(ref, agent) for ref in refs if ref not in renamed}
    for ref in sorted(renamed.keys() & refs, key=lambda ref: before.pin(ref, agent) != pins.NO_PIN):
        wanted[renamed[ref]] = _legacy_pin(before, ref, agent, providers[_halves(ref)[0]])
    return wanted


def _section(written: Written, place: Place) -> Written | None:
    found: Any = written
    for key in place:
        if isinstance(found, dict):  # The place has its ids in lower case.
            found = next((found[k] for k in found if k.strip().lower() == key), None)
        elif found is not None:
            found = found[key]
    return found if isinstance(found, dict) else None


def _rename_refs(section: Written, renamed: Mapping[str, str]) -> None:
    by_key = {model_key(old): new for old, new in renamed.items()}

    def current(value: Any) -> Any:
        if isinstance(value, list):
            return list(dict.fromkeys(map(current, value)))
        if isinstance(value, dict):
            return {key: current(item) for key, item in value.items()}
        return by_key.get(model_key(value), value) if isinstance(value, str) else value

    if section.get("model"):
        section["model"] = current(section["model"])
    if section.get("models"):
        spelling: dict[str, str] = {}
        models: Written = {}
        for spelt, entry in section["models"].items():
            key = spelling.setdefault(model_key(current(spelt)), current(spelt))
            models[key] = models.get(key, {}) | entry
        section["models"] = models


def _write_pin(written: Written, agent: Agent, ref: str, pin: Pin) -> None:
    scope, policy = agent.scopes[0], pin.policy
    section = _section(written, scope.place)
    if section is None:  # Only the defaults can be missing.
        section = written["agents"]["defaults"] = {}
    section["models"] = section.get("models") or {}
    entry = section["models"].setdefault(scope.keys.get(model_key(ref), ref), {})
    entry["agentRuntime"] = {"id": policy.runtime}
    if pin.fallback_is_written:
        entry["agentRuntime"]["fallback"] = policy.fallback
