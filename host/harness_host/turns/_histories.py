"""Reading only the newest turn of a long history, for a harness that needs all of it each time."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from harness_host.store import History, Omission
from harness_host.store._budget import spare_tokens
from harness_host.turns._transcript import Transcript
from harness_protocol import Entry, RepairPolicy, Tasks, estimate_tokens
from harness_protocol._kit.kept import Kept, bytes_of
from harness_protocol.plan._repair import Repair

MOST_BYTES = 16 << 20
FEWEST_TURNS = 10  # Fewer are read so quickly that they are not worth their memory.


class _Terms(NamedTuple):
    tokens: int
    runtime: str
    omissions: Sequence[Omission]
    policy: RepairPolicy


class _Read(NamedTuple):
    """The history before the turn with this `number`, as it was read on these `terms`.

    Newer entries can take `spare` tokens before any of it has to be cut. `repair` has been given
    all the entries, and is None if any has media, whose words depend on the room that is left.
    """

    number: int
    terms: _Terms
    history: History
    spare: int
    size: int
    repair: Repair | None


class Histories:
    """Keeps the history that each session's last turn was given, for its next turn to add to.

    The entries of a turn that has ended never change, and its number is never used again. A rewind,
    a reset or a delete removes turns only together with all later ones. So what came before a turn
    is still the same for as long as that turn is its session's last, which the store tells each
    new turn. After anything else, such as a turn of another process, all is read again.
    """

    def __init__(self, tasks: Tasks) -> None:
        self._kept = Kept[_Read](MOST_BYTES, tasks)

    def forget(self, session: str) -> None:
        self._kept.take(session)

    async def read(
        self,
        session: str,
        transcript: Transcript,
        *,
        tokens: int,
        runtime: str,
        omissions: Sequence[Omission],
        policy: RepairPolicy,
    ) -> tuple[History, list[Entry] | None]:
        """`Transcript.history` of the whole conversation, and maybe `repair_history` of that.

        Later turns get the same entries, so nobody may change their arguments or their data.
        """
        read = partial(
            transcript.history,
            tokens=tokens,
            summaries_of=runtime,
            omissions=omissions,
            data_of=runtime,
        )
        number, terms = transcript.number, _Terms(tokens, runtime, omissions, policy)
        last_turn, kept = transcript.session.last_turn, self._kept.take(session)
        if kept is not None and (kept.number, kept.terms) != (last_turn, terms):
            kept = None
        # A turn that goes on after parking has entries of its own, which may yet change.
        if last_turn == number or transcript.session.turns < FEWEST_TURNS:
            return await read(after=0), None
        if kept is None or not _can_join(kept, newer := await read(after=last_turn - 1)):
            if (newer := await read(after=0)).cut:
                return newer, None
            kept = _Read(number, terms, History(), tokens, 0, Repair(policy))
        older, entries = kept.history, newer.entries
        history = History(older.entries + entries, omitted=older.omitted | newer.omitted)
        spare = min(kept.spare - estimate_tokens(entries), spare_tokens(entries, tokens))
        repair = None if any(entry.media for entry in entries) else kept.repair
        size = kept.size + bytes_of(entries)
        # A turn that had not ended may yet change. And once ours has ended, it reads nothing.
        if transcript.is_alone:
            self._kept.put(session, _Read(number, terms, history, spare, size, repair), size)
        return history, repair.add(entries) if repair else None


def _can_join(older: _Read, newer: History) -> bool:
    """Whether reading the two as one would give every entry of both, as it is."""
    entries = newer.entries
    if newer.cut or not entries or any(entry.role == "compaction" for entry in entries):
        return False
    return estimate_tokens(entries) <= older.spare
