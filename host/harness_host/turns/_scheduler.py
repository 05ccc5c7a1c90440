"""Accepting turns, and giving each session to one of them at a time."""

import math
from collections.abc import Collection
from contextlib import ExitStack, suppress
from contextvars import Context, ContextVar
from functools import partial
from typing import Protocol

import anyio

from harness_host._handlers import Handlers
from harness_host._spec import TurnSpec
from harness_host.store._interface import Lease, SessionStore
from harness_host.turns._eraser import Eraser
from harness_host.turns._identity import terms
from harness_host.turns._life import State
from harness_host.turns._lines import Lines, Ticket
from harness_host.turns._mailbox import Mailbox
from harness_host.turns._runner import Runner
from harness_host.turns._tracker import Tracker
from harness_host.turns._wakeups import POLL_SECONDS, Wakeups
from harness_protocol import Tasks
from harness_protocol.deadlines import HOST_STOP_SECONDS
from harness_protocol.errors import BusyError, StorageError

_DRAIN_LOOK_SECONDS = 0.02
_LEASE_LOOK_SECONDS = 0.1

_current: "ContextVar[Scheduler | None]" = ContextVar("scheduler", default=None)


class NewRunner(Protocol):
    """`Runner`, with the host's parts filled in by `Host._build_parts`."""

    def __call__(self, spec: TurnSpec, handlers: Handlers, *, stream: bool) -> Runner: ...


class Scheduler:
    """Starts a task for each turn, and decides when the turn may run.

    Within this process, the turns of a session wait in a line, in the order of asking. The first
    in line then takes the session's lease in the store, which keeps out other processes. A
    worker's turn joins no line, because the store has already put it in order.
    """

    def __init__(
        self,
        new_runner: NewRunner,
        *,
        store: SessionStore,
        lines: Lines[Runner],
        eraser: Eraser,
        tracker: Tracker,
        wakeups: Wakeups,
        tasks: Tasks,
    ) -> None:
        self._new_runner, self._store, self._lines = new_runner, store, lines
        self._eraser, self._tracker, self._tasks = eraser, tracker, tasks
        self._runners: set[Runner] = set()
        self._mailbox = Mailbox(store.inbox, self._runners, wakeups, tasks)
        self._watches_lease = False
        self.takes_turns = True
        self.closes_at = math.inf

    @property
    def all_runners(self) -> Collection[Runner]:
        return self._runners

    @property
    def is_caller_a_turn(self) -> bool:
        """Whether the current task belongs to one of our turns, as its tools and hooks do."""
        return _current.get() is self

    def accept(self, spec: TurnSpec, handlers: Handlers, *, stream: bool = False) -> Runner:
        """Accept a turn, and return at once. With `stream`, its events are kept for a reader."""
        if not self.takes_turns:
            raise RuntimeError("the Host is closed")
        runner = self._new_runner(spec, handlers, stream=stream)
        self.start(runner, None if spec.session is None else self._lines.join(spec.session, runner))
        return runner

    def start(
        self, runner: Runner, ticket: Ticket[Runner] | None = None, *, lease: Lease | None = None
    ) -> None:
        """A worker's turn may bring its session's `lease`, which is then ours to release."""
        self._runners.add(runner)
        self._tasks.spawn(self._run, runner, ticket, lease)
        if runner.spec.session is not None:
            self._eraser.resume()
            self._mailbox.watch()
        runner.writer.pace_events(self._runners)
        if runner.writer.has_lease and not self._watches_lease:
            self._watches_lease = True
            Context().run(self._tasks.spawn, self._watch_lease)

    def runners(self, session: str) -> list[Runner]:
        """A session's turns in this process: the running one, then those that wait."""
        in_line = (ticket.runner for ticket in self._lines.of(session))
        return [runner for runner in in_line if runner and not runner.has_reached(State.ENDED)]

    async def clear(self, session: str, *, delete: bool) -> bool:
        """Interrupt a session's turns, then reset or delete it. False if it is not stored."""
        for runner in self.runners(session):
            runner.stopper.stop()
        existed = await self._eraser.clear(session, delete=delete)
        self._eraser.resume()
        return existed

    async def close(self) -> None:
        """Let the turns run until `closes_at`. Then stop them, and wait within a bound."""
        while self._runners and anyio.current_time() < self.closes_at:
            for runner in self._runners:
                runner.drain()
            await anyio.sleep(_DRAIN_LOOK_SECONDS)
        for runner in self._runners:
            runner.close()
        with anyio.move_on_after(HOST_STOP_SECONDS):
            for runner in list(self._runners):
                await runner.wait_for(State.ENDED)

    async def _watch_lease(self) -> None:
        """Stop the turns when the host loses its lease, even those that write nothing just then."""
        losses = 0
        try:
            while self._runners:
                await anyio.sleep(_LEASE_LOOK_SECONDS)
                if losses != (losses := self._store.hosts.losses):
                    for runner in self._runners:
                        with suppress(StorageError):
                            runner.writer.require_lease()
        finally:
            self._watches_lease = False

    async def _run(
        self, runner: Runner, ticket: Ticket[Runner] | None, lease: Lease | None
    ) -> None:
        _current.set(self)
        # No other task runs between the turn's end and these releases, so whoever waits for that
        # end finds the session free. The exception is a turn whose end a locked store kept out.
        with ExitStack() as held:
            held.callback(self._runners.remove, runner)
            if ticket is not None:
                held.callback(self._lines.leave, ticket)
            if lease is None:
                await runner.run(partial(self._admit, runner, ticket, held))
            else:
                held.callback(lease.release)
                await runner.run(partial(_admit_with, lease, runner))
        if (claim := runner.writer.stray_claim) is not None:
            self._tracker.disown(claim)
        # Whoever cleared the session could erase nothing during the turn, and a reader of the
        # database may have kept a secret answer, or a stored `env`, from being erased.
        stored_env = runner.writer.is_submitted and runner.spec.env
        if runner.writer.was_cleared or runner.holds_secret or stored_env:
            self._eraser.sweep_soon()

    async def _admit(self, runner: Runner, ticket: Ticket[Runner] | None, held: ExitStack) -> bool:
        """Wait until the turn has its session. False if it was steered into another turn."""
        if (session := runner.spec.session) is None:
            return True
        if ticket is not None:
            if runner.spec.if_busy == "steer" and await _steer_first_in_line(runner, ticket):
                return False
            if ahead := [earlier.runner for earlier in ticket.ahead if earlier.runner]:
                await _queue_or_reject(runner, behind=ahead[-1])
            await ticket.wait_first()
        lease = held.enter_context(ExitStack())
        while True:
            taken = await self._store.leases.acquire(session, partial(_queue_or_reject, runner))
            lease.callback(taken.release)
            if not (await runner.load_session(taken.session)).has_submitted or ticket is None:
                return True
            line = {each.id for each in self.runners(session)}
            if (first := await self._tracker.submitted_ahead(session, line)) is None:
                return True
            lease.close()
            await _queue_or_reject(runner)
            with anyio.move_on_after(4 * POLL_SECONDS):  # The last worker may stop meanwhile.
                await self._tracker.wait(first.id, lambda turn: False)


async def _admit_with(lease: Lease, runner: Runner) -> bool:
    await runner.load_session(lease.session)
    return True


async def _queue_or_reject(runner: Runner, *, behind: Runner | None = None) -> None:
    """The turn's session is busy, here or in another process."""
    if runner.spec.if_busy == "reject":
        raise BusyError(
            f"session {runner.spec.session} is running a turn; try again when that ends"
        )
    if behind is not None:
        await behind.wait_stored()  # So that messages are stored in the order of asking.
    await runner.queue()


async def _steer_first_in_line(runner: Runner, ticket: Ticket[Runner]) -> bool:
    """Add the turn's prompt to the session's running turn. False if that cannot take it."""
    first = next((earlier.runner for earlier in ticket.ahead), None)
    if first is None or runner.spec.images or runner.spec.files:
        return False
    if terms(runner.spec, runner.handlers) != terms(first.spec, first.handlers):
        return False
    await first.wait_stored()
    # If the first in our line is not yet starting, it is itself waiting for another process.
    if not first.has_reached(State.STARTING):
        return False
    return await first.has_key_of(runner) and await first.steer(runner.spec.prompt)
