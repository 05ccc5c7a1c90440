"""The queries on sessions' setups, and the list of the sessions that have one."""

import math
from datetime import UTC, datetime
from sqlite3 import Connection

from harness_host.store._content import TEXT, opening_of
from harness_host.store._records import ListedSession, Setup
from harness_host.store._sqlite._slots import data_in
from harness_host.store._sqlite._writing import touch

_COLUMNS = "workspace, chosen_model, chosen_access, chosen_thinking"


def setup(db: Connection, key: str) -> Setup | None:
    row = db.execute(f"SELECT {_COLUMNS} FROM sessions WHERE key = ?", [key]).fetchone()
    return None if row is None else Setup(*row)


def set_setup(db: Connection, key: str, setup: Setup) -> None:
    touch(db, key)
    db.execute(
        f"UPDATE sessions SET ({_COLUMNS}) = (?, ?, ?, ?) WHERE key = ?",
        [setup.workspace, setup.model, setup.access, setup.thinking, key],
    )


def sessions_in(
    db: Connection, workspace: str | None, limit: int, after: tuple[datetime, str] | None
) -> list[ListedSession]:
    at, last = (after[0].timestamp(), after[1]) if after else (math.inf, "")
    rows = db.execute(
        """SELECT key, workspace, updated_at FROM sessions
           WHERE key IS NOT NULL AND workspace = coalesce(?, workspace)
             AND (updated_at, key) < (?, ?)
           ORDER BY updated_at DESC, key DESC LIMIT ?""",
        [workspace, at, last, limit],
    )
    return [ListedSession(key, place, datetime.fromtimestamp(at, UTC)) for key, place, at in rows]


def opening(db: Connection, key: str) -> str:
    row = db.execute(
        f"""SELECT {data_in("body")}, (
                SELECT substr(data, 1, pieces.size) FROM pieces CROSS JOIN slots ON slots.id = slot
                WHERE (pieces.session, pieces.content, part)
                    = (turns.session, entries.content, {TEXT})
                ORDER BY pieces.id LIMIT 1
            ) FROM turns CROSS JOIN entries ON turn = number
            WHERE (session, epoch) = (SELECT id, epoch FROM sessions WHERE key = ?) AND NOT undone
            ORDER BY number, position LIMIT 1""",
        [key],
    ).fetchone()
    return "" if row is None else opening_of(*row)
