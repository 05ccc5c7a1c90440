"""What a remote caller's turn may have, given the agent that it runs as.

The options of a host or a worker usually outrank the agent's. But a remote caller picks the agent,
and an operator who wrote one to be harmless does not expect a flag to undo that.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from harness_host._errors import ForbiddenError
from harness_host._spec import DEFAULT_TIMEOUT_SECONDS, TurnSpec
from harness_host.config import Agent, Config, model_key
from harness_host.config._shape import AgentSettings
from harness_host.selection._routes import Routes, named_models
from harness_protocol import ACCESS_LEVELS, Access

T = TypeVar("T")

# Of two values for one of these, neither is the stricter. So the agent's own counts.
_AGENTS_OWN = ("workspace", "writable", "skills", "os_sandbox")


def confined(spec: TurnSpec, worker: TurnSpec, agent: Agent) -> TurnSpec:
    """Hold a remote turn to its agent's own section, its worker's options and its caller's limits.

    `spec` has the options of the host that took the request, and the worker's in its gaps.
    """
    assert spec.remote is not None
    section = _own_section(agent)
    left_to_agent: dict[str, Any] = {
        name: None for name in _AGENTS_OWN if getattr(section, name) is not None
    }
    if spec.written is not None:
        paths = {name: () for name in ("writable", "skills") if name in left_to_agent}
        workspace = None if "workspace" in left_to_agent else spec.written.workspace
        spec = replace(spec, written=replace(spec.written, workspace=workspace, **paths))
    spec = replace(spec, **left_to_agent)
    access = least_access(agent, spec.access, worker.access)
    return replace(
        spec,
        access=access,
        writable=None if (access or agent.access) == "read-only" else spec.writable,
        network=_least(int, spec.network, worker.network, section.network),
        env=spec.env and {name: v for name, v in spec.env.items() if name not in section.env},
        **_limits(spec, worker, agent),
    )


def least_access(agent: Agent, *given: Access | None) -> Access | None:
    """The least of these and of the one in the agent's own section, if any is set."""
    return _least(ACCESS_LEVELS.index, *given, _own_section(agent).access)


def offered_models(config: Config, agent: Agent, hosts_own: str | None) -> dict[str, str]:
    """The models that a remote caller may pick for an agent, by their `model_key`.

    A model decides who gets the conversation and who pays, so the operator must have named it.
    """
    routes = Routes(config, {})
    named = filter(None, (hosts_own, agent.model, *agent.fallbacks, *named_models(agent)))
    return {model_key(ref := routes.resolve(model, agent).ref): ref for model in named}


def check_model(spec: TurnSpec, config: Config, agent: Agent) -> None:
    """The host that took the request checked this too, but may have another default agent."""
    offered = offered_models(config, agent, spec.default_model)
    if spec.model is not None and model_key(spec.model) not in offered:
        raise model_not_offered("the agent", offered)


def model_not_offered(whose: str, offered: dict[str, str]) -> ForbiddenError:
    remedy = "give it with each turn instead"
    if offered:
        remedy = f"use one of {', '.join(offered.values())}"
    return ForbiddenError(f"`model` must be one that the config names for {whose}; {remedy}")


def _limits(spec: TurnSpec, worker: TurnSpec, agent: Agent) -> dict[str, Any]:
    """Each limit as the operator has set it, or as the caller has if that is lower."""
    section, limits = _own_section(agent), {}
    usual = DEFAULT_TIMEOUT_SECONDS if agent.timeout is None else agent.timeout
    for name, own, default, size in (
        ("timeout", section.timeout_seconds, usual, _duration),
        ("max_tokens", section.max_tokens, agent.max_tokens, float),
        ("max_tool_calls", section.max_tool_calls, agent.max_tool_calls, float),
    ):
        given = _least(size, getattr(spec, name), getattr(worker, name), own)
        limits[name] = _least(size, default if given is None else given, getattr(spec.remote, name))
    return limits


def _duration(timeout: float) -> float:
    return timeout or math.inf


def _least(size: Callable[[Any], float], *values: T | None) -> T | None:
    return min((value for value in values if value is not None), key=size, default=None)


def _own_section(agent: Agent) -> AgentSettings:
    """What the agent sets itself. A flag may replace what it has from `agents.defaults`."""
    return AgentSettings() if agent.id is None else agent.scopes[0].settings
