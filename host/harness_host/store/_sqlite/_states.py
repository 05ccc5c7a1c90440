"""The queries on where turns are in their lives, and on who owns them."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from functools import cache
from itertools import islice
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from harness_host.store._sqlite import _requests
from harness_host.store._sqlite._content import load_entries
from harness_host.store._sqlite._slots import data_in
from harness_host.store._turn_records import (
    Claim,
    NewTurn,
    RecentTurn,
    Saved,
    StoredTurn,
)
from harness_host.store._turn_states import (
    claim_lost,
    key_is_taken,
    not_alone,
    session_deleted,
    stored_turn,
)

IsAlive = Callable[[str | None], bool]

# A turn of another process can outlast its session's delete, and must then store nothing more.
_LIVE = """states CROSS JOIN sessions ON sessions.id = states.session AND key IS NOT NULL
           CROSS JOIN turns ON number = turn"""
_REQUESTS = "SELECT count(*) FROM requests WHERE requests.place = states.place"
_OF_SESSION = "states.session = (SELECT id FROM sessions WHERE key = ?)"
_OTHERS = (
    "SELECT 1 FROM states AS other WHERE other.session = states.session AND other.state != 'ended'"
)
_IS_NEXT = f"""state IN ('new', 'queued', 'running') AND (
    begun OR NOT EXISTS ({_OTHERS} AND other.place < states.place)
    AND NOT EXISTS ({_OTHERS} AND other.begun)
)"""


class Held(NamedTuple):
    """The row of a turn whose claim is good. `is_current` says that no reset came since.

    `is_undone` says that a rewind did. `has_mail` says that it has had a request or a steer.
    """

    place: int
    session: int
    state: str
    is_current: bool
    is_undone: bool
    last_seq: int
    is_staged: bool
    has_mail: bool


def held(db: Connection, claim: Claim) -> Held | None:
    """Check a claim's fencing token. None if the turn's session has been deleted."""
    row = db.execute(
        f"""SELECT fence, place, states.session, state, turns.epoch = sessions.epoch, undone,
                   last_seq, staged,
                   ({_REQUESTS}) OR EXISTS (SELECT 1 FROM steers WHERE place = states.place)
            FROM {_LIVE} WHERE states.id = ? AND key = ? ORDER BY turn = ? DESC""",
        [claim.id, claim.session, claim.number],
    ).fetchone()
    if row is None:
        return None
    if row[0] != claim.fence or row[3] == "ended":
        raise claim_lost(claim)
    return Held(*row[1:])


def claim_of(db: Connection, number: int) -> Claim | None:
    row = db.execute(
        f"SELECT key, states.id, turn, fence FROM {_LIVE} WHERE turn = ? AND state != 'ended'",
        [number],
    ).fetchone()
    return Claim(*row) if row else None


def take(db: Connection, id: str, owner: str, if_ready: bool, is_alive: IsAlive) -> Claim | None:
    row = db.execute(
        f"""SELECT place, owner, key, turn, fence FROM {_LIVE}
            WHERE states.id = ? AND state != 'ended' AND {_IS_NEXT if if_ready else 1}""",
        [id],
    ).fetchone()
    if row is None or is_alive(row[1]):
        return None
    place, _, key, number, fence = row
    _requests.refuse_steers(db, place)
    db.execute(
        """UPDATE states SET owner = ?, fence = fence + 1,
           state = iif(state = 'new', state, 'queued') WHERE place = ?""",
        [owner, place],
    )
    return Claim(key, id, number, fence + 1)


def saved(db: Connection, claim: Claim, is_alive: IsAlive) -> Saved:
    if (found := held(db, claim)) is None:
        raise session_deleted(claim)
    spec, progress = db.execute(
        f"SELECT {data_in('spec')}, {data_in('progress')} FROM states WHERE place = ?",
        [found.place],
    ).fetchone()
    (turn,) = _select(db, "states.place = ?", [found.place], is_alive)
    return Saved(
        turn=turn,
        spec=spec,
        progress=progress,
        entries=load_entries(db, claim.number),
        requests=_requests.untaken(db, found.place) if found.has_mail else [],
        steers=_requests.kept_steers(db, found.place) if found.has_mail else [],
    )


def check_duplicate(db: Connection, turn: NewTurn) -> None:
    if turn.idempotency is None:
        return
    row = db.execute(
        f"SELECT id, digest FROM states WHERE {_OF_SESSION} AND idempotency = ?",
        [turn.session, turn.idempotency],
    ).fetchone()
    if row:
        raise key_is_taken(turn, *row)


def require_alone(db: Connection, key: str) -> None:
    if db.execute(
        f"SELECT 1 FROM states WHERE {_OF_SESSION} AND state != 'ended'", [key]
    ).fetchone():
        raise not_alone(key)


def find(db: Connection, ids: Collection[str], is_alive: IsAlive) -> dict[str, StoredTurn]:
    where = "states.id IN (SELECT value FROM json_each(?))"
    values = [msgspec.json.encode(list(ids)).decode()]
    # A fork's copy of a turn stands in for the original only once that has been deleted.
    turns = _select(db, where, values, is_alive, order="copied DESC, place")
    return {turn.id: turn for turn in turns}


def unended(db: Connection, key: str | None, limit: int, is_alive: IsAlive) -> list[StoredTurn]:
    where, values = ("1", []) if key is None else (_OF_SESSION, [key])
    with closing(_select(db, f"state != 'ended' AND {where}", values, is_alive)) as turns:
        return list(islice(turns, limit))


def recent(db: Connection, key: str, limit: int) -> list[RecentTurn]:
    rows = db.execute(
        """SELECT states.id, iif(idempotency IS NULL, '', digest), state = 'ended',
                  undone OR turns.epoch != sessions.epoch, heard
           FROM sessions CROSS JOIN turns ON turns.session = sessions.id
           CROSS JOIN states ON turn = number
           WHERE key = ? ORDER BY turns.epoch DESC, number DESC LIMIT ?""",
        [key, limit],
    ).fetchall()
    return [RecentTurn(id, digest, *map(bool, facts)) for id, digest, *facts in reversed(rows)]


def ready(
    db: Connection, limit: int, skip: Collection[str], key: str | None, is_alive: IsAlive
) -> list[StoredTurn]:
    where, values = _IS_NEXT, []
    if key is not None:
        where, values = f"{_OF_SESSION} AND state != 'ended' AND {where}", [key]
    with closing(_select(db, where, values, is_alive)) as turns:
        return list(islice((t for t in turns if not (t.is_owned or t.id in skip)), limit))


def _select(
    db: Connection, where: str, values: Sequence[object], is_alive: IsAlive, order: str = "place"
) -> Generator[StoredTurn, None, None]:
    is_alive = cache(is_alive)
    rows = db.execute(
        f"""SELECT owner, states.id, key, state, submitted, interrupted, begun, acted, fence,
                   last_seq, ({_REQUESTS} AND requests.state = 'open'),
                   ({_REQUESTS} AND requests.state = 'answered'), turns.model, turns.runtime,
                   terms, reason
            FROM {_LIVE} WHERE {where} ORDER BY {order}""",
        values,
    )
    with closing(rows):
        for owner, *row in rows:
            yield stored_turn(row, is_owned=is_alive(owner))
