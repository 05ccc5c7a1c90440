"""One thing at a time for each session of this process, in the order of asking."""

from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    from harness_host.turns._runner import Runner


class Ticket:
    """A place in a session's line: a turn's, or with no `runner`, a reset's."""

    def __init__(self, lanes: dict[str, list["Ticket"]], key: str, runner: "Runner | None") -> None:
        self._lanes, self._key, self.runner = lanes, key, runner
        self._left = anyio.Event()
        self._line = lanes.setdefault(key, [])
        self._line.append(self)

    @property
    def ahead(self) -> list["Ticket"]:
        return self._line[: self._line.index(self)]

    async def wait_turn(self) -> None:
        while place := self._line.index(self):
            await self._line[place - 1]._left.wait()

    def leave(self) -> None:
        self._line.remove(self)
        self._left.set()
        if not self._line:
            del self._lanes[self._key]


class Lanes:
    def __init__(self) -> None:
        self._lanes: dict[str, list[Ticket]] = {}

    def join(self, key: str, runner: "Runner | None" = None) -> Ticket:
        return Ticket(self._lanes, key, runner)

    def runners(self, key: str) -> "list[Runner]":
        """A session's turns: the running one, then those that wait."""
        return [ticket.runner for ticket in self._lanes.get(key, ()) if ticket.runner]
