"""The agents and the models from which a remote caller may pick."""

from contextlib import suppress
from typing import Any

from harness_host import Host, ModelInfo
from harness_host._errors import ForbiddenError
from harness_host.config import Agent, model_key
from harness_host.config._places import suggest
from harness_host.selection._routes import Routes, named_models
from harness_protocol.errors import InputError, SelectionError


class Choices:
    """A model decides who gets the conversation and who pays, so the config must name it."""

    def __init__(self, host: Host) -> None:
        self._host, self._config, self._routes = host, host.config, Routes(host.config, {})

    def options(self, agent: str | None, model: str | None) -> dict[str, Any]:
        """Check the caller's `agent` and `model`, and return them as options of a turn."""
        agents = self._agents(agent)
        return {"agent": agent, "model": None if model is None else self._pick(model, agents)}

    def for_every_agent(self, model: str) -> str:
        """Check a model that is to be stored with a session, whose turns may name any agent."""
        return self._pick(model, self._all_agents())

    def models(self, agent: str | None) -> list[ModelInfo]:
        """The models that `options` takes with this agent."""
        agents = self._agents(agent)
        found = []
        for model in self._offered(agents).values():
            info = ModelInfo(model, None)
            with suppress(SelectionError):
                info = ModelInfo(model, self._host.select(model, agent=agent).runtime)
            found.append(info)
        return found

    def _agents(self, name: str | None) -> list[Agent]:
        """The agents that a turn may run as. If neither it nor we name one, a worker may."""
        if name is None:
            own = self._host._options.get("agent")
            return [self._config.agent(own)] if own else self._all_agents()
        if (agent := self._config.agents.get(name.strip().lower())) is None:
            hint = suggest(name.lower(), filter(None, self._config.agents))
            raise InputError(f"`agent` is {name!r}, which the config does not have; {hint}")
        return [agent]

    def _all_agents(self) -> list[Agent]:
        return [self._config.default_agent, *(a for a in self._config.agents.values() if a.id)]

    def _pick(self, model: str, agents: list[Agent]) -> str:
        offered = self._offered(agents)
        with suppress(InputError):
            if picked := offered.get(self._key(model, agents[0])):
                return picked
        whose = "the agent" if len({agent.id for agent in agents}) == 1 else "every agent"
        remedy = f"use one of {', '.join(offered.values())}" if offered else "leave it out"
        if whose == "every agent":
            remedy += ", or give it with a turn that names its `agent`"
        raise ForbiddenError(f"`model` must be one that the config names for {whose}; {remedy}")

    def _offered(self, agents: list[Agent]) -> dict[str, str]:
        """The models that all these agents have, by their keys."""
        own = self._host._options.get("model")
        first, *others = (
            {
                self._key(model, agent): self._routes.resolve(model, agent).ref
                for model in (own, agent.model, *agent.fallbacks, *named_models(agent))
                if model
            }
            for agent in agents
        )
        return {key: model for key, model in first.items() if all(key in each for each in others)}

    def _key(self, model: str, agent: Agent) -> str:
        return model_key(self._routes.resolve(model, agent).ref)
