"""Checks each agent's models by taking a turn's steps, up to the point of sending a prompt."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass

import anyio
from msgspec.structs import replace

from harness_host._api.inventory import HarnessInfo, Inventory
from harness_host._features import find_workspace
from harness_host._handlers import Handlers
from harness_host._spec import TurnSettings, TurnSpec, launched_ids, resolve
from harness_host.config import Agent, Config
from harness_host.doctor._finding import Finding, Status
from harness_host.doctor._options import check_folders, check_options, check_sandbox
from harness_host.selection._selector import Choice, Selector
from harness_host.turns._prepare import Preparer
from harness_protocol import Harness, Route, __version__
from harness_protocol.errors import HostError


@dataclass(frozen=True)
class _Use:
    """One of an agent's models, with the runtime selected for it."""

    subject: str
    settings: TurnSettings
    choice: Choice


class RuntimeChecks:
    """Checks the selection for each agent's models, and then each runtime."""

    def __init__(
        self,
        config: Config,
        harnesses: Mapping[str, Harness],
        selector: Selector,
        inventory: Inventory,
        preparer: Preparer,
        tools: list[str],
    ) -> None:
        self._config, self._harnesses, self._selector = config, harnesses, selector
        self._inventory, self._preparer, self._tools = inventory, preparer, tools
        self._launched = launched_ids(config)
        self._findings: list[Finding] = []
        self._uses: list[_Use] = []
        self._pinned: set[str] = set()
        self._greeted: dict[str, list[Finding]] = {}

    async def run(self) -> list[Finding]:
        for agent in _reachable_agents(self._config):
            await self._select_for(agent)
        async with anyio.create_task_group() as group:
            for harness in self._harnesses.values():
                group.start_soon(self._greet, harness)
        return [
            *self._findings,
            *(finding for name in sorted(self._greeted) for finding in self._greeted[name]),
        ]

    async def _select_for(self, agent: Agent) -> None:
        if (settings := await self._settings(agent)) is None:
            return
        chain, first = (agent.model, *agent.fallbacks), len(self._findings)
        runtimes: set[str] = set()
        for ref in dict.fromkeys((*chain, *_pinned_refs(self._config, agent))):
            subject = f"{ref} (agent {agent.id})" if agent.id and ref in chain else ref
            try:
                choice = self._selector.select(ref, agent=agent, access=agent.access)
            except HostError as error:
                self._findings.append(Finding("selection", subject, "error", error.message))
                continue
            self._pinned.add(choice.harness.id)
            if ref in chain:
                self._uses.append(_Use(subject, settings, choice))
                self._findings.append(_selected(subject, choice))
                runtimes.add(choice.harness.id)
        if not runtimes or runtimes - self._launched:
            self._findings[first:first] = _check_folders_here(agent)

    async def _settings(self, agent: Agent) -> TurnSettings | None:
        """The agent's settings. Its folders are checked apart, and hold up no other check."""
        writable = None if agent.access == "workspace-write" else ()
        spec = TurnSpec(prompt="Hello.", agent=agent.id, writable=writable)
        for workspace in (None, "/"):  # The working directory may be gone.
            try:
                spec = replace(spec, workspace=workspace)
                return await resolve(self._config, spec, Handlers(), check_folders=False)
            except HostError as error:
                self._findings.append(Finding("selection", _subject(agent), "error", error.message))
        return None

    async def _greet(self, harness: Harness) -> None:
        """Inspect a harness once for each provider that it serves, since logins differ by route."""
        findings = self._greeted[harness.id] = []
        uses = [use for use in self._uses if use.choice.harness is harness]
        if harness.id in self._launched:
            findings += await self._check_launcher(harness, uses)
            if findings[0].status != "ok":
                return
        if not uses:
            info = await self._inventory.inspect(harness, None)
            findings.append(_idle_runtime(info, pinned=harness.id in self._pinned))
        infos: dict[tuple[str, str | None], HarnessInfo] = {}
        for use in uses:
            route = use.choice.route
            if (info_key := (route.provider, route.base_url)) not in infos:
                infos[info_key] = await self._inventory.inspect(harness, route)
                findings.append(_used_runtime(infos[info_key], route))
            if infos[info_key].error is None:
                findings += await self._check_contract(use, infos[info_key])

    async def _check_launcher(self, harness: Harness, uses: list[_Use]) -> list[Finding]:
        """Reach the far side, and look there for the folders of the agents that would run there."""
        async with AsyncExitStack() as cleanup:
            try:
                visit = await self._preparer.visit(os.urandom(8).hex(), harness, cleanup)
            except HostError as error:
                status: Status = "error" if harness.id in self._pinned else "warning"
                return [Finding("launcher", harness.id, status, error.message)]
            reached = f"harness-host {__version__} on {visit.link.machine}"
            findings = [Finding("launcher", harness.id, "ok", f"{visit.link.launcher}: {reached}")]
            for settings in {use.settings.agent.id: use.settings for use in uses}.values():
                try:
                    await visit.locate(settings.written)
                except HostError as error:
                    subject = f"{harness.id} for {_subject(settings.agent)}"
                    findings.append(Finding("launcher", subject, "error", error.message))
        return findings

    async def _check_contract(self, use: _Use, info: HarnessInfo) -> list[Finding]:
        harness, policy = use.choice.harness, use.settings.agent.tool_policy
        allowed = [name for name in self._tools if not policy.refusal(name)]
        subject, findings = f"{harness.id} for {use.subject}", list[Finding]()
        try:
            await harness.negotiate()
            findings, features = check_options(subject, use.settings.features, harness)
            findings += check_sandbox(subject, features, info)
            settings = replace(use.settings, features=features)
            self._preparer.require_contract(harness, settings, allowed)
        except HostError as error:
            findings.append(Finding("runtime", subject, "error", error.message))
        return findings


def _subject(agent: Agent) -> str:
    return f"agent {agent.id}" if agent.id else "agents.defaults"


def _check_folders_here(agent: Agent) -> Iterator[Finding]:
    yield from check_folders(_subject(agent), agent)
    try:
        find_workspace(agent.workspace)
    except HostError as error:
        yield Finding("selection", _subject(agent), "error", error.message)


def _reachable_agents(config: Config) -> list[Agent]:
    """The agents that can run a turn. `agents.defaults` cannot if a named agent is the default."""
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
    """The finding for a runtime that no agent uses by default. It fails only if a pin needs it."""
    message = info.error.message if info.error else _describe(info)
    if pinned:
        return Finding("runtime", info.id, "error" if info.error else "ok", message)
    return Finding("runtime", info.id, "note", f"not in use; {message}")


def _describe(info: HarnessInfo) -> str:
    auth = info.auth
    login = f"login {auth.state}: {auth.detail}" if auth.detail else f"login {auth.state}"
    return ", ".join(filter(None, (info.version, info.program, login)))
