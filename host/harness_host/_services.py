"""What the turns of an open host share, and the order in which it is closed."""

import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from harness_host._background import Background
from harness_host._options import by_name
from harness_host._recorder import Recorder
from harness_host._selection import Selector
from harness_host.config import Config
from harness_host.plugins._engine import Engine
from harness_host.plugins._hooks import OBSERVE_SECONDS, Hooks
from harness_host.plugins._registry import Registry
from harness_host.turns._lanes import Lanes
from harness_protocol import Binding, Harness, HarnessContext, Secrets, Tasks, Tool

if TYPE_CHECKING:
    from harness_host.store import Store
    from harness_host.tools._mcp import McpServers
    from harness_host.turns._runner import Runner

STOP_SECONDS = 15

log = logging.getLogger("harness_host")

serving: "ContextVar[Services | None]" = ContextVar("serving", default=None)
"""Set for a turn, and so for its tools, handlers and hooks."""


class Services:
    """While the host closes, it takes no turns, but stays open for the last hooks."""

    def __init__(
        self,
        config: Config,
        registry: Registry,
        selector: Selector,
        secrets: Secrets,
        *,
        tasks: Tasks,
        state_dir: Path,
        record: str | os.PathLike[str] | None,
    ) -> None:
        self.config, self.registry, self.selector = config, registry, selector
        self.secrets, self.tasks, self.state_dir = secrets, tasks, state_dir
        self.hooks = Hooks(registry, secrets)
        self.engine = Engine(registry.engine)
        self.lanes = Lanes()
        self.runners: set[Runner] = set()
        self.background = Background(tasks)
        self.takes_turns = self.is_open = True
        self._closed = anyio.Event()
        self._recorder = None if record is None else Recorder(record, secrets)
        self._opening = {id: anyio.Lock() for id in registry.harnesses}
        self._opened: dict[str, Harness] = {}

    @cached_property
    def store(self) -> "Store":
        from harness_host.store import Store  # One-off turns never need it.

        return Store(self.state_dir)

    @cached_property
    def _mcp(self) -> "McpServers":
        from harness_host.tools._mcp import McpServers

        return McpServers(self.config, self.tasks, self.secrets)

    async def tools(self, given: tuple[Tool, ...]) -> dict[str, Tool]:
        """The caller's tools, with those of plugins and MCP servers."""
        remote = await self._mcp.tools() if self.config.mcp.servers else ()
        return by_name((*given, *self.registry.tools.values(), *remote))

    async def open(self, harness: Harness) -> None:
        if harness.id not in self._opened:
            async with self._opening[harness.id]:
                if harness.id not in self._opened:
                    await harness.open(self._context(harness))
                    self._opened[harness.id] = harness

    async def reset_harnesses(self, key: str, bindings: Mapping[str, Binding]) -> None:
        """Tell every harness that a session starts afresh. A failure is logged."""

        async def reset(harness: Harness) -> None:
            await self.open(harness)
            await harness.reset(key, bindings.get(harness.id))

        async with anyio.create_task_group() as group:
            for harness in self.registry.harnesses.values():
                group.start_soon(self._bounded, f"resetting {harness.id}", reset, harness)

    async def aclose(self) -> None:
        """Bounded, repeatable, and safe from any task, since the work has a task of its own."""
        with anyio.CancelScope(shield=True):
            if self.takes_turns:
                self.takes_turns = False
                try:
                    self.tasks.spawn(self._close_shielded)
                except RuntimeError:  # As it exits, asyncio cancels every task, and so our group.
                    await self._close()
            if serving.get() is not self:  # A tool or a hook would be waiting for itself.
                await self._closed.wait()

    def _context(self, harness: Harness) -> HarnessContext:
        return HarnessContext(
            state_dir=self.state_dir / "harnesses" / harness.id,
            tasks=self.tasks,
            secrets=self.secrets,
            tap=self._recorder.tap if self._recorder else None,
        )

    async def _close_shielded(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._close()

    async def _close(self) -> None:
        try:
            for runner in self.runners:
                runner.stopper.stop()
            with anyio.move_on_after(STOP_SECONDS):
                while self.runners:
                    await next(iter(self.runners)).done.wait()
            with anyio.move_on_after(OBSERVE_SECONDS):
                await self.background.drain()
            self.is_open = False
            closers = {id: harness.aclose for id, harness in self._opened.items()}
            closers |= {n: vars(self)[n].aclose for n in ("store", "_mcp") if n in vars(self)}
            async with anyio.create_task_group() as group:
                for name, aclose in closers.items():
                    group.start_soon(self._bounded, f"closing {name}", aclose)
        finally:
            if self._recorder:
                self._recorder.close()
            self._closed.set()

    async def _bounded(
        self, what: str, work: Callable[..., Awaitable[None]], *args: object
    ) -> None:
        try:
            with anyio.fail_after(STOP_SECONDS):
                await work(*args)
        except Exception as error:
            log.error("%s failed: %s", what, self.secrets.redact(repr(error)))
