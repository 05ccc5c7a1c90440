"""A turn, as its caller holds it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Self

import anyio

from harness_host._services import STOP_SECONDS
from harness_host.turns._input import check_prompt
from harness_protocol import HostError, TurnResult
from harness_protocol.events import AnyEvent

if TYPE_CHECKING:
    from harness_host.turns._runner import Runner


class Turn:
    """One user message on its way to an end. A turn from `stream` is an iterator of its events."""

    def __init__(self, runner: "Runner") -> None:
        self.id = runner.id
        self._runner, self._feed = runner, runner.outlet.feed

    @property
    def result(self) -> TurnResult:
        """How the turn ended. Raises `RuntimeError` before it has."""
        if self._runner.result is None:
            raise RuntimeError("the turn has not ended; await turn.wait() first")
        return self._runner.result

    async def wait(self) -> TurnResult:
        """Wait for the end. A failed turn raises its `HostError`. Cancelling leaves it running."""
        await self._runner.done.wait()
        if (info := self.result.error) is not None:
            error = HostError.from_info(info)
            error.result = self.result
            raise error from self._runner.stopper.cause
        return self.result

    async def interrupt(self) -> None:
        """Stop the turn, and wait until it has ended. Harmless if it already has."""
        self._runner.stopper.stop()
        await self._runner.done.wait()

    async def steer(self, text: str) -> bool:
        """Add a message to the turn. False if it has ended or its runtime cannot be steered."""
        check_prompt(text)
        return await self._runner.steer(text)

    def _hide_messages(self) -> None:
        """For the command, when it shows only the result: a retry then repeats no message."""
        self._runner.outlet.shows_messages = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AnyEvent:
        if (feed := self._feed) is None:
            raise RuntimeError("only a turn from stream() has events; await turn.wait() instead")
        while True:
            for event in feed.batch:
                return event
            if not await feed.refill():
                await self.wait()
                raise StopAsyncIteration


@asynccontextmanager
async def open_turn(start: Callable[[], "Runner"]) -> AsyncIterator[Turn]:
    """A turn that lasts no longer than the block, however that is left."""
    runner = start()
    try:
        yield Turn(runner)
    finally:
        if not runner.done.is_set():
            runner.stopper.stop()
            with anyio.move_on_after(STOP_SECONDS, shield=True):
                await runner.done.wait()
