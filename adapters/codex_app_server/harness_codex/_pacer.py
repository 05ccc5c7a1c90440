"""Keeping Codex's queue of requests short.

Codex serves its heavy requests largely one at a time. Hundreds sent at once would run out their
time limits in its queue, and an interrupt would wait behind them. So they wait here instead, where
no limit runs but their turn's own.
"""

import anyio

from harness_protocol.transport import Peer

PLACES = 4
# Requests may be slow for reasons of their own, such as an MCP server that has to start.
_STANDSTILL_SECONDS = 2.0


class Pacer:
    """Lets a few requests of one kind be under way at once, in the order of asking.

    If none of them is answered for a while, the oldest loses its place, so that slow requests
    cannot hold up other sessions. That does not happen while the child is silent, since further
    requests would then only pile up.
    """

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._free = anyio.Semaphore(PLACES, fast_acquire=True)
        self._places: list[object] = []
        self._is_watched = False

    @property
    def taken(self) -> int:
        return len(self._places)

    async def enter(self) -> object:
        """Wait for a place. Give it to `leave` when the request has been answered."""
        if not self._free.value and not self._is_watched:
            self._is_watched = True
            self._peer.tasks.spawn(self._watch)
        await self._free.acquire()
        self._places.append(place := object())
        return place

    def leave(self, place: object) -> None:
        if place in self._places:
            self._places.remove(place)
            self._free.release()

    async def _watch(self) -> None:
        while not self._free.value:
            places, since = list(self._places), anyio.current_time()
            await anyio.sleep(_STANDSTILL_SECONDS)
            if places and places == self._places and self._peer.read_at > since:
                self.leave(places[0])
        self._is_watched = False
