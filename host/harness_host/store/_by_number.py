"""`Store`, for programs that fill a state directory themselves."""

from collections.abc import Sequence

from harness_host.store._records import Omission, SessionState
from harness_host.store._sqlite._store import SqliteStore
from harness_host.store._turn_records import Bindings, Changes, Ending, Entries, NewTurn
from harness_protocol import Binding, TurnResult


class Store(SqliteStore):
    """The sessions of one state directory, with methods that name a turn by its number alone.

    Those need no claim, so their caller must keep other writers away, as with the session's lease.
    A turn that has ended or has been deleted stays as it is.
    """

    async def add_turn(self, key: str, id: str, entries: Entries) -> int:
        """Store a turn that has not begun, and return its number."""
        return (await self.turns.add(NewTurn(id=id, session=key), entries)).number

    async def begin_turn(
        self,
        key: str,
        id: str,
        number: int,
        channel: str | None,
        model: str,
        runtime: str,
        entries: Entries,
    ) -> tuple[int, SessionState]:
        """Make a turn its session's latest. `number` is the one that `add_turn` gave it, or 0.

        Returns its number, which may have changed, and the session as it was just before.
        """
        turn, changes = NewTurn(id=id, session=key), Changes(entries=entries)
        while True:
            if begun := await self.turns.begin(
                turn,
                await self.turns.claim_of(number),
                changes,
                channel=channel,
                model=model,
                runtime=runtime,
            ):
                return begun[0].number, begun[1]

    async def put_entries(self, turn: int, entries: Entries) -> None:
        if claim := await self.turns.claim_of(turn):
            await self.turns.write(claim, Changes(entries=entries))

    async def put_bindings(self, turn: int, bindings: Bindings) -> None:
        if claim := await self.turns.claim_of(turn):
            await self.turns.write(claim, Changes(bindings=bindings))

    async def end_turn(
        self,
        turn: int,
        entries: Entries,
        bindings: Bindings,
        result: TurnResult,
        *,
        heard: bool,
        omissions: Sequence[Omission] = (),
    ) -> None:
        """Store a turn's result and its last changes. It is in later history only if `heard`."""
        if claim := await self.turns.claim_of(turn):
            usage = {result.model: result.usage} if result.model else {}
            ending = Ending(result=result, heard=heard, usage=usage, omissions=omissions)
            await self.turns.end(claim, Changes(entries=entries, bindings=bindings), ending)

    async def delete(self, key: str) -> dict[str, Binding] | None:
        """Remove a session. Returns the dropped bindings, or None if there is no such session."""
        bindings = await self.reset(key)
        if (session := await self.hide(key)) is not None:
            await self.wipe(session)
        return bindings
