"""The database file: how it is opened, and each format that it has had."""

import os
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from harness_protocol.deadlines import STORE_LOCK_SECONDS
from harness_protocol.errors import StorageError

APPLICATION_ID = int.from_bytes(b"hhst")
LOCK_SECONDS = STORE_LOCK_SECONDS

# Step N turns format N into format N + 1. A released step never changes.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE sessions (
            key TEXT PRIMARY KEY,
            epoch INTEGER NOT NULL DEFAULT 0,  -- one more after each reset
            channel TEXT,
            chosen_model TEXT,
            model TEXT,
            runtime TEXT,
            turns INTEGER NOT NULL DEFAULT 0,
            last_turn INTEGER NOT NULL DEFAULT 0,
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL
        )""",
        """CREATE TABLE turns (
            number INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused, so a late write finds no row
            id TEXT NOT NULL,
            session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
            epoch INTEGER NOT NULL,
            model TEXT,
            runtime TEXT,
            status TEXT NOT NULL DEFAULT 'running',
            heard INTEGER NOT NULL DEFAULT 1,  -- 0 if it failed before any model could read it
            result TEXT
        )""",
        "CREATE INDEX turns_of_session ON turns (session, epoch)",
        """CREATE TABLE entries (
            id INTEGER PRIMARY KEY,
            turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE,
            position INTEGER NOT NULL,
            time REAL NOT NULL,
            body TEXT NOT NULL,
            UNIQUE (turn, position)
        )""",
        """CREATE TABLE bindings (
            session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
            runtime TEXT NOT NULL,
            body TEXT NOT NULL,
            PRIMARY KEY (session, runtime)
        ) WITHOUT ROWID""",
        "CREATE VIRTUAL TABLE search USING fts5(words, tokenize = 'ascii', columnsize = 0)",
        """CREATE TRIGGER unindex AFTER DELETE ON entries BEGIN
            DELETE FROM search WHERE rowid = old.id;
        END""",
    ),
]


def connect(path: Path) -> sqlite3.Connection:
    """Open the database, creating or upgrading it. One that we cannot read is left untouched."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):  # SQLite gives its side files this mode too.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    db = sqlite3.connect(path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        outdated = _format_of(db, path) < len(MIGRATIONS)
        _switch_to_wal(db)
        for setting in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            db.execute(f"PRAGMA {setting}")
        if outdated:
            _migrate(db, path)
    except BaseException:
        db.close()
        raise
    return db


def _format_of(db: sqlite3.Connection, path: Path) -> int:
    found, owner, tables = db.execute(
        """SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master)
           FROM pragma_user_version, pragma_application_id"""
    ).fetchone()
    if found > len(MIGRATIONS):
        raise StorageError(
            f"{path} has format {found}, and this harness-host reads up to format "
            f"{len(MIGRATIONS)}; upgrade harness-host, or use another state directory"
        )
    if tables and owner != APPLICATION_ID:
        raise StorageError(f"{path} is another program's database; use another state directory")
    return int(found)


def _switch_to_wal(db: sqlite3.Connection) -> None:
    # SQLite does not wait for this lock, which two processes that start together both want.
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        for step in MIGRATIONS[_format_of(db, path) :]:  # Another process may have been quicker.
            for statement in step:
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
