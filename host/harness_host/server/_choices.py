"""The agents and the models from which a remote caller may pick."""

from contextlib import suppress
from typing import Any

from harness_host import Host, ModelInfo
from harness_host.config import Agent, model_key
from harness_host.config._places import suggest
from harness_host.selection._routes import Routes
from harness_host.turns._confinement import least_access, model_not_offered, offered_models
from harness_protocol.errors import InputError, SelectionError


class Choices:
    """Checks a caller's `agent` and `model` against a host's config."""

    def __init__(self, host: Host) -> None:
        self._host, self._config = host, host.config

    def options(self, name: str | None, model: str | None) -> dict[str, Any]:
        """Check the caller's `agent` and `model`, and return them as options of a session."""
        agent = self._agent(name)
        if model is not None:
            model = self._pick(model, agent, self._offered(agent), "the agent")
        own = self._host._options.get("access")
        return {"agent": name, "model": model, "access": own and least_access(agent, own)}

    def for_every_agent(self, model: str) -> str:
        """Check a model that is to be stored with a session, whose turns may name any agent."""
        default = self._agent(None)
        others = [self._offered(agent) for agent in self._config.agents.values() if agent.id]
        shared = {
            key: ref
            for key, ref in self._offered(default).items()
            if all(key in offered for offered in others)
        }
        return self._pick(model, default, shared, "every agent")

    def models(self, agent: str | None) -> list[ModelInfo]:
        """The models that `options` takes with this agent."""
        found = []
        for model in self._offered(self._agent(agent)).values():
            info = ModelInfo(model, None)
            with suppress(SelectionError):
                info = ModelInfo(model, self._host.select(model, agent=agent).runtime)
            found.append(info)
        return found

    def _agent(self, name: str | None) -> Agent:
        if name is None:
            own = self._host._options.get("agent")
            return self._config.agent(own) if own else self._config.default_agent
        if (agent := self._config.agents.get(name.strip().lower())) is None:
            hint = suggest(name.lower(), filter(None, self._config.agents))
            raise InputError(f"`agent` is {name!r}, which the config does not have; {hint}")
        return agent

    def _offered(self, agent: Agent) -> dict[str, str]:
        return offered_models(self._config, agent, self._host._options.get("model"))

    def _pick(self, model: str, agent: Agent, offered: dict[str, str], whose: str) -> str:
        with suppress(InputError):
            if picked := offered.get(model_key(Routes(self._config, {}).resolve(model, agent).ref)):
                return picked
        raise model_not_offered(whose, offered)
