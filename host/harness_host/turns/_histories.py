"""Reading only the newest turn of a long history, for a harness that needs all of it each time."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from harness_host.store import History, Omission
from harness_host.store._budget import spare_tokens
from harness_host.turns._transcript import Transcript
from harness_protocol import estimate_tokens
from harness_protocol._kit.kept import Kept, bytes_of

MOST_BYTES = 16 << 20
FEWEST_TURNS = 10  # Fewer are read in about the time of the query that keeping them takes.


class _Terms(NamedTuple):
    tokens: int
    runtime: str
    omissions: Sequence[Omission]


class _Read(NamedTuple):
    """The history before the turn with this `number`, as it was read on these `terms`.

    Newer entries can take `spare` tokens before any of it has to be cut.
    """

    number: int
    terms: _Terms
    history: History
    spare: int
    size: int


class Histories:
    """Keeps the history that each session's last turn was given, for its next turn to add to.

    The entries of a turn that has ended never change, and its number is never used again. A rewind,
    a reset or a delete removes turns only together with all later ones. So what came before a turn
    is still the same for as long as that turn is its session's last, which the store tells each
    new turn. After anything else, such as a turn of another process, all is read again.
    """

    def __init__(self) -> None:
        self._kept = Kept[_Read](MOST_BYTES)

    async def read(
        self,
        session: str,
        transcript: Transcript,
        *,
        tokens: int,
        runtime: str,
        omissions: Sequence[Omission],
    ) -> History:
        """The same as `Transcript.history` of the whole conversation. Nobody may change it."""
        read = partial(
            transcript.history,
            tokens=tokens,
            summaries_of=runtime,
            omissions=omissions,
            data_of=runtime,
        )
        number, terms = transcript.number, _Terms(tokens, runtime, omissions)
        last_turn, kept = transcript.session.last_turn, self._kept.take(session)
        if kept is not None and (kept.number, kept.terms) != (last_turn, terms):
            kept = None
        # A turn that goes on after parking has entries of its own, which may yet change. So may an
        # earlier turn that has not ended, and we must know that before we read.
        may_keep = (
            last_turn != number
            and transcript.session.turns >= FEWEST_TURNS
            and await transcript.is_alone()
        )
        if not may_keep:
            return await read(after=0)
        found = kept and _joined(kept, await read(after=last_turn - 1))
        if found is None:
            history = await read(after=0)
            if history.cut:
                return history
            spare = spare_tokens(history.entries, tokens)
            found = _Read(number, terms, history, spare, bytes_of(history.entries))
        self._kept.put(session, found._replace(number=number), found.size)
        return found.history


def _joined(older: _Read, newer: History) -> _Read | None:
    """None unless reading the two as one would give every entry of both, as it is."""
    entries = newer.entries
    if newer.cut or not entries or any(entry.role == "compaction" for entry in entries):
        return None
    if (spare := older.spare - estimate_tokens(entries)) < 0:
        return None
    history = History(
        older.history.entries + entries, omitted=older.history.omitted | newer.omitted
    )
    spare = min(spare, spare_tokens(entries, older.terms.tokens))
    return older._replace(history=history, spare=spare, size=older.size + bytes_of(entries))
