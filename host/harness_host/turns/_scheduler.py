"""Accepting turns, and giving each session to one of them at a time."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Protocol

import anyio

from harness_host._background import Background
from harness_host._handlers import Handlers
from harness_host._spec import TurnSpec
from harness_host.store import Store
from harness_host.turns._runner import Runner, State
from harness_protocol import Binding, Tasks
from harness_protocol.deadlines import HOST_STOP_SECONDS
from harness_protocol.errors import BusyError

_current: "ContextVar[Scheduler | None]" = ContextVar("scheduler", default=None)


class NewRunner(Protocol):
    """`Runner`, with the host's parts filled in by `Host._build_parts`."""

    def __call__(self, spec: TurnSpec, handlers: Handlers, *, stream: bool) -> Runner: ...


class _Ticket:
    """A place in a session's line. It is a turn's, or with no `runner`, a reset's or a delete's."""

    def __init__(self, session: str, line: list["_Ticket"], runner: Runner | None) -> None:
        self.session, self.line, self.runner = session, line, runner
        self.left = anyio.Event()

    @property
    def ahead(self) -> list["_Ticket"]:
        return self.line[: self.line.index(self)]

    async def wait_first(self) -> None:
        while place := self.line.index(self):
            await self.line[place - 1].left.wait()


class Scheduler:
    """Starts a task for each turn that is submitted, and decides when the turn may run.

    Within this process, the turns of a session wait in a line, in the order of asking. The first
    in line then takes the session's lease in the store, which keeps out other processes.
    """

    def __init__(
        self,
        new_runner: NewRunner,
        *,
        store: Store,
        reset_harnesses: Callable[[str, Mapping[str, Binding]], Awaitable[None]],
        tasks: Tasks,
        background: Background,
    ) -> None:
        self._new_runner, self._store, self._reset_harnesses = new_runner, store, reset_harnesses
        self._tasks, self._background = tasks, background
        self._runners: set[Runner] = set()
        self._lines: dict[str, list[_Ticket]] = {}
        self.takes_turns = True

    @property
    def is_caller_a_turn(self) -> bool:
        """Whether the current task belongs to one of our turns, as its tools and hooks do."""
        return _current.get() is self

    def submit(self, spec: TurnSpec, handlers: Handlers, *, stream: bool = False) -> Runner:
        """Accept a turn, and return at once. With `stream`, its events are kept for a reader."""
        if not self.takes_turns:
            raise RuntimeError("the Host is closed")
        runner = self._new_runner(spec, handlers, stream=stream)
        ticket = None if spec.session is None else self._join(spec.session, runner)
        self._runners.add(runner)
        self._tasks.spawn(self._run, runner, ticket)
        return runner

    def runners(self, session: str) -> list[Runner]:
        """A session's turns in this process: the running one, then those that wait."""
        return [ticket.runner for ticket in self._lines.get(session, ()) if ticket.runner]

    async def clear(self, session: str, *, delete: bool) -> bool:
        """Interrupt a session's turns, then reset or delete it. False if it is not stored."""
        for runner in self.runners(session):
            runner.stopper.stop()
        ticket = self._join(session, None)
        outcome: list[bool | Exception] = []

        async def work() -> None:
            try:
                await ticket.wait_first()
                bindings = await (self._store.delete if delete else self._store.reset)(session)
                await self._reset_harnesses(session, bindings or {})
                outcome.append(bindings is not None)
            except Exception as error:
                outcome.append(error)
            finally:
                self._leave(ticket)

        # This has a task of its own, because the caller may be a tool of a turn that we stopped.
        await self._background.spawn(work).wait()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    async def interrupt_all(self) -> None:
        """Interrupt every turn, and wait, within a bound, until they have ended."""
        for runner in self._runners:
            runner.stopper.stop()
        with anyio.move_on_after(HOST_STOP_SECONDS):
            while self._runners:
                await next(iter(self._runners)).wait_for(State.ENDED)

    async def _run(self, runner: Runner, ticket: _Ticket | None) -> None:
        _current.set(self)
        # No other task runs between the turn's end and these releases, so whoever waits for that
        # end finds the session free.
        with ExitStack() as held:
            held.callback(self._runners.remove, runner)
            if ticket is not None:
                held.callback(self._leave, ticket)
            await runner.run(partial(self._admit, runner, ticket, held))

    async def _admit(self, runner: Runner, ticket: _Ticket | None, held: ExitStack) -> bool:
        """Wait until the turn has its session. False if it was steered into another turn."""
        if ticket is None:
            return True
        if runner.spec.if_busy == "steer" and await _steer_first_in_line(runner, ticket):
            return False
        if ahead := [earlier.runner for earlier in ticket.ahead if earlier.runner]:
            await _queue_or_reject(runner, behind=ahead[-1])
        await ticket.wait_first()
        lease = await self._store.leases.acquire(ticket.session, partial(_queue_or_reject, runner))
        held.callback(lease.release)
        return True

    def _join(self, session: str, runner: Runner | None) -> _Ticket:
        line = self._lines.setdefault(session, [])
        line.append(ticket := _Ticket(session, line, runner))
        return ticket

    def _leave(self, ticket: _Ticket) -> None:
        ticket.line.remove(ticket)
        ticket.left.set()
        if not ticket.line:
            del self._lines[ticket.session]


async def _queue_or_reject(runner: Runner, *, behind: Runner | None = None) -> None:
    """The turn's session is busy, here or in another process."""
    if runner.spec.if_busy == "reject":
        raise BusyError(
            f"session {runner.spec.session} is running a turn; try again when that ends"
        )
    if behind is not None:
        await behind.wait_stored()  # So that messages are stored in the order of asking.
    await runner.queue()


async def _steer_first_in_line(runner: Runner, ticket: _Ticket) -> bool:
    """Add the turn's prompt to the session's running turn. False if that cannot take it."""
    first = next((earlier.runner for earlier in ticket.ahead), None)
    if first is None or runner.spec.images or _terms(runner) != _terms(first):
        return False
    await first.wait_stored()
    # If the first in our line is not yet starting, it is itself waiting for another process.
    return first.has_reached(State.STARTING) and await first.steer(runner.spec.prompt)


def _terms(runner: Runner) -> tuple[object, ...]:
    """What two turns must have in common for one to be steered into the other."""
    spec = runner.spec
    output = spec.output_schema, runner.handlers.output_type
    return spec.kind, spec.agent, spec.model, spec.runtime, spec.workspace, spec.access, output
