"""The lock on a session, and the check of a claim under it.

Whoever changes a session, or any row of its turns, first locks the session's own row, and locks no
other session. That puts its writes in one order, takeovers included, and rules out deadlocks. The
rows are read by a later statement, since one that has waited for a lock sees what was there before.
"""

from typing import Any, NamedTuple

from psycopg import Cursor

from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._turn_records import Claim
from harness_host.store._turn_states import claim_lost

LIVE = """turns JOIN LATERAL (SELECT * FROM sessions WHERE id = turns.session OFFSET 0) AS sessions
          ON key IS NOT NULL"""
"""The turns whose sessions have not been deleted. OFFSET makes each join a look-up."""
IN_ORDER = "turns.epoch >= 0"
"""Always true. It lets a query use the index of each session's turns in their order."""
IS_OWNED = "coalesce((SELECT true FROM live_hosts WHERE live_hosts.id = turns.owner), false)"
OF_SESSION = "turns.session = (SELECT id FROM sessions WHERE key_hash = %(hash)s)"
CLAIMED = f"turns.id = %(id)s AND {OF_SESSION}"

_ROW = f"""
    SELECT place, number, turns.session, key, state, fence, owner, {IS_OWNED},
           turns.epoch = sessions.epoch, undone, submitted, begun, interrupted, last_seq, staged,
           EXISTS (SELECT FROM requests WHERE turn = place OFFSET 0)
           OR EXISTS (SELECT FROM steers WHERE turn = place OFFSET 0)
    FROM {LIVE}"""
_UNENDED = "turns.id = %(id)s AND state <> 'ended'"


class Me(NamedTuple):
    """The host that writes, and its node."""

    host: str
    node: str


class TurnRow(NamedTuple):
    """A turn's row. It `is_current` if no reset came since, and `is_undone` if a rewind did.

    `has_mail` says that it has had a request or a steer.
    """

    place: int
    number: int
    session: int
    key: str
    state: str
    fence: int
    owner: str | None
    is_owned: bool
    is_current: bool
    is_undone: bool
    is_submitted: bool
    has_begun: bool
    is_interrupted: bool
    last_seq: int
    is_staged: bool
    has_mail: bool

    def require(self, claim: Claim, me: Me) -> None:
        """Raise `ClaimLostError` unless the claim is good, and is that of this live host."""
        is_ours = self.owner == me.host and self.is_owned
        if not is_ours or self.fence != claim.fence or self.state == "ended":
            raise claim_lost(claim)


def lock(db: Connection, key: str) -> Cursor[Any]:
    """Lock a session. The cursor has its id, if there is one."""
    query = "SELECT id FROM sessions WHERE key_hash = %s FOR NO KEY UPDATE"
    return db.execute(query, [hashed(key)])


def lock_or_add(db: Connection, key: str) -> Cursor[Any]:
    """Like `lock`, but this makes the session if need be, and counts as a use of it."""
    return db.execute(
        """INSERT INTO sessions (key, key_hash) VALUES (%s, %s)
           ON CONFLICT (key_hash) DO UPDATE SET updated_at = clock_timestamp() RETURNING id""",
        [key, hashed(key)],
    )


def ask_for_row(db: Connection, key: str, id: str) -> Cursor[Any]:
    return db.execute(f"{_ROW} WHERE {CLAIMED}", {"hash": hashed(key), "id": id})


def row_under(locked: Cursor[Any], asked: Cursor[Any]) -> TurnRow | None:
    """The row that was asked for, unless its session came into being just too late to be locked."""
    session, found = locked.fetchone(), asked.fetchone()
    row = TurnRow(*found) if found else None
    return row if row and session == (row.session,) else None


def hold(db: Connection, claim: Claim, me: Me) -> TurnRow | None:
    """Lock a turn's session, and check the claim. None if the session has been deleted."""
    if row := row_under(lock(db, claim.session), ask_for_row(db, claim.session, claim.id)):
        row.require(claim, me)
    return row


def lock_unended(db: Connection, id: str, condition: str = "true") -> TurnRow | None:
    """Lock the session of a turn, whoever has that.

    None if the turn has ended, is not stored, or does not meet the SQL `condition`.
    """
    locked = db.execute(
        f"""SELECT id FROM sessions
            WHERE id = (SELECT turns.session FROM {LIVE} WHERE {_UNENDED} LIMIT 1)
            FOR NO KEY UPDATE""",
        {"id": id},
    )
    return row_under(locked, db.execute(f"{_ROW} WHERE {_UNENDED} AND {condition}", {"id": id}))
