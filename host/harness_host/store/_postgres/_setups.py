"""The queries on sessions' setups, and the list of the sessions that have one."""

from datetime import UTC, datetime

from harness_host.store._content import TEXT, opening_of
from harness_host.store._postgres._claims import IN_ORDER, lock_or_add
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._records import ListedSession, Setup

_COLUMNS = "workspace, chosen_model, chosen_access, chosen_thinking"


def setup(db: Connection, key: str) -> Setup | None:
    found = db.execute(f"SELECT {_COLUMNS} FROM sessions WHERE key_hash = %s", [hashed(key)])
    return None if (row := found.fetchone()) is None else Setup(*row)


def set_setup(db: Connection, key: str, setup: Setup) -> None:
    lock_or_add(db, key)
    db.execute(
        f"UPDATE sessions SET ({_COLUMNS}) = (%s, %s, %s, %s) WHERE key_hash = %s",
        [setup.workspace, setup.model, setup.access, setup.thinking, hashed(key)],
    )


def sessions_in(
    db: Connection, workspace: str | None, limit: int, after: tuple[datetime, str] | None
) -> list[ListedSession]:
    at, last = after or ("infinity", "")
    rows = db.execute(
        """SELECT key, workspace, updated_at FROM sessions
           WHERE key IS NOT NULL AND workspace = coalesce(%(workspace)s, workspace)
             AND updated_at <= %(at)s AND (updated_at < %(at)s OR key < %(last)s)
           ORDER BY updated_at DESC, key DESC LIMIT %(limit)s""",
        {"workspace": workspace, "at": at, "last": last, "limit": limit},
        binary=True,
        prepare=False,  # The best plan depends on the limit.
    )
    return [ListedSession(key, place, time.astimezone(UTC)) for key, place, time in rows]


def opening(db: Connection, key: str) -> str:
    row = db.execute(
        f"""SELECT body, (
                SELECT data FROM pieces
                WHERE (pieces.turn, pieces.position, pieces.content, part)
                    = (first.turn, first.position, first.content, {TEXT})
                ORDER BY piece LIMIT 1
            ) FROM turns, LATERAL (
                SELECT * FROM entries WHERE turn = place ORDER BY position LIMIT 1
            ) AS first
            WHERE (session, epoch) = (SELECT id, epoch FROM sessions WHERE key_hash = %s)
              AND {IN_ORDER} AND NOT undone
            ORDER BY epoch, number LIMIT 1""",
        [hashed(key)],
        binary=True,
    ).fetchone()
    return "" if row is None else opening_of(*row)
