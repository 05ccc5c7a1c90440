"""Pins: the places where a caller or the config demands a runtime, and which of them counts."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from harness_host.config import Agent
from harness_host.config._places import Place, spell
from harness_host.selection._routes import Settings
from harness_protocol import Record

AUTO = "auto"
EMBEDDED = "embedded"
VARIABLE = "OPENCLAW_AGENT_RUNTIME"
WHOLE_AGENT_KEYS = ("agentRuntime", "embeddedHarness")

Source = Literal["caller", "session", "environment", "model", "provider", "agent", "implicit"]


class Policy(Record, frozen=True):
    """The runtime that a turn asks for, or `auto`.

    `fallback` says whether `embedded` may stand in for it, and `source` who asked.
    """

    runtime: str
    fallback: Literal["embedded", "none"]
    source: Source


class Pin(Struct, frozen=True):
    """A policy, with the place in the config that sets it, or else a name for its source."""

    policy: Policy
    where: Place | str
    fallback_is_written: bool

    @property
    def origin(self) -> str:
        """Where the pin comes from, in the words of an error message."""
        return self.where if isinstance(self.where, str) else spell(self.where)


def make_pin(runtime: str, fallback: str | None, source: Source, where: Place | str) -> Pin:
    """Unless `fallback` says otherwise, `auto` falls back and a named runtime does not."""
    runtime = runtime.strip().lower()
    if runtime in ("", "default"):
        runtime = AUTO
    falls_back = runtime == AUTO if fallback is None else fallback != "none"
    policy = Policy(runtime, "embedded" if falls_back else "none", source)
    return Pin(policy, where, fallback_is_written=fallback is not None)


NO_PIN = make_pin(AUTO, None, "implicit", "the default")


def scoped_pin(places: Iterable[Settings]) -> Pin | None:
    """The pin of a model or its provider. The first with an id wins, then one with a fallback."""
    written = [(place, pin) for place, entry in places if (pin := entry.agent_runtime)]
    for place, pin in sorted(written, key=lambda found: not found[1].id):
        if pin.id or pin.fallback:
            source: Source = "provider" if place[:-1] == ("models", "providers") else "model"
            return make_pin(pin.id, pin.fallback, source, (*place, "agentRuntime"))
    return None


def session_pin(recorded: str | None) -> Pin | None:
    """The pin that outranks the config under `runtimeSelection: "session"`.

    That is the runtime of the session's last turn, or else the one in the environment variable.
    """
    if recorded:
        return make_pin(recorded, None, "session", "the session (until it is reset)")
    if runtime := os.environ.get(VARIABLE, "").strip():
        return make_pin(runtime, None, "environment", VARIABLE)
    return None


def whole_agent_pin(agent: Agent, keys: Collection[str]) -> Pin | None:
    """The pin that an agent sets for all its models, under one of `keys`.

    The agent's own section wins over the defaults. If it gives only a fallback, the runtime comes
    from the defaults.
    """
    written = [pin for pin in _whole_agent_pins(agent, keys) if pin.runtime or pin.fallback]
    if not written:
        return None
    runtime = next((pin.runtime for pin in written if pin.runtime), AUTO)
    return make_pin(runtime, written[0].fallback, "agent", written[0].place)


def ignored_keys(*, session_rule: bool) -> tuple[str, ...]:
    """The keys of the whole-agent pins that do not steer selection."""
    return ("agentRuntime",) if session_rule else WHOLE_AGENT_KEYS


def ignored_pins(agent: Agent, *, session_rule: bool) -> Iterator[str]:
    """A warning for each pin that is set but does not steer selection."""
    for scope in agent.scopes:
        for key, spelt in scope.keys.items():
            is_glob = "*" in key and not re.fullmatch(r"[^*/]+/\*", key)
            if is_glob and scope.settings.models[spelt].agent_runtime:
                yield (
                    f"{spell((*scope.place, 'models', spelt))} pins no model; "
                    "name one model, or all of a provider's as provider/*"
                )
    for pin in _whole_agent_pins(agent, ignored_keys(session_rule=session_rule)):
        yield (
            f"{spell(pin.place)} does not choose the runtime; "
            "run `harness-host doctor --fix` to move it to the agent's models"
        )
    if not session_rule and os.environ.get(VARIABLE, "").strip():
        yield (
            f"{VARIABLE} does not choose the runtime; unset it, and pass --runtime "
            "or set agentRuntime on the model or its provider"
        )


class _Written(NamedTuple):
    place: Place
    runtime: str
    fallback: str | None


def _whole_agent_pins(agent: Agent, keys: Collection[str]) -> Iterator[_Written]:
    for scope in agent.scopes:
        if "agentRuntime" in keys and (pin := scope.settings.agent_runtime):
            yield _Written((*scope.place, "agentRuntime"), pin.id, pin.fallback)
        if "embeddedHarness" in keys and (older := scope.settings.embedded_harness):
            yield _Written((*scope.place, "embeddedHarness"), older.runtime, older.fallback)
