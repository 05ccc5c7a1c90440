"""A turn, as its caller holds it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Self

import anyio
from msgspec.structs import replace

from harness_host._spec import check_prompt
from harness_host.store._turn_records import LogPage, TurnState
from harness_host.turns._fallback import as_failed
from harness_host.turns._life import State
from harness_host.turns._runner import Runner
from harness_host.turns._tracker import PERSON, Tracker
from harness_protocol import HostError, Record, TurnResult
from harness_protocol.deadlines import HOST_STOP_SECONDS
from harness_protocol.errors import InputError, InvalidOutputError
from harness_protocol.events import AnyEvent, TurnEnded

if TYPE_CHECKING:
    from harness_host.tools._output import OutputSchema

# A delete interrupts its session's turns, and then takes their results away.
_DELETED = TurnResult(status="interrupted", replay_safe=False)


class TurnStatus(Record, frozen=True, kw_only=True):
    """Where a turn is. `waits_for` says, in words, what keeps it from running."""

    id: str
    session: str | None
    state: TurnState
    waits_for: str | None = None
    result: TurnResult | None = None


class Turn:
    """A handle on one turn, with which to watch it, wait for it, steer it or stop it.

    The turn may run in any process. The handle holds no resources, so it needs no closing. A turn
    that came from `stream` is also an async iterator of its events.
    """

    def __init__(
        self,
        id: str,
        session: str | None,
        tracker: Tracker,
        *,
        output: "OutputSchema | None" = None,
        is_stream: bool = False,
    ) -> None:
        self.id, self._session, self._tracker, self._output = id, session, tracker, output
        self._result: TurnResult | None = None
        self._cause: Exception | None = None
        # The very error that stopped a turn of this process. Its result keeps only the kind.
        self._stopped_by: HostError | None = None
        self._stream = self.events() if is_stream else None

    @property
    def result(self) -> TurnResult:
        """How the turn ended. Raises `RuntimeError` until this handle has seen that."""
        if self._result is None:
            raise RuntimeError("the turn has not ended; await turn.wait() first")
        return self._result

    async def wait(self) -> TurnResult:
        """Wait for the end. A failed turn raises its `HostError`. Cancelling leaves it running."""
        await self._wait_end()
        if (info := self.result.error) is not None:
            error = HostError.from_info(info)
            error.result = self.result
            raise error from self._cause
        return self.result

    def events(self, after: int = 0) -> AsyncIterator[tuple[int, AnyEvent]]:
        """The turn's events past the sequence number `after`, each with its own, up to the end.

        Reading never holds up the turn, and a failed turn raises nothing here.
        """
        if isinstance(after, bool) or not isinstance(after, int) or after < 0:
            raise InputError(f"after is {after!r}; give the seq of the last event seen, or 0")
        return _Events(self._read, after)

    async def state(self) -> TurnState:
        """`queued`, `running`, `waiting` for a person, or `ended`."""
        return (await self.status()).state

    async def status(self) -> TurnStatus:
        """The turn's state, with what it waits for or with its result."""
        turn = None if self._result else await self._tracker.look(self.id)
        if turn is not None and turn.state != "ended":
            waits_for = await self._tracker.waits_for(turn)
            return TurnStatus(
                id=self.id, session=turn.session, state=turn.state, waits_for=waits_for
            )
        await self._wait_end()
        return TurnStatus(id=self.id, session=self._session, state="ended", result=self.result)

    async def interrupt(self) -> None:
        """Stop the turn, and wait until it has ended. Harmless if it already has."""
        if self._result is None:
            await self._tracker.interrupt(self.id)
            await self._wait_end()

    async def steer(self, text: str) -> bool:
        """Add a message to the turn. False if it has ended or its runtime cannot be steered."""
        check_prompt(text)
        return self._result is None and await self._tracker.steer(self.id, text)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AnyEvent:
        if self._stream is None:
            raise RuntimeError("only a turn from stream() has events; read turn.events() instead")
        async for _, event in self._stream:
            return event
        await self.wait()
        raise StopAsyncIteration

    def _hide_messages(self) -> None:
        """Say that the reader shows only the result, so that a retry would repeat no message."""

    async def _wait_end(self) -> None:
        if self._result is None:
            await self._learn(await self._tracker.wait_result(self.id) or _DELETED)

    async def _learn(self, result: TurnResult) -> None:
        """Keep the result. Its output is stored as JSON, but our caller may want a type."""
        if self._output is not None and result.output is not None:
            try:
                result = replace(result, output=await self._output.read(result.text))
            except InvalidOutputError as error:
                result = as_failed(replace(result, output=None), error.info)
        self._result = result

    async def _read(self, after: int) -> LogPage:
        page = await self._tracker.read(self.id, after)
        page = page or LogPage([(after + 1, TurnEnded(self._result or _DELETED))], is_last=True)
        if page.events and isinstance(last := page.events[-1][1], TurnEnded) and not self._result:
            await self._learn(last.result)
        return page


class OwnTurn(Turn):
    """A turn that its caller runs in this process. Its runner answers without asking the store."""

    def __init__(self, runner: Runner, tracker: Tracker) -> None:
        super().__init__(runner.id, runner.spec.session, tracker)
        self._runner, self._reader = runner, runner.events.stream

    @property
    def result(self) -> TurnResult:
        self._result = self._runner.result
        return super().result

    async def status(self) -> TurnStatus:
        runner, waits_for = self._own_runner(), None
        state: TurnState = "running" if runner.has_reached(State.STARTING) else "queued"
        if runner.result is not None:
            state = "ended"
        elif runner.requests.is_waiting:
            state, waits_for = "waiting", PERSON
        elif runner.has_reached(State.QUEUED) and state == "queued":
            return await super().status()
        return TurnStatus(
            id=self.id,
            session=self._session,
            state=state,
            waits_for=waits_for,
            result=runner.result,
        )

    async def interrupt(self) -> None:
        self._own_runner().stopper.stop()
        await self._wait_end()

    async def steer(self, text: str) -> bool:
        check_prompt(text)
        return await self._own_runner().steer(text)

    async def __anext__(self) -> AnyEvent:
        if (reader := self._reader) is None:
            return await super().__anext__()
        while True:
            for event in reader.batch:
                return event
            self._own_runner()
            if not await reader.refill():
                await self.wait()
                raise StopAsyncIteration

    def _hide_messages(self) -> None:
        if self._reader is not None:
            self._reader.shows_messages = False

    async def _wait_end(self) -> None:
        await self._own_runner().wait_for(State.ENDED)
        self._cause, self._stopped_by = self._runner.stopper.cause, self._runner.stopper.failure

    async def _read(self, after: int) -> LogPage:
        log = self._own_runner().events
        while True:
            if after < (written := log.written):
                if (page := await self._tracker.read(self.id, after)) and page.events:
                    if page.is_last:
                        await self._wait_end()
                    return page
                after = written  # Its session has been deleted.
                continue
            # An event that is about to be stored is given out only then, when its number is sure.
            if log.has_ended or self._session is None:
                events = list(enumerate(log.unwritten(), written + 1))[after - written :]
                if events or log.has_ended:
                    return LogPage(events, is_last=log.has_ended)
            await log.wait_change()

    def _own_runner(self) -> Runner:
        if self._runner.is_inherited:
            raise RuntimeError(
                "this turn runs in the parent process, so a forked child cannot use it"
            )
        return self._runner


class _Events:
    """One reader's place in a turn's log. It holds nothing between reads, so `break` is safe."""

    def __init__(self, read: Callable[[int], Awaitable[LogPage]], after: int) -> None:
        self._read, self._after = read, after
        self._page: Iterator[tuple[int, AnyEvent]] = iter(())
        self._is_last = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, AnyEvent]:
        while True:
            for seq, event in self._page:
                self._after = seq
                return seq, event
            if self._is_last:
                raise StopAsyncIteration
            page = await self._read(self._after)
            self._page, self._is_last = iter(page.events), page.is_last


async def handle_of(runner: Runner, tracker: Tracker) -> Turn:
    """The handle for a runner's caller. That is an earlier turn's, if it has the same key."""
    if runner.spec.idempotency_key is not None:
        await runner.wait_stored()
    if runner.duplicate_of is None:
        return OwnTurn(runner, tracker)
    output = None
    if (kind := runner.handlers.output_type) is not None:
        from harness_host.tools._output import OutputSchema

        output = OutputSchema(kind)
    is_stream = runner.events.stream is not None
    turn = Turn(
        runner.duplicate_of, runner.spec.session, tracker, output=output, is_stream=is_stream
    )
    await turn.status()  # If it has ended, `result` is there from the start.
    return turn


@asynccontextmanager
async def open_turn(start: Callable[[], tuple[Runner, Tracker]]) -> AsyncIterator[Turn]:
    """Start a turn as the block is entered, and interrupt it if the block ends first."""
    runner, tracker = start()
    try:
        yield await handle_of(runner, tracker)
    finally:
        if not (runner.has_reached(State.ENDED) or runner.is_inherited):
            runner.stopper.stop()
            with anyio.move_on_after(HOST_STOP_SECONDS, shield=True):
                await runner.wait_for(State.ENDED)
