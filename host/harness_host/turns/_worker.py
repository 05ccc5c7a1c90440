"""Taking submitted turns from the store, and running them."""

import logging
from collections.abc import Callable
from functools import partial

import anyio
import msgspec
from msgspec.structs import replace

from harness_host._background import Background
from harness_host._features import FEATURES
from harness_host._handlers import Handlers
from harness_host._spec import TurnSpec
from harness_host.store._interface import WORK, SessionStore
from harness_host.turns._life import State
from harness_host.turns._saved import SavedTurn
from harness_host.turns._scheduler import Scheduler
from harness_host.turns._submitted import SubmittedRunner
from harness_host.turns._tracker import Tracker
from harness_host.turns._wakeups import Wakeups
from harness_protocol import HostError
from harness_protocol.errors import StorageError

_IDLE_POLL_SECONDS = 0.5
_RETRY_SECONDS = 1
_LEFT_SECONDS = 30  # An MCP server, and so a tool, can come back.
_OWN_FIELDS = ("agent", "channel", "runtime", "workspace", "access", "instructions", "thinking")
_PINNED = ("agent", "model", "runtime", "workspace", "access")

log = logging.getLogger("harness_host")


class Worker:
    """One call of `Host.work`. A turn that waits for a person or a turn uses no `concurrency`.

    `defaults` and `handlers` hold the host's own options. The first fills the gaps in each turn's
    spec.
    """

    def __init__(
        self,
        *,
        concurrency: int,
        defaults: TurnSpec,
        handlers: Handlers,
        new_runner: Callable[[SavedTurn, TurnSpec, Handlers], SubmittedRunner],
        store: SessionStore,
        scheduler: Scheduler,
        tracker: Tracker,
        wakeups: Wakeups,
        background: Background,
    ) -> None:
        self._concurrency, self._defaults, self._handlers = concurrency, defaults, handlers
        self._new_runner = new_runner
        self._store, self._scheduler, self._tracker = store, scheduler, tracker
        self._wakeups, self._background = wakeups, background
        self._taken: dict[str, SubmittedRunner | None] = {}
        self._left_until: dict[str, float] = {}
        self._problem: str | None = None

    async def run(self) -> None:
        """Take turns until the host begins to close. Cancelling leaves those that run running."""
        try:
            await self._store.check_writable()
        except StorageError as error:
            if not self._scheduler.takes_turns:  # The host has closed the store under us.
                return
            if not self._store.is_locked:  # A lock goes by itself, but no other cause does.
                raise
            self._report(error)
        with self._store.hosts.working(), self._wakeups.alarm(WORK) as alarm:
            while self._scheduler.takes_turns:
                try:
                    await self._take_turns()
                except HostError as error:
                    self._report(error)
                await alarm.wait(_IDLE_POLL_SECONDS)

    async def _take_turns(self) -> None:
        busy = sum(runner is None or not runner.is_aside for runner in self._taken.values())
        if busy >= self._concurrency:
            return
        now = anyio.current_time()
        self._left_until = {id: until for id, until in self._left_until.items() if until > now}
        skip = {*self._taken, *self._left_until}
        for turn in await self._store.turns.ready(self._concurrency - busy, skip):
            if self._scheduler.takes_turns:
                self._taken[turn.id] = None
                self._background.spawn(partial(self._work_on, turn.id))

    async def _work_on(self, id: str) -> None:
        try:
            with anyio.CancelScope(shield=True):
                runner = self._taken[id] = await self._start(id)
            if runner is not None:
                await runner.wait_for(State.ENDED)
                if runner.obstacle is not None:
                    self._give_up(id, runner.obstacle)
                elif not runner.writer.is_done:
                    self._leave(id, _RETRY_SECONDS)
            self._problem = None
        except Exception as error:
            self._leave(id, _RETRY_SECONDS)
            self._report(error)
        finally:
            del self._taken[id]
            self._wakeups.wake(WORK)

    async def _start(self, id: str) -> SubmittedRunner | None:
        if (turn := await self._tracker.take(id)) is None:
            return None
        obstacle = None
        try:
            if self._scheduler.takes_turns and not turn.must_end:
                runner = self._new_runner(turn, self._spec_of(turn), self._handlers)
                self._scheduler.start(runner)
                return runner
        except msgspec.DecodeError as error:
            obstacle = f"cannot read its options, which a later release may have stored: {error}"
            self._give_up(id, obstacle)
        except BaseException:
            self._tracker.disown(turn.claim)
            raise
        await self._tracker.hand_back(turn, obstacle)
        return None

    def _spec_of(self, turn: SavedTurn) -> TurnSpec:
        spec, own = msgspec.json.decode(turn.saved.spec or b"", type=TurnSpec), self._defaults
        if spec.access == "read-only":  # That outranks the worker's folders.
            own = replace(own, writable=None)
        if spec.env is not None:
            spec = replace(spec, env={**(own.env or {}), **spec.env})
        gaps = (n for n in (*_OWN_FIELDS, "timeout", *FEATURES) if getattr(spec, n) is None)
        message, progress = turn.saved.entries[0], turn.progress
        images = len(message.media) - len(spec.files)
        spec = replace(
            spec,
            **{name: getattr(own, name) for name in gaps},
            prompt=message.text,
            images=message.media[:images],
            files=message.media[images:],
            default_model=spec.default_model or own.model,
        )
        # What a person has approved was meant for that place, and for those rights.
        pinned = {name: getattr(progress, name) for name in _PINNED if turn.saved.requests}
        return replace(spec, **pinned)

    def _give_up(self, id: str, obstacle: str) -> None:
        self._leave(id, _LEFT_SECONDS)
        log.warning("turn %s is left to another worker, because this one %s", id, obstacle)

    def _leave(self, id: str, seconds: float) -> None:
        self._left_until[id] = anyio.current_time() + seconds

    def _report(self, error: Exception) -> None:
        """Log a failure once, however long it lasts."""
        if (problem := str(error) or repr(error)) != self._problem and self._scheduler.takes_turns:
            self._problem = problem
            log.error("the worker cannot take a turn, and keeps trying: %s", problem)
