"""Forking and rewinding sessions whose turns may be under way, in any process."""

from functools import partial

import anyio

from harness_host._background import Background
from harness_host.store._interface import SessionStore
from harness_host.turns._life import State
from harness_host.turns._scheduler import Scheduler
from harness_host.turns._tracker import Tracker
from harness_protocol.deadlines import HOST_STOP_SECONDS


class Branching:
    """Carries out forks and rewinds. One that has begun is finished if its caller is cancelled.

    Neither waits for the session. A fork reads only turns that have ended. A rewind takes effect in
    one commit, after which the store keeps the undone turns from the conversation, even if they
    are still running.
    """

    def __init__(
        self, store: SessionStore, scheduler: Scheduler, tracker: Tracker, background: Background
    ) -> None:
        self._store, self._scheduler = store, scheduler
        self._tracker, self._background = tracker, background

    async def fork(self, session: str, key: str, at: str | None) -> None:
        await self._tracker.end_abandoned(session)  # The transcript already shows those as ended.
        await self._background.run(partial(self._store.fork, session, key, at))

    async def rewind(self, session: str, turn_id: str, *, only_last: bool = False) -> int:
        """Undo a turn and the later ones, and count them. The wait for their ends has a bound."""
        for runner in self._scheduler.runners(session):
            if runner.id == turn_id:  # A stream's caller has the id before the store does.
                await runner.wait_stored()
        return await self._background.run(partial(self._rewind, session, turn_id, only_last))

    async def _rewind(self, session: str, turn_id: str, only_last: bool) -> int:
        rewound = await self._store.rewind(session, turn_id, only_last=only_last)
        own = [runner for runner in self._scheduler.all_runners if runner.id in rewound.unended]
        for runner in own:
            runner.stopper.stop()
        with anyio.move_on_after(HOST_STOP_SECONDS):
            for runner in own:
                await runner.wait_for(State.ENDED)
            for id in rewound.unended:
                await self._tracker.wait(id, lambda turn: False)
        return rewound.count
