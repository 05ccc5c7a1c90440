"""The wait for a person's answer, which may come from a handler or from any process."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import anyio
import anyio.lowlevel

from harness_host._handlers import DEFER, Defer
from harness_host.store._turn_records import Answer, Request
from harness_host.turns._control import Clock, Stopper
from harness_host.turns._event_log import EventLog
from harness_host.turns._masking import masked
from harness_host.turns._writer import TurnWriter
from harness_protocol import Secrets, Waits
from harness_protocol.errors import StorageError
from harness_protocol.events import AnyEvent, ToolStarted

Handler = Callable[[], Awaitable[Answer | Defer]]

_LOOK_SECONDS = 0.1


class Wait:
    """One open request. `end` wakes the task that waits for it.

    It `is_taken` from when that task begins to take the answer out of the store.
    """

    def __init__(self, request: Request, *, is_stored: bool = False) -> None:
        self.request, self.is_stored, self.is_deferred = request, is_stored, request.is_deferred
        self.answer: Answer | None = None
        self.scope = anyio.CancelScope()
        self.is_over = self.is_taken = False

    def end(self, answer: Answer | None = None) -> None:
        """With no answer, the store has it, or else the request has gone with its session."""
        if not self.is_over:
            self.is_over, self.answer = True, answer
            self.scope.cancel()


class Requests:
    """The `open` requests of one turn.

    A request is stored before anyone hears of it, so whoever does can answer it at once. The first
    answer to reach the store counts. While a turn waits, its clock stands still, and it counts
    against no cap.

    A turn with `park_seconds` is parked once its requests have been deferred for so long, or its
    child is needed, but not while that would cut one of the `running_calls` short.
    """

    def __init__(
        self, writer: TurnWriter, events: EventLog, secrets: Secrets, clock: Clock, stopper: Stopper
    ) -> None:
        self._writer, self._events, self._secrets = writer, events, secrets
        self._clock, self._stopper = clock, stopper
        self.open: dict[str, Wait] = {}
        self.park_seconds: float | None = None
        self.running_calls: Callable[[], Sequence[ToolStarted]] = tuple

    @property
    def is_waiting(self) -> bool:
        return any(not wait.is_taken for wait in self.open.values())

    async def put(self, request: Request, event: AnyEvent, handler: Handler) -> Answer | None:
        """Announce a request with `event`, and wait for its answer. None if there will be none.

        Cancelling withdraws the request, unless the turn is being parked.
        """
        wait = self.open[request.id] = Wait(request)
        if self._stopper.is_parking:  # A hook can let a call get this far after the stop.
            self._keep_call_open(wait)
        try:
            self._events.keep(event)
            try:
                await self._writer.flush(opened=[masked(request, self._secrets)])
            finally:
                self._events.show(event)
            wait.is_stored = self._writer.is_open
            await self._wait(wait, handler)
            await anyio.lowlevel.checkpoint_if_cancelled()
            wait.is_taken = True
            return (await self._writer.take_answers([request.id])).get(request.id, wait.answer)
        except BaseException:
            if not self._stopper.is_parking:
                self._writer.put(withdrawn=[request.id])
            raise
        finally:
            del self.open[request.id]

    async def put_again(self, request: Request, handler: Handler) -> Answer | None:
        """Give `handler` a stored request, whose first handler went with its worker.

        Returns at once if the request is deferred, and leaves it open in any case.
        """
        wait = self.open[request.id] = Wait(request, is_stored=True)
        try:
            with self._clock.paused(), wait.scope:
                await self._ask(wait, handler)
            return wait.answer
        finally:
            del self.open[request.id]

    async def allow(self, action: str) -> None:
        """Approve an action for the rest of the session, and in the requests that wait for it."""
        for wait in self.open.values():
            if wait.request.action == action:
                wait.end(True)
        with suppress(StorageError):  # It stays among the changes, and the turn's end reports that.
            await self._writer.flush(allowed=[action])

    def park(self) -> None:
        """Stop the turn so that it can go on later, with its requests left open."""
        if not self._stopper.stopped:
            for wait in self.open.values():
                self._keep_call_open(wait)
            self._stopper.park()

    def park_if_idle(self) -> None:
        """Park the turn if it does nothing but wait for `Host.answer`."""
        waits = self.open.values()
        if waits and all(w.is_stored and w.is_deferred and not w.is_over for w in waits):
            ids = {wait.request.approval and wait.request.approval.item_id for wait in waits}
            # A request that names no call may have come from any of the runtime's own.
            others = (call for call in self.running_calls() if call.item_id not in ids)
            if all(call.native and None in ids for call in others):
                self.park()

    def _keep_call_open(self, wait: Wait) -> None:
        approval = wait.request.approval
        if wait.request.can_run and approval and approval.item_id and not wait.is_taken:
            self._events.withheld.add(approval.item_id)

    async def _wait(self, wait: Wait, handler: Handler) -> None:
        waits = Waits.current()
        with self._clock.paused(), waits.stepping_aside(), wait.scope:
            if await self._ask(wait, handler):
                return
            if self.park_seconds is None:
                await anyio.sleep_forever()
            with (
                anyio.move_on_after(self.park_seconds) as patience,
                waits.offering(patience.cancel),
            ):
                await anyio.sleep_forever()
            while True:
                self.park_if_idle()
                await anyio.sleep(_LOOK_SECONDS)

    async def _ask(self, wait: Wait, handler: Handler) -> bool:
        """Call the handler. False if it leaves the request to `Host.answer`."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if (reply := await handler()) is not DEFER:
            wait.end(reply)
        elif not wait.is_deferred:
            wait.is_deferred = True
            self._writer.put(deferred=[wait.request.id])
        return reply is not DEFER
