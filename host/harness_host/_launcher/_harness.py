"""`LaunchedHarness`, which takes the place of a harness that runs on the far side of a launcher."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from harness_host._launcher import messages as wire
from harness_host._launcher._connection import LauncherConnection
from harness_host._launcher._visit import Visit
from harness_host.config import Config
from harness_host.config._places import mistake, suggest
from harness_host.plugins._registry import Registry
from harness_host.store._node import node_id
from harness_protocol import (
    Attempt,
    AttemptResult,
    Binding,
    Harness,
    HarnessContext,
    HarnessSettings,
    HostLink,
    Report,
    Route,
    Support,
    run_in_thread,
)
from harness_protocol.errors import HostError
from harness_protocol.stdio.messages import (
    Empty,
    InspectParams,
    ResetParams,
    SteerParams,
    SteerResult,
)
from harness_protocol.transport import Pool
from harness_protocol.transport._connection import stderr_log

# A beat gives what is left of the lease in eighths of the silence, so that must fit in a lease.
_SILENCE_PER_LEASE = 0.8


def use_launchers(registry: Registry, config: Config) -> None:
    """Replace each harness that has a launcher. Raises `ConfigError` if there is no such one."""
    for id, settings in config.harnesses.items():
        if not settings.launcher:
            continue
        if id in registry.harnesses:
            if config.store.url:
                longest = config.store.lease_seconds * _SILENCE_PER_LEASE
                settings = replace(settings, silence_seconds=min(settings.silence_seconds, longest))
            entry = config.plugins.entries.get(plugin := registry.harness_plugins[id])
            registry.harnesses[id] = LaunchedHarness(
                registry.harnesses[id], settings, plugin, entry.config if entry else {}
            )
        elif not (settings.kind or id in registry.unavailable):
            # Else the runtime that was meant would run on this machine.
            problem = f"there is no runtime {id}; {suggest(id, registry.harnesses)}"
            raise mistake(("harnesses", id, "launcher"), problem)


class LaunchedHarness(Harness):
    """Passes each call on to the same harness on the far side.

    The harness of this side, `local`, is never opened. It only says which routes it takes, so that
    selection needs no link. An attempt must be inside a `visit`.
    """

    placement = "child process"

    def __init__(
        self, local: Harness, settings: HarnessSettings, plugin: str, plugin_config: dict[str, Any]
    ) -> None:
        self.id, self.label, self.aliases = local.id, local.label, local.aliases
        self.contract = local.contract
        self._local, self._settings = local, settings
        self._plugin, self._plugin_config = plugin, plugin_config
        self._visits: dict[str, Visit] = {}
        self._owner: str | None = None
        if hasattr(local, "replay_rules"):
            self.replay_rules = local.replay_rules

    def supports(self, route: Route, *, pinned: bool) -> Support:
        return replace(self._local.supports(route, pinned=pinned), missing=None)

    async def open(self, context: HarnessContext) -> None:
        self._context = context
        context.secrets.add_named(self._settings.env)
        # The caps are for the far side's children. A link is replaced only if it is outdated.
        limits = HarnessSettings(idle_seconds=self._settings.idle_seconds)
        self._links: Pool[LauncherConnection] = Pool(context, limits)

    async def aclose(self) -> None:
        await self._links.aclose()

    @asynccontextmanager
    async def visit(self, attempt_id: str) -> AsyncIterator[Visit]:
        """Keep a link for one attempt, from its preparation to its end."""
        async with await self._link() as link:
            self._visits[attempt_id] = visit = Visit(link, attempt_id)
            try:
                yield visit
            finally:
                del self._visits[attempt_id]
                if link.ignored_interrupt:
                    self._links.retire(link)

    async def negotiate(self) -> None:
        async with await self._link() as link:
            await link.ask("launcher/negotiate", Empty(), Empty)

    async def inspect(self, route: Route | None) -> Report:
        async with await self._link() as link:
            report = await link.ask("harness/inspect", InspectParams(route), Report)
        program = " ".join(filter(None, (report.program, f"on {link.machine}")))
        # With no detail, the host would fill in what it finds of a login on this machine.
        auth = replace(report.auth, detail=report.auth.detail or "it is kept on the far side")
        return replace(report, program=program, auth=auth)

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self._visits[attempt.id].link.run("turn/run", attempt, host)

    async def compact(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self._visits[attempt.id].link.run("session/compact", attempt, host)

    async def steer(self, attempt_id: str, text: str) -> bool:
        if (visit := self._visits.get(attempt_id)) is None:
            return False
        try:
            params = SteerParams(attempt_id, text)
            return (await visit.link.ask("turn/steer", params, SteerResult)).accepted
        except HostError:
            return False

    async def reset(self, session: str, binding: Binding | None) -> None:
        # Every runtime hears of every reset. One that can hold nothing should not need its link.
        has_threads = self.contract.history == "harness" and self._context.state_dir.exists()
        if binding is not None or has_threads or self._links.children():
            async with await self._link() as link:
                await link.ask("session/reset", ResetParams(session, binding), Empty)

    async def _link(self) -> AbstractAsyncContextManager[LauncherConnection]:
        self._owner = self._owner or await run_in_thread(node_id, self._context.state_dir)
        return self._links.lease(self.id, partial(self._connect, self._owner), turns=math.inf)

    def _connect(self, owner: str) -> LauncherConnection:
        configure = wire.Configure(
            settings=replace(self._settings, launcher=()),
            plugin=self._plugin,
            plugin_config=self._plugin_config,
            owner=owner,
            is_recorded=self._context.tap is not None,
            logs_stderr=stderr_log.isEnabledFor(logging.DEBUG),
        )
        return LauncherConnection(self.id, self._context, self._settings, configure, self._adopt)

    def _adopt(self, runtime: wire.Runtime) -> None:
        self.label, self.version, self.contract = runtime.label, runtime.version, runtime.contract
