"""The private home that Codex gets on a route with its own key, and erasing threads from it."""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from harness_protocol.errors import StorageError

_LOCK_PATIENCE_SECONDS = 1.0
_SUBAGENTS = """
    WITH RECURSIVE family (id) AS (
        SELECT value FROM json_each(?)
        UNION SELECT child_thread_id FROM thread_spawn_edges JOIN family ON parent_thread_id = id
    ) SELECT id FROM family"""
_THREAD_COLUMNS = """
    SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND (c.name = 'thread_id' OR (t.name, c.name) = ('threads', 'id'))"""


def home_path(state_dir: Path) -> Path:
    return state_dir.absolute() / "home"


def make_home(state_dir: Path) -> Path:
    home = home_path(state_dir)
    try:
        for folder in (*reversed(home.parents[:3]), home):
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make Codex's home {home}: {error.strerror}") from None
    return home


def thread_list(state_dir: Path, session: str) -> Path:
    """The file that lists all of a session's threads. Its binding names only the latest."""
    return state_dir / "threads" / hashlib.sha256(session.encode()).hexdigest()


def list_thread(state_dir: Path, session: str, thread_id: str) -> None:
    path = thread_list(state_dir, session)
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{thread_id}\n")
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


def erase_threads(state_dir: Path, session: str) -> None:
    """Remove a session's threads from the private home. This blocks.

    Codex's own `thread/delete` would not do: older releases lack it, it needs a running child, and
    it leaves the text in the free pages of its databases. The list of threads is removed last, so
    that if this call fails, a later one can finish its work.
    """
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
