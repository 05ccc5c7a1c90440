"""Taking submitted turns from the store, and running them."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio
import msgspec
from msgspec.structs import replace

from harness_host._background import Background
from harness_host._features import FEATURES
from harness_host._handlers import Handlers
from harness_host._spec import TurnSpec, is_launched
from harness_host.config import Config
from harness_host.selection._selector import Selector
from harness_host.store._interface import WORK, Lease, SessionStore
from harness_host.turns._confinement import confined
from harness_host.turns._life import State
from harness_host.turns._saved import SavedTurn
from harness_host.turns._scheduler import Scheduler
from harness_host.turns._submitted import SubmittedRunner
from harness_host.turns._tracker import Tracker
from harness_host.turns._wakeups import Wakeups
from harness_protocol import Entry, HostError
from harness_protocol.errors import ConfigError, StorageError

IDLE_POLL_SECONDS = 0.5
LEFT_SECONDS = 30  # An MCP server, and so a tool, can come back.
_RETRY_SECONDS = 1
_OWN_FIELDS = ("agent", "channel", "runtime", "workspace", "access", "instructions", "thinking")
_PINNED = ("agent", "model", "runtime", "workspace", "access")

log = logging.getLogger("harness_host")


class Job(msgspec.Struct):
    """A worker's try at one turn. It has no `runner` if the turn was not ours to run.

    Once it has `tried` to claim the turn, it says whether that `was_ready`. Once it is `done`,
    the turn `is_left` to other workers if this one lacks something that it needs. The job
    `has_failed` if the store could not be used.
    """

    tried: anyio.Event = msgspec.field(default_factory=anyio.Event)
    done: anyio.Event = msgspec.field(default_factory=anyio.Event)
    was_ready: bool = False
    runner: SubmittedRunner | None = None
    is_left: bool = False
    has_failed: bool = False


class Worker:
    """One call of `Host.work`. A turn that waits for a person or a turn uses no `concurrency`.

    `defaults` and `handlers` hold the host's own options. The first fills the gaps in each turn's
    spec. The turns come from the store's line, with `run`, or else an engine has it `start` each.
    """

    def __init__(
        self,
        *,
        concurrency: int,
        defaults: TurnSpec,
        handlers: Handlers,
        new_runner: Callable[[SavedTurn, TurnSpec, Handlers], SubmittedRunner],
        on_ready: Callable[[], None],
        config: Config,
        selector: Selector,
        store: SessionStore,
        scheduler: Scheduler,
        tracker: Tracker,
        wakeups: Wakeups,
        background: Background,
    ) -> None:
        self._concurrency, self._defaults, self._handlers = concurrency, defaults, handlers
        self._new_runner, self._on_ready = new_runner, on_ready
        self._config, self._selector = config, selector
        self._store, self._scheduler, self._tracker = store, scheduler, tracker
        self._wakeups, self._background = wakeups, background
        self._jobs: dict[str, Job] = {}
        self._left_until: dict[str, float] = {}
        self._problem: str | None = None

    @property
    def room(self) -> int:
        """How many more turns may start now."""
        busy = sum(job.runner is None or not job.runner.is_aside for job in self._jobs.values())
        return self._concurrency - busy if self._scheduler.takes_turns else 0

    async def check_store(self) -> None:
        """Raise `StorageError` if the store takes no writes, for a reason that will not pass."""
        try:
            await self._store.check_writable()
        except StorageError as error:
            if not self._store.is_locked:  # A lock goes by itself, but no other cause does.
                raise
            self.report(error)

    async def run(self) -> None:
        """Take turns from the store's line until the host begins to close.

        Cancelling leaves those that run running.
        """
        with self.working(), self._wakeups.alarm(WORK) as alarm:
            while self._scheduler.takes_turns:
                try:
                    await self._take_turns()
                except HostError as error:
                    self.report(error)
                await alarm.wait(IDLE_POLL_SECONDS)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Count as a worker until the block ends."""
        with self._store.hosts.working():
            self._on_ready()
            yield

    async def wait_closing(self) -> None:
        with self._wakeups.alarm(WORK) as alarm:
            while self._scheduler.takes_turns:
                await alarm.wait()

    def start(self, id: str) -> Job:
        """Claim and run a turn if it is ready, in a task of the host. A repeat joins that job."""
        if id not in self._jobs:
            self._background.spawn(partial(self._work_on, id, job := Job()))
            self._jobs[id] = job
        return self._jobs[id]

    def report(self, error: Exception) -> None:
        """Log a failure once, however long it lasts."""
        if (problem := str(error) or repr(error)) != self._problem and self._scheduler.takes_turns:
            self._problem = problem
            log.error("the worker cannot take a turn, and keeps trying: %s", problem)

    async def _take_turns(self) -> None:
        if (room := self.room) > 0:
            for turn in await self._store.turns.ready(room, {*self._jobs, *self._left()}):
                if self._scheduler.takes_turns:
                    self.start(turn.id)

    async def _work_on(self, id: str, job: Job) -> None:
        leases: list[Lease] = []  # The session's, if it came with the claim and no runner has it.
        try:
            with anyio.CancelScope(shield=True):
                runner = job.runner = await self._start(id, job, leases)
            if runner is not None:
                await runner.wait_for(State.ENDED)
                if runner.obstacle is not None:
                    self._give_up(id, runner.obstacle)
                elif not runner.writer.is_done:
                    self._fail(id)
            self._problem = None
        except Exception as error:
            self._fail(id)
            self.report(error)
        finally:
            for lease in leases:
                lease.release()
            del self._jobs[id]
            job.tried.set()
            job.done.set()
            self._wakeups.wake(WORK)

    async def _start(self, id: str, job: Job, leases: list[Lease]) -> SubmittedRunner | None:
        if (turn := await self._tracker.take(id, if_ready=True, on_lease=leases.append)) is None:
            return None
        job.was_ready = True
        job.tried.set()
        obstacle = None
        try:
            if not turn.must_end:
                obstacle = await self._missing_workspace(spec := self._spec_of(turn))
                if obstacle is None and self._scheduler.takes_turns:
                    runner = self._new_runner(turn, spec, self._handlers)
                    self._scheduler.start(runner, lease=next(iter(leases), None))
                    leases.clear()
                    return runner
        except msgspec.DecodeError as error:
            obstacle = f"cannot read its options, which a later release may have stored: {error}"
        except BaseException:
            self._tracker.disown(turn.claim)
            raise
        if obstacle is not None:
            self._give_up(id, obstacle)
        await self._tracker.hand_back(turn, obstacle)
        return None

    async def _missing_workspace(self, spec: TurnSpec) -> str | None:
        """The obstacle, if the turn's workspace is not on this machine and may be on another."""
        if self._store.node is None or spec.session is None:
            return None
        try:
            path = spec.workspace or self._config.agent(spec.agent).workspace
        except ConfigError:
            return None  # The turn reports that when it runs.
        if not path or os.path.isdir(os.path.expanduser(path)):
            return None
        if await is_launched(self._config, self._selector, self._store, spec):
            return None  # The workspace is on the launcher's far side.
        return f"lacks the workspace {path}"

    def _spec_of(self, turn: SavedTurn) -> TurnSpec:
        spec, own = turn.spec, self._defaults
        if spec.access == "read-only":  # That outranks the worker's folders.
            own = replace(own, writable=None)
        if spec.env is not None:
            spec = replace(spec, env={**(own.env or {}), **spec.env})
        gaps = (n for n in (*_OWN_FIELDS, "timeout", *FEATURES) if getattr(spec, n) is None)
        message = turn.saved.entries[0] if spec.kind == "prompt" else Entry("user")
        images = len(message.media) - len(spec.files)
        spec = replace(
            spec,
            **{name: getattr(own, name) for name in gaps},
            prompt=message.text,
            images=message.media[:images],
            files=message.media[images:],
            default_model=spec.default_model or own.model,
        )
        if spec.remote is not None:
            with suppress(ConfigError):  # The turn reports that when it runs.
                spec = confined(spec, self._defaults, self._config.agent(spec.agent))
        # What a person has approved was meant for that place, and for those rights.
        pinned = {name: getattr(turn.progress, name) for name in _PINNED if turn.saved.requests}
        return replace(spec, **pinned)

    def _give_up(self, id: str, obstacle: str) -> None:
        self._jobs[id].is_left = True
        if id not in self._left():
            self._left_until[id] = anyio.current_time() + LEFT_SECONDS
            log.warning("turn %s is left to another worker, because this one %s", id, obstacle)

    def _fail(self, id: str) -> None:
        self._jobs[id].has_failed = True
        self._left()[id] = anyio.current_time() + _RETRY_SECONDS

    def _left(self) -> dict[str, float]:
        """The turns that we could not run just now, with the time at which to try again."""
        now = anyio.current_time()
        self._left_until = {id: until for id, until in self._left_until.items() if until > now}
        return self._left_until
