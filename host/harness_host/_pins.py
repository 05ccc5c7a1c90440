"""Which runtime a turn asks for, and where it says so."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from harness_host._routes import Settings
from harness_host.config import Agent
from harness_host.config._places import spell
from harness_protocol import Record

AUTO = "auto"
EMBEDDED = "embedded"
VARIABLE = "OPENCLAW_AGENT_RUNTIME"

Source = Literal["caller", "session", "environment", "model", "provider", "agent", "implicit"]


class Policy(Record, frozen=True):
    """A runtime's id or `auto`, whether `embedded` may stand in, and the kind of place."""

    runtime: str
    fallback: Literal["embedded", "none"]
    source: Source


@dataclass(frozen=True)
class Pin:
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
        return make_pin(recorded, None, "session", "the session's last turn, until it is reset")
    if runtime := os.environ.get(VARIABLE, "").strip():
        return make_pin(runtime, None, "environment", VARIABLE)
    return None


def embedded_harness_pin(agent: Agent) -> Pin | None:
    """The agent's `embeddedHarness`. One with only a fallback takes the defaults' runtime."""
    written = [(s.place, pin) for s in agent.scopes if (pin := s.settings.embedded_harness)]
    written = [(place, pin) for place, pin in written if pin.runtime or pin.fallback]
    if not written:
        return None
    runtime = next((pin.runtime for _, pin in written if pin.runtime), AUTO)
    place, narrowest = written[0]
    return make_pin(runtime, narrowest.fallback, "agent", spell((*place, "embeddedHarness")))


def ignored_keys(*, session_rule: bool) -> tuple[str, ...]:
    """The keys of the whole-agent pins that do not steer selection."""
    return ("agentRuntime",) if session_rule else ("agentRuntime", "embeddedHarness")


def ignored_pins(agent: Agent, *, session_rule: bool) -> Iterator[str]:
    """A warning for each whole-agent pin that is set but does not steer selection."""
    for scope in agent.scopes:
        written = {
            "agentRuntime": scope.settings.agent_runtime,
            "embeddedHarness": scope.settings.embedded_harness,
        }
        for key in filter(written.get, ignored_keys(session_rule=session_rule)):
            yield (
                f"{spell((*scope.place, key))} does not choose the runtime; "
                "run `harness-host doctor --fix` to move it to the agent's models"
            )
    if not session_rule and os.environ.get(VARIABLE, "").strip():
        yield (
            f"{VARIABLE} does not choose the runtime; unset it, and pass --runtime "
            "or set agentRuntime on the model or its provider"
        )
