"""Removes a session's threads from the private home.

Codex's own `thread/delete` would not do: older releases lack it, it needs a running child, and it
leaves the text in the free pages of its databases.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from harness_codex._home import home_path, thread_list

_LOCK_PATIENCE_SECONDS = 1.0
_SUBAGENTS = """
    WITH RECURSIVE family (id) AS (
        SELECT value FROM json_each(?)
        UNION SELECT child_thread_id FROM thread_spawn_edges JOIN family ON parent_thread_id = id
    ) SELECT id FROM family"""
_THREAD_COLUMNS = """
    SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND (c.name = 'thread_id' OR (t.name, c.name) = ('threads', 'id'))"""


def erase_threads(state_dir: Path, session: str) -> None:
    """Blocks. The list of threads goes last, so that a later call finishes a failed one's work."""
    home, listed = home_path(state_dir), thread_list(state_dir, session)
    if not listed.exists():
        return
    ids = set(listed.read_text("utf-8").split())
    for path in home.glob("state_*.sqlite"):
        with _open(path) as db:
            ids |= {id for (id,) in db.execute(_SUBAGENTS, [json.dumps(list(ids))])}
    for path in home.glob("sessions/**/rollout-*"):
        if any(id in path.name for id in ids):
            path.unlink(missing_ok=True)
    for path in home.glob("*.sqlite"):
        with _open(path) as db:
            _scrub(db, ids)
    listed.unlink(missing_ok=True)


def _open(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(path, _LOCK_PATIENCE_SECONDS, isolation_level=None))


def _scrub(db: sqlite3.Connection, ids: set[str]) -> None:
    for table, column in db.execute(_THREAD_COLUMNS).fetchall():
        if table == "logs":  # Older releases log whole requests, some under no thread.
            db.execute("DELETE FROM logs")
        else:
            where = f"{column} IN (SELECT value FROM json_each(?))"
            db.execute(f'DELETE FROM "{table}" WHERE {where}', [json.dumps(list(ids))])
    if db.total_changes:
        db.execute("VACUUM")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
