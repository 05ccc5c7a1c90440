"""The parts of an open host: making them, giving them out and closing them."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import anyio

from harness_host._api.credentials import server_key_files
from harness_host.config import Config
from harness_host.plugins._registry import Registry
from harness_host.selection._selector import Selector
from harness_protocol import Harness, Secrets, Tasks

# A host that is never opened needs none of these, and `harness-host status` should start quickly.
if TYPE_CHECKING:
    from harness_host._api.inventory import Inventory
    from harness_host._temporal._engine import Engine
    from harness_host.store._interface import SessionStore
    from harness_host.telemetry._recorder import Recorder
    from harness_host.turns._branching import Branching
    from harness_host.turns._scheduler import Scheduler
    from harness_host.turns._tracker import Tracker
    from harness_protocol._contract.playback import Playback

StrPath = str | os.PathLike[str]


class HostParts:
    """The private half of `Host`, which sets these attributes."""

    config: Config
    state_dir: Path
    _registry: Registry
    _selector: Selector
    _secrets: Secrets
    _record: StrPath | None
    _playback: Playback | None
    _state: Literal["new", "open", "closed"]
    _pid: int

    def _build_parts(self, tasks: Tasks) -> None:
        """Make the parts of an open host, and give each of them the others that it uses."""
        from harness_host._background import Background
        from harness_host._harnesses import Harnesses
        from harness_host.plugins._context_engine import GuardedEngine
        from harness_host.plugins._hooks import Hooks
        from harness_host.store._open import open_store
        from harness_host.turns._eraser import Eraser
        from harness_host.turns._lines import Lines
        from harness_host.turns._prepare import Preparer
        from harness_host.turns._runner import Runner
        from harness_host.turns._scheduler import Scheduler
        from harness_host.turns._tracker import Tracker
        from harness_host.turns._wakeups import Wakeups
        from harness_protocol.transport import Watchdog

        config, registry, secrets = self.config, self._registry, self._secrets
        hooks, engine = Hooks(registry, secrets), GuardedEngine(registry.engine)
        self._tasks, self._background, self._closed = tasks, Background(tasks), anyio.Event()
        self._watchdog = Watchdog() if config.store.url else None
        self._store = open_store(config.store, self.state_dir, self._watchdog)
        self._wakeups = Wakeups(self._store.hosts, tasks)
        self._tracker = Tracker(
            self._store,
            wakeups=self._wakeups,
            secrets=secrets,
            tasks=tasks,
            background=self._background,
            require_open=self._require_open,
            runs_turns=lambda: bool(self._scheduler.all_runners),
        )
        self._tracker.on_end = self._wake
        self._engine = self._new_engine()
        self._recorder = None if self._record is None else self._start_recording(self._record)
        own_files = (config.path, config.research_capture, self._record)
        self._harnesses = Harnesses(
            registry.harnesses,
            state_dir=self.state_dir,
            tasks=tasks,
            secrets=secrets,
            recorder=self._recorder,
            private_files=(*own_files, *server_key_files(config)),
            playback=self._playback,
            watchdog=self._watchdog,
        )
        self._mcp = None
        if config.mcp.servers:
            from harness_host.tools.mcp._servers import McpServers

            self._mcp = McpServers(config.mcp.servers, config, tasks, secrets, self._watchdog)
        self._preparer = Preparer(
            config=config,
            selector=self._selector,
            harnesses=self._harnesses,
            hooks=hooks,
            engine=engine,
            plugin_tools=registry.tools,
            mcp=self._mcp,
            secrets=secrets,
        )
        lines = Lines[Runner]()
        self._eraser = Eraser(
            store=self._store,
            state_dir=self.state_dir,
            tracker=self._tracker,
            harnesses=self._harnesses,
            lines=lines,
            wakeups=self._wakeups,
            secrets=secrets,
            tasks=tasks,
            background=self._background,
        )
        self._runner_parts: dict[str, Any] = dict(  # noqa: C408
            config=config,
            selector=self._selector,
            preparer=self._preparer,
            hooks=hooks,
            engine=engine,
            store=self._store,
            eraser=self._eraser,
            secrets=secrets,
            tasks=tasks,
            background=self._background,
            state_dir=self.state_dir,
        )
        self._scheduler = Scheduler(
            partial(Runner, **self._runner_parts),
            store=self._store,
            lines=lines,
            eraser=self._eraser,
            tracker=self._tracker,
            wakeups=self._wakeups,
            tasks=tasks,
        )
        if config.store.url:
            self._eraser.watch()

    def _new_engine(self) -> Engine | None:
        if self.config.temporal is None:
            return None
        from harness_host._temporal._engine import Engine

        return Engine(
            self.config.temporal,
            self.config.store.lease_seconds,
            store=self._store,
            tracker=self._tracker,
            wakeups=self._wakeups,
            tasks=self._tasks,
        )

    def _wake(self, session: str) -> None:
        """A turn of the session may have become ready. Without an engine, the store says so."""
        if self._engine is not None:
            self._engine.wake(session)

    def _start_recording(self, path: StrPath) -> Recorder:
        from harness_host.telemetry._recorded import RecordedHarness
        from harness_host.telemetry._recorder import Recorder

        recorder, harnesses = Recorder(path, self._secrets), self._registry.harnesses
        for id, harness in harnesses.items():
            wrapped = RecordedHarness(
                harness, recorder, self.config, lambda: self._scheduler.all_runners
            )
            harnesses[id] = cast(Harness, wrapped)
        return recorder

    async def _close(self) -> None:
        """End the turns, then their hooks, which may still use the host, and then its parts."""
        from harness_host._background import run_bounded
        from harness_host.plugins._hooks import OBSERVE_SECONDS

        try:
            with anyio.CancelScope(shield=True):
                self._eraser.retries = False
                self._wakeups.wake_all()  # A worker stops counting as one.
                await self._scheduler.close()
                with anyio.move_on_after(OBSERVE_SECONDS):
                    await self._background.drain()
                await self._tracker.let_readers_finish()
                if self._engine is not None:
                    await self._engine.aclose()
                self._state = "closed"
                self._wakeups.wake_all()  # Whoever waits for a turn of another process is told.
                async with anyio.create_task_group() as group:
                    group.start_soon(self._harnesses.aclose)
                    for what, part in (("store", self._store), ("MCP servers", self._mcp)):
                        if part is not None:
                            group.start_soon(
                                run_bounded, f"closing {what}", part.aclose, self._secrets
                            )
        finally:
            if self._watchdog:
                self._watchdog.close()
            if self._recorder:
                self._recorder.close()
            self._closed.set()

    def _require_open(self) -> None:
        if self._state == "new":
            raise RuntimeError("the Host is not open; use it as `async with Host(...) as host:`")
        if self._state == "closed":
            raise RuntimeError("the Host is closed")
        if self._pid != os.getpid():
            raise RuntimeError("the Host was opened before a fork; make a new one in the child")

    def _open_scheduler(self) -> Scheduler:
        self._require_open()
        return self._scheduler

    def _open_tracker(self) -> Tracker:
        self._require_open()
        return self._tracker

    def _open_store(self, *, tidy: bool = True) -> SessionStore:
        """The store. With `tidy`, the erasures of earlier hosts go on in the background."""
        self._require_open()
        if tidy:
            self._eraser.resume()
        return self._store

    def _open_engine(self) -> Engine | None:
        self._require_open()
        return self._engine

    def _open_branching(self) -> Branching:
        from harness_host.turns._branching import Branching

        return Branching(self._open_store(), self._scheduler, self._tracker, self._background)

    def _open_inventory(self) -> Inventory:
        from harness_host._api.inventory import Inventory

        self._require_open()
        return Inventory(
            self.config, self._registry, self._selector, self._harnesses, self._secrets
        )
