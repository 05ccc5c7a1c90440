"""The queries that undo turns, and that find a turn to go back to.

Each runs inside its caller's transaction. An undone turn keeps its rows, and so its usage, its log
and its idempotency key. It only leaves the conversation.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from sqlite3 import Connection

import msgspec

from harness_host.store._going_back import (
    Point,
    not_last,
    omissions_up_to,
    point_from,
    require_current,
)
from harness_host.store._records import Omission
from harness_host.store._sqlite import _bindings
from harness_host.store._sqlite._reading import session_state
from harness_host.store._turn_records import Rewound

KEPT = "turns CROSS JOIN states ON turn = number AND NOT undone"
"""The turns that no rewind has undone, with their states."""
_IS_STEERED = "coalesce(json_extract(result, '$.steered'), 0)"


def point_of(db: Connection, key: str, id: str) -> Point:
    """Raises `InputError` unless the session has this turn, and it has not been undone."""
    row = db.execute(
        f"""SELECT undone, {_IS_STEERED}, turns.session, turns.epoch, number,
                   turns.epoch = sessions.epoch, state = 'ended'
            FROM states CROSS JOIN turns ON number = turn
            CROSS JOIN sessions ON sessions.id = turns.session WHERE states.id = ? AND key = ?""",
        [id, key],
    ).fetchone()
    return point_from(row, key, id)


def rewind(db: Connection, key: str, id: str, only_last: bool) -> Rewound:
    point = point_of(db, key, id)
    require_current(point, key, id)
    place, later = point[:3], "turns.session = ? AND epoch = ? AND number >= ?"
    second = f"SELECT 1 FROM {KEPT} WHERE {later} LIMIT 1 OFFSET 1"
    if only_last and db.execute(second, place).fetchone():
        raise not_last(key, id)
    count, begun = db.execute(
        f"SELECT sum(NOT {_IS_STEERED}), sum(begun) FROM {KEPT} WHERE {later}", place
    ).fetchone()
    unended = db.execute(
        f"""UPDATE states SET interrupted = 1, state = iif(state = 'parked', 'queued', state)
            WHERE turn IN (SELECT number FROM {KEPT} WHERE {later} AND state != 'ended')
            RETURNING id""",
        place,
    ).fetchall()
    db.execute(f"UPDATE turns SET undone = 1 WHERE {later} AND NOT undone", place)
    db.execute(
        "UPDATE sessions SET rewinds = rewinds + 1, turns = turns - ?, updated_at = ? WHERE id = ?",
        [begun, datetime.now(UTC).timestamp(), point.session],
    )
    if begun:  # Otherwise no thread has heard of those turns.
        _bindings.distrust(db, point.session)
        go_on_from_last_turn(db, point.session, point.epoch, session_state(db, key).omissions)
    return Rewound(count, tuple(id for (id,) in unended))


def go_on_from_last_turn(
    db: Connection, session: int, epoch: int, omissions: Iterable[Omission]
) -> None:
    """Make a session's row say what it did after the last turn that the session has kept."""
    newest = f"""SELECT number, model, runtime FROM {KEPT}
                 WHERE turns.session = ? AND epoch = ? AND {{}} ORDER BY number DESC LIMIT 1"""
    last_turn, *_ = db.execute(newest.format("begun"), [session, epoch]).fetchone() or [0]
    heard = db.execute(newest.format("heard"), [session, epoch]).fetchone() or [None] * 3
    kept = omissions_up_to(last_turn, omissions)
    db.execute(
        """UPDATE sessions SET last_turn = ?, omissions = ?, branch_turn = ?, model = ?, runtime = ?
           WHERE id = ?""",
        [last_turn, msgspec.json.encode(kept).decode(), *heard, session],
    )
