"""A turn, as its caller holds it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Self

import anyio

from harness_host._spec import check_prompt
from harness_host.turns._runner import Runner, State
from harness_protocol import HostError, TurnResult
from harness_protocol.deadlines import HOST_STOP_SECONDS
from harness_protocol.events import AnyEvent


class Turn:
    """A handle on one turn, with which to wait for it, steer it or stop it.

    A turn that came from `stream` is also an async iterator of its events.
    """

    def __init__(self, runner: Runner) -> None:
        self.id = runner.id
        self._runner, self._events = runner, runner.events

    @property
    def result(self) -> TurnResult:
        """How the turn ended. Raises `RuntimeError` before it has."""
        if self._runner.result is None:
            raise RuntimeError("the turn has not ended; await turn.wait() first")
        return self._runner.result

    async def wait(self) -> TurnResult:
        """Wait for the end. A failed turn raises its `HostError`. Cancelling leaves it running."""
        await self._own_runner().wait_for(State.ENDED)
        if (info := self.result.error) is not None:
            error = HostError.from_info(info)
            error.result = self.result
            raise error from self._runner.stopper.cause
        return self.result

    async def interrupt(self) -> None:
        """Stop the turn, and wait until it has ended. Harmless if it already has."""
        self._own_runner().stopper.stop()
        await self._runner.wait_for(State.ENDED)

    async def steer(self, text: str) -> bool:
        """Add a message to the turn. False if it has ended or its runtime cannot be steered."""
        check_prompt(text)
        return await self._own_runner().steer(text)

    def _own_runner(self) -> Runner:
        if self._runner.is_inherited:
            raise RuntimeError(
                "this turn runs in the parent process, so a forked child cannot use it"
            )
        return self._runner

    def _hide_messages(self) -> None:
        """Say that the reader shows only the result, so that a retry would repeat no message."""
        self._events.shows_messages = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AnyEvent:
        if not (events := self._events).has_reader:
            raise RuntimeError("only a turn from stream() has events; await turn.wait() instead")
        while True:
            for event in events.batch:
                return event
            self._own_runner()
            if not await events.refill():
                await self.wait()
                raise StopAsyncIteration


@asynccontextmanager
async def open_turn(submit: Callable[[], Runner]) -> AsyncIterator[Turn]:
    """Submit a turn as the block is entered, and interrupt it if the block ends first."""
    runner = submit()
    try:
        yield Turn(runner)
    finally:
        if not (runner.has_reached(State.ENDED) or runner.is_inherited):
            runner.stopper.stop()
            with anyio.move_on_after(HOST_STOP_SECONDS, shield=True):
                await runner.wait_for(State.ENDED)
