"""Which runtime a turn asks for, and where it says so."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from harness_host._routes import Settings
from harness_host.config import Agent
from harness_host.config._places import Place, spell
from harness_protocol import Record

AUTO = "auto"
EMBEDDED = "embedded"
VARIABLE = "OPENCLAW_AGENT_RUNTIME"
WHOLE_AGENT_KEYS = ("agentRuntime", "embeddedHarness")

Source = Literal["caller", "session", "environment", "model", "provider", "agent", "implicit"]


class Policy(Record, frozen=True):
    """A runtime's id or `auto`, whether `embedded` may stand in, and the kind of place."""

    runtime: str
    fallback: Literal["embedded", "none"]
    source: Source


class Pin(Struct, frozen=True):
    """A policy, and the words in which a message names its `origin`."""

    policy: Policy
    origin: str
    fallback_is_written: bool


def make_pin(runtime: str, fallback: str | None, source: Source, origin: str) -> Pin:
    """Unless `fallback` says otherwise, `auto` falls back and a named runtime does not."""
    runtime = runtime.strip().lower()
    if runtime in ("", "default"):
        runtime = AUTO
    falls_back = runtime == AUTO if fallback is None else fallback != "none"
    policy = Policy(runtime, "embedded" if falls_back else "none", source)
    return Pin(policy, origin, fallback_is_written=fallback is not None)


NO_PIN = make_pin(AUTO, None, "implicit", "the default")


def scoped_pin(places: Iterable[Settings]) -> Pin | None:
    """The first `agentRuntime` with an id, or else the first with only a fallback."""
    written = [(place, pin) for place, entry in places if (pin := entry.agent_runtime)]
    for place, pin in sorted(written, key=lambda found: not found[1].id):
        if pin.id or pin.fallback:
            source: Source = "provider" if place[:-1] == ("models", "providers") else "model"
            return make_pin(pin.id, pin.fallback, source, spell((*place, "agentRuntime")))
    return None


def session_pin(recorded: str | None) -> Pin | None:
    """What the older rule puts before the config."""
    if recorded:
        return make_pin(recorded, None, "session", "the session (until it is reset)")
    if runtime := os.environ.get(VARIABLE, "").strip():
        return make_pin(runtime, None, "environment", VARIABLE)
    return None


def whole_agent_pin(agent: Agent, keys: Collection[str]) -> Pin | None:
    """The narrowest pin under `keys`. One with only a fallback takes a wider one's runtime."""
    written = [pin for pin in _whole_agent_pins(agent, keys) if pin.runtime or pin.fallback]
    if not written:
        return None
    runtime = next((pin.runtime for pin in written if pin.runtime), AUTO)
    return make_pin(runtime, written[0].fallback, "agent", spell(written[0].place))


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
