"""The order in which the turns, resets and deletes of one process get a session."""

from typing import Generic, TypeVar

import anyio

T = TypeVar("T")


class Ticket(Generic[T]):
    """A place in a session's line. It is a turn's, or with no `runner`, an erasure's."""

    def __init__(self, session: str, line: list["Ticket[T]"], runner: T | None) -> None:
        self.session, self.line, self.runner = session, line, runner
        self.left = anyio.Event()

    @property
    def ahead(self) -> list["Ticket[T]"]:
        return self.line[: self.line.index(self)]

    async def wait_first(self) -> None:
        while place := self.line.index(self):
            await self.line[place - 1].left.wait()


class Lines(Generic[T]):
    """A line for each session that is in use."""

    def __init__(self) -> None:
        self._lines: dict[str, list[Ticket[T]]] = {}

    def of(self, session: str) -> list[Ticket[T]]:
        return self._lines.get(session, [])

    def join(self, session: str, runner: T | None = None) -> Ticket[T]:
        line = self._lines.setdefault(session, [])
        line.append(ticket := Ticket(session, line, runner))
        return ticket

    def leave(self, ticket: Ticket[T]) -> None:
        ticket.line.remove(ticket)
        ticket.left.set()
        if not ticket.line:
            del self._lines[ticket.session]
