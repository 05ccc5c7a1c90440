"""Taking each agent's models as far as a turn gets before it sends its prompt."""

from collections.abc import Iterator
from dataclasses import dataclass

import anyio

from harness_host._options import TurnOptions
from harness_host._selection import Choice
from harness_host._services import Services
from harness_host._survey import HarnessInfo, inspect_harness
from harness_host.config import Agent, Config
from harness_host.doctor._finding import Finding, Status
from harness_host.tools._policy import Policy
from harness_host.turns._needs import require_contract
from harness_host.turns._request import Request, resolve_request
from harness_protocol import Harness, Route
from harness_protocol.errors import HostError


@dataclass(frozen=True)
class _Use:
    """One of an agent's models, with the runtime selected for it."""

    subject: str
    request: Request
    choice: Choice


class RuntimeChecks:
    """Checks the selection for each agent's models, and then each runtime."""

    def __init__(self, services: Services, tools: list[str]) -> None:
        self._services = services
        self._tools = tools
        self._findings: list[Finding] = []
        self._uses: list[_Use] = []
        self._pinned: set[str] = set()
        self._greeted: dict[str, list[Finding]] = {}

    async def run(self) -> list[Finding]:
        for agent in _reachable_agents(self._services.config):
            await self._select_for(agent)
        async with anyio.create_task_group() as group:
            for harness in self._services.registry.harnesses.values():
                group.start_soon(self._greet, harness)
        return [
            *self._findings,
            *(finding for name in sorted(self._greeted) for finding in self._greeted[name]),
        ]

    async def _select_for(self, agent: Agent) -> None:
        config = self._services.config
        if (request := await self._request(agent)) is None:
            return
        chain = (agent.model, *agent.fallbacks)
        for ref in dict.fromkeys((*chain, *_pinned_refs(config, agent))):
            subject = f"{ref} (agent {agent.id})" if agent.id and ref in chain else ref
            try:
                choice = self._services.selector.select(ref, agent=agent, access=agent.access)
            except HostError as error:
                self._findings.append(Finding("selection", subject, "error", error.message))
                continue
            self._pinned.add(choice.harness.id)
            if ref in chain:
                self._uses.append(_Use(subject, request, choice))
                self._findings.append(_selected(subject, choice))

    async def _request(self, agent: Agent) -> Request | None:
        """A turn's request. A missing workspace is reported, but holds up no other check."""
        options: TurnOptions = {"agent": agent.id} if agent.id else {}
        subject = f"agent {agent.id}" if agent.id else "agents.defaults"
        for _ in range(2):
            try:
                return await resolve_request(self._services.config, "Hello.", options)
            except HostError as error:
                self._findings.append(Finding("selection", subject, "error", error.message))
                options["workspace"] = "/"
        return None

    async def _greet(self, harness: Harness) -> None:
        """Greet it once for each provider that it serves, since the login goes with the route."""
        findings = self._greeted[harness.id] = []
        uses = [use for use in self._uses if use.choice.harness is harness]
        if not uses:
            info = await inspect_harness(self._services, harness, None)
            findings.append(_idle_runtime(info, pinned=harness.id in self._pinned))
        infos: dict[tuple[str, str | None], HarnessInfo] = {}
        for use in uses:
            route = use.choice.route
            if (info_key := (route.provider, route.base_url)) not in infos:
                infos[info_key] = await inspect_harness(self._services, harness, route)
                findings.append(_used_runtime(infos[info_key], route))
            if infos[info_key].error is None:
                findings += await self._check_contract(use)

    async def _check_contract(self, use: _Use) -> list[Finding]:
        services, harness = self._services, use.choice.harness
        policy = Policy(use.request.agent.tool_rules)
        try:
            await harness.negotiate()
            require_contract(
                harness,
                use.request,
                [name for name in self._tools if not policy.refusal(name)],
                policy,
                has_tool_hooks=services.hooks.has("before_tool_call"),
                has_engine=services.engine.is_custom,
            )
        except HostError as error:
            return [Finding("runtime", f"{harness.id} for {use.subject}", "error", error.message)]
        return []


def _reachable_agents(config: Config) -> list[Agent]:
    """The bare defaults run no turn once a named agent is the default."""
    return [agent for agent in config.agents.values() if agent.id or agent is config.default_agent]


def _pinned_refs(config: Config, agent: Agent) -> Iterator[str]:
    """A ref for every pin, since a caller may ask for any model."""
    for scope in agent.scopes:
        yield from (ref for ref, entry in scope.settings.models.items() if entry.agent_runtime)
    for name, provider in config.providers.items():
        yield from (f"{name}/{row.id}" for row in provider.models if row.agent_runtime)
        if provider.agent_runtime:
            yield f"{name}/*"


def _selected(subject: str, choice: Choice) -> Finding:
    selection = choice.selection
    if selection.reason == "fallback":
        return Finding("selection", subject, "warning", choice.warnings[-1])
    outcome = f"{selection.runtime} ({selection.reason}; {selection.execution})"
    return Finding("selection", subject, "ok", outcome)


def _used_runtime(info: HarnessInfo, route: Route) -> Finding:
    subject = f"{info.id} for {route.provider}"
    if info.error:
        return Finding("runtime", subject, "error", info.error.message)
    status: Status = "error" if info.auth.state == "missing" else "ok"
    return Finding("runtime", subject, status, _describe(info))


def _idle_runtime(info: HarnessInfo, *, pinned: bool) -> Finding:
    """No agent runs on it by default, so it fails only if a pin relies on it."""
    message = info.error.message if info.error else _describe(info)
    if pinned:
        return Finding("runtime", info.id, "error" if info.error else "ok", message)
    return Finding("runtime", info.id, "note", f"not in use; {message}")


def _describe(info: HarnessInfo) -> str:
    auth = info.auth
    login = f"login {auth.state}: {auth.detail}" if auth.detail else f"login {auth.state}"
    return ", ".join(filter(None, (info.version, info.program, login)))
