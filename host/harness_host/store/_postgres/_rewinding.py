"""The queries that undo turns, and that find a turn to go back to.

An undone turn keeps its rows, and so its usage, its log and its idempotency key.
"""

from collections.abc import Iterable

from harness_host.store._going_back import (
    Point,
    not_last,
    omissions_up_to,
    point_from,
    require_current,
)
from harness_host.store._interface import MAIL, WORK
from harness_host.store._json import decode_omissions, encode
from harness_host.store._postgres._claims import CLAIMED, IN_ORDER, LIVE, lock
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._postgres._writing import INTERRUPT
from harness_host.store._records import Omission
from harness_host.store._turn_records import Rewound

KEPT = f"session = %(session)s AND {IN_ORDER} AND epoch = %(epoch)s AND NOT undone"
"""The turns of one conversation that no rewind has undone."""


def point_of(db: Connection, key: str, id: str) -> Point:
    """Raises `InputError` unless the session has this turn, and it has not been undone."""
    found = db.execute(
        f"""SELECT undone, steered, turns.session, turns.epoch, number,
                   turns.epoch = sessions.epoch, state = 'ended'
            FROM {LIVE} WHERE {CLAIMED}""",
        {"hash": hashed(key), "id": id},
    )
    return point_from(found.fetchone(), key, id)


def rewind(db: Connection, key: str, id: str, only_last: bool) -> Rewound:
    point = point_of(db, key, id) if lock(db, key).fetchone() else point_from(None, key, id)
    require_current(point, key, id)
    later, values = f"{KEPT} AND number >= %(number)s", point._asdict()
    if only_last and db.execute(f"SELECT 1 FROM turns WHERE {later} OFFSET 1", values).fetchone():
        raise not_last(key, id)
    unended = db.execute(
        f"{INTERRUPT} WHERE {later} AND state <> 'ended' RETURNING number, id", values
    )
    ((count, begun),) = db.execute(
        f"""WITH undoing AS (UPDATE turns SET undone = true WHERE {later} RETURNING steered, begun)
            SELECT count(*) FILTER (WHERE NOT steered), count(*) FILTER (WHERE begun)
            FROM undoing""",
        values,
    ).fetchall()
    ((omissions,),) = db.execute(
        """UPDATE sessions
           SET rewinds = rewinds + 1, turns = turns - %s, updated_at = clock_timestamp()
           WHERE id = %s RETURNING omissions""",
        [begun, point.session],
    ).fetchall()
    if begun:  # Otherwise no thread has heard of those turns.
        db.execute("UPDATE bindings SET unsure = true WHERE session = %s", [point.session])
        go_on_from_last_turn(db, point.session, point.epoch, decode_omissions(omissions))
    db.topics += MAIL, WORK
    return Rewound(count, tuple(id for _, id in sorted(unended)))


def go_on_from_last_turn(
    db: Connection, session: int, epoch: int, omissions: Iterable[Omission]
) -> None:
    """Make a session's row say what it did after the last turn that the session has kept."""
    values = {"session": session, "epoch": epoch}
    newest = f"FROM turns WHERE {KEPT} AND {{}} ORDER BY number DESC LIMIT 1"
    begun = db.execute(f"SELECT number, node {newest.format('begun')}", values)
    heard = db.execute(f"SELECT number, model, runtime {newest.format('heard')}", values)
    last_turn, node = begun.fetchone() or (0, None)
    kept = encode(omissions_up_to(last_turn, omissions))
    db.execute(
        """UPDATE sessions SET (last_turn, node, omissions, branch_turn, model, runtime)
           = (%s, %s, %s, %s, %s, %s) WHERE id = %s""",
        [last_turn, node, kept, *(heard.fetchone() or [None] * 3), session],
    )
