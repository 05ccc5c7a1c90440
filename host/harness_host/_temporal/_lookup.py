"""Finding in the store what Temporal's messages leave out: a session, and its next turn."""

from typing import NamedTuple

import anyio

from harness_host._temporal._names import Names
from harness_host.store._interface import Turns
from harness_host.store._turn_records import StoredTurn

COMMIT_SECONDS = 0.2
"""How long a turn may take to be stored after its signal, which is sent ahead to save time.

An activity waits so long for the turn. A submitter that takes longer signals again.
"""
_LOOK_SECONDS = 0.01
_MOST_KNOWN = 10_000


class Offer(NamedTuple):
    """An activity's workflow, and the ids of some turns of its session.

    Any of them that is not in the store by the time `stored_by` is not to be waited for.
    """

    workflow: str
    turns: list[str]
    stored_by: float


class Lookup:
    """Finds a workflow's next turn. It remembers the sessions of recent turns, to save a query."""

    def __init__(self, turns: Turns, names: Names) -> None:
        self._turns, self._names = turns, names
        self._sessions: dict[str, str] = {}

    def offer(self, workflow: str, turns: list[str]) -> Offer:
        return Offer(workflow, turns, anyio.current_time() + COMMIT_SECONDS)

    async def next_turn(self, offer: Offer) -> StoredTurn | None:
        """The turn that is ready, or else the one whose owner a submitted turn must wait for."""
        if self._session_of(offer) is None:
            await self._learn(offer)
        pause = 0.0
        while True:
            is_late = anyio.current_time() >= offer.stored_by
            is_last_look = is_late or not self._unknown(offer)
            if (session := self._session_of(offer)) and (turn := await self._next_in(session)):
                self._remember(turn)
                return turn
            if is_last_look:
                return None
            await anyio.sleep(pause)
            await self._learn(offer)
            pause = 2 * pause or _LOOK_SECONDS

    async def _next_in(self, session: str) -> StoredTurn | None:
        if ready := await self._turns.ready(1, (), session):
            return ready[0]
        turns = await self._turns.unended(session)
        # A submit that takes several commits may not signal again when it has made the last.
        if not any(turn.is_submitted or turn.is_new for turn in turns):
            return None
        turn = next((turn for turn in turns if turn.has_begun), turns[0])
        if turn.is_owned:
            return turn
        # It is parked, unless it has been stored or let go of between our two looks.
        return next(iter(await self._turns.ready(1, (), session)), None)

    def _session_of(self, offer: Offer) -> str | None:
        """Once a session has been deleted, its turns' ids can lead to their copies in a fork."""
        sessions = {self._sessions[id] for id in offer.turns if id in self._sessions}
        return next((key for key in sessions if self._names.workflow(key) == offer.workflow), None)

    def _unknown(self, offer: Offer) -> list[str]:
        return [id for id in offer.turns if id not in self._sessions]

    async def _learn(self, offer: Offer) -> None:
        for turn in (await self._turns.find(offer.turns)).values():
            self._remember(turn)

    def _remember(self, turn: StoredTurn) -> None:
        self._sessions[turn.id] = turn.session
        if len(self._sessions) > _MOST_KNOWN:
            del self._sessions[next(iter(self._sessions))]
