"""Each format that the database has had, and the way from one to the next."""

import sqlite3
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from harness_host.store._content import spaced
from harness_host.store._sqlite._slots import padded
from harness_protocol.deadlines import STORE_LOCK_SECONDS
from harness_protocol.errors import StorageError

APPLICATION_ID = int.from_bytes(b"hhst")
LOCK_SECONDS = STORE_LOCK_SECONDS


def _move_words_to_slots(db: sqlite3.Connection) -> None:
    rows = db.execute(
        "SELECT id, words FROM entries LEFT JOIN search ON search.rowid = id ORDER BY id"
    )
    db.executemany(
        "INSERT INTO slots VALUES (?, ?)", ((id, padded(spaced(text or ""))) for id, text in rows)
    )


def _move_bodies_to_slots(db: sqlite3.Connection) -> None:
    def new_slot(data: bytes) -> int | None:
        return db.execute("INSERT INTO slots (data) VALUES (?)", [padded(data)]).lastrowid

    piece = 1 << 19
    for id, turn, position, time, body, session, size in db.execute(
        """SELECT entries.id, turn, position, time, CAST(body AS BLOB), session, length(data)
           FROM entries CROSS JOIN turns ON number = turn
           CROSS JOIN slots ON slots.id = entries.id"""
    ):
        slot, content = (new_slot(body), None) if len(body) <= piece else (None, id)
        db.execute(
            "INSERT INTO new_entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [id, turn, position, time, id, slot, content, size + (len(body) if slot else 0)],
        )
        for at in range(0, len(body) if content else 0, piece):
            data = body[at : at + piece]
            db.execute(
                "INSERT INTO pieces VALUES (NULL, ?, ?, 0, ?, ?)",
                [session, content, new_slot(data), len(data)],
            )


def _round_times(db: sqlite3.Connection) -> None:
    """Paging compares a session's time with that of a `datetime`, which has whole microseconds."""
    times = db.execute("SELECT updated_at, id FROM sessions").fetchall()
    db.executemany(
        "UPDATE sessions SET updated_at = ? WHERE id = ?",
        ((datetime.fromtimestamp(at, UTC).timestamp(), id) for at, id in times),
    )


def _freeing(table: str, column: str) -> tuple[str, str]:
    """The triggers that free a column's slot when its row goes, or names another."""
    free = f"INSERT INTO free_slots SELECT length(data), id FROM slots WHERE id = old.{column}"
    return (
        f"CREATE TRIGGER {table}_{column}_deleted AFTER DELETE ON {table} BEGIN {free}; END",
        f"""CREATE TRIGGER {table}_{column}_replaced AFTER UPDATE OF {column} ON {table}
            WHEN old.{column} IS NOT new.{column} BEGIN {free}; END""",
    )


Step = tuple[str | Callable[[sqlite3.Connection], None], ...]

# The part of format 2 that lets a turn outlive its process.
_DURABLE_TURNS: Step = (
    _round_times,
    "CREATE INDEX sessions_by_use ON sessions (updated_at, key)",
    # A turn's number can change while it waits, so its log and its inbox refer to its `place` here.
    """CREATE TABLE states (
        place INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL,
        turn INTEGER NOT NULL UNIQUE REFERENCES turns ON DELETE CASCADE,
        session INTEGER NOT NULL,
        state TEXT NOT NULL,  -- `_states` lists them
        owner TEXT,  -- the host that last claimed it, unless that gave it up
        fence INTEGER NOT NULL DEFAULT 0,
        submitted INTEGER NOT NULL DEFAULT 0,
        begun INTEGER NOT NULL DEFAULT 0,
        acted INTEGER NOT NULL DEFAULT 0,
        interrupted INTEGER NOT NULL DEFAULT 0,
        last_seq INTEGER NOT NULL DEFAULT 0,
        staged INTEGER NOT NULL DEFAULT 0,  -- 1 if it may have events past `last_seq`
        trimmed INTEGER NOT NULL DEFAULT 0,  -- 1 once its deltas are dropped
        idempotency TEXT,
        digest TEXT NOT NULL DEFAULT '',
        terms TEXT NOT NULL DEFAULT '',
        reason TEXT,
        spec INTEGER,  -- a slot
        progress INTEGER,  -- a slot
        ended_at REAL,
        usage TEXT  -- by model, as JSON
    )""",
    """INSERT INTO states (id, turn, session, state, begun, trimmed, ended_at, usage)
       SELECT turns.id, number, session, iif(result IS NULL, 'running', 'ended'), heard, 1,
              iif(result IS NULL, NULL, (
                  SELECT coalesce(max(time), updated_at) FROM entries WHERE turn = number
              )),
              iif(result IS NULL OR turns.model IS NULL, NULL,
                  json_object(turns.model, json(json_extract(result, '$.usage'))))
       FROM turns JOIN sessions ON sessions.id = session ORDER BY number""",
    "CREATE INDEX states_by_id ON states (id)",
    "CREATE INDEX unended ON states (session, place) WHERE state != 'ended'",
    "CREATE INDEX unparked ON states (place) WHERE state IN ('new', 'queued', 'running')",
    "CREATE INDEX owned ON states (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX untrimmed ON states (ended_at) WHERE ended_at IS NOT NULL AND NOT trimmed",
    "CREATE UNIQUE INDEX keyed ON states (session, idempotency) WHERE idempotency IS NOT NULL",
    """CREATE TABLE events (
        id INTEGER PRIMARY KEY,
        place INTEGER NOT NULL REFERENCES states ON DELETE CASCADE,
        seq INTEGER NOT NULL,  -- `_log` says what a row holds
        deltas INTEGER NOT NULL,
        slot INTEGER NOT NULL,
        size INTEGER NOT NULL  -- without the slot's padding
    )""",
    "CREATE INDEX events_of_turn ON events (place, seq)",
    """CREATE TABLE requests (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        place INTEGER NOT NULL REFERENCES states ON DELETE CASCADE,
        state TEXT NOT NULL DEFAULT 'open',  -- `_requests` lists them
        deferred INTEGER NOT NULL,
        secret INTEGER NOT NULL,
        body INTEGER,  -- a slot
        answer INTEGER  -- a slot
    )""",
    "CREATE INDEX requests_of_turn ON requests (place)",
    "CREATE INDEX untaken ON requests (number) WHERE state != 'closed'",
    """CREATE TABLE steers (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        place INTEGER NOT NULL REFERENCES states ON DELETE CASCADE,
        state TEXT NOT NULL,
        body INTEGER  -- a slot
    )""",
    "CREATE INDEX steers_of_turn ON steers (place)",
    "CREATE INDEX sent ON steers (id) WHERE state = 'sent'",
    *_freeing("states", "spec"),
    *_freeing("states", "progress"),
    *_freeing("events", "slot"),
    *_freeing("requests", "body"),
    *_freeing("requests", "answer"),
    *_freeing("steers", "body"),
)

# Step N turns format N into format N + 1. A released step never changes.
MIGRATIONS: list[Step] = [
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
    (
        "DROP TRIGGER unindex",
        # Turns now name their session by id, so that a delete has only its key to take away.
        """CREATE TABLE new_sessions (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            key TEXT UNIQUE,  -- NULL from a delete until the session's text is off the disk
            epoch INTEGER NOT NULL DEFAULT 0,  -- one more after each reset
            channel TEXT,
            chosen_model TEXT,
            model TEXT,
            runtime TEXT,
            turns INTEGER NOT NULL DEFAULT 0,
            last_turn INTEGER NOT NULL DEFAULT 0,
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            omissions TEXT  -- what models have refused of the conversation, as JSON
        )""",
        "INSERT INTO new_sessions SELECT rowid, *, NULL FROM sessions",
        """CREATE TABLE new_turns (
            number INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused, so a late write finds no row
            id TEXT NOT NULL,
            session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
            epoch INTEGER NOT NULL,
            model TEXT,
            runtime TEXT,
            status TEXT NOT NULL DEFAULT 'running',
            heard INTEGER NOT NULL DEFAULT 1,  -- 0 if it failed before any model could read it
            result TEXT
        )""",
        """INSERT INTO new_turns
           SELECT number, id, sessions.rowid, turns.epoch, turns.model, turns.runtime, status,
                  heard, result
           FROM turns JOIN sessions ON key = session""",
        """CREATE TABLE new_bindings (
            session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
            runtime TEXT NOT NULL,
            body TEXT NOT NULL,
            PRIMARY KEY (session, runtime)
        ) WITHOUT ROWID""",
        """INSERT INTO new_bindings SELECT sessions.rowid, bindings.runtime, body
           FROM bindings JOIN sessions ON key = session""",
        "DROP TABLE bindings",
        "DROP TABLE turns",
        "DROP TABLE sessions",
        "ALTER TABLE new_sessions RENAME TO sessions",
        "ALTER TABLE new_turns RENAME TO turns",
        "ALTER TABLE new_bindings RENAME TO bindings",
        "CREATE INDEX turns_of_session ON turns (session, epoch)",
        # `_slots` says why text is kept apart.
        "CREATE TABLE slots (id INTEGER PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TABLE free_slots (
            size INTEGER NOT NULL,
            slot INTEGER NOT NULL,
            PRIMARY KEY (size, slot)
        ) WITHOUT ROWID""",
        """CREATE TABLE new_entries (
            id INTEGER PRIMARY KEY,
            turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE,
            position INTEGER NOT NULL,
            time REAL NOT NULL,
            words INTEGER NOT NULL,  -- the slot of its search tokens
            body INTEGER,  -- the slot of its JSON, unless it is large
            content INTEGER,  -- the `content` of its pieces, if it is large
            size INTEGER NOT NULL,  -- the bytes in its own slots
            UNIQUE (turn, position)
        )""",
        """CREATE TABLE pieces (
            id INTEGER PRIMARY KEY,
            session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
            content INTEGER NOT NULL,
            part INTEGER NOT NULL,  -- 0 for the JSON, 1 for the text, then one for each attachment
            slot INTEGER NOT NULL,
            size INTEGER NOT NULL  -- without the slot's padding
        )""",
        "CREATE INDEX pieces_of_content ON pieces (session, content, part)",
        _move_words_to_slots,
        "DROP TABLE search",
        _move_bodies_to_slots,
        "DROP TABLE entries",
        "ALTER TABLE new_entries RENAME TO entries",
        # `_words.buckets` says what the index holds.
        """CREATE VIRTUAL TABLE search USING fts5(
            buckets, content = '', detail = none, columnsize = 0, tokenize = 'ascii'
        )""",
        """INSERT INTO search (rowid, buckets) SELECT entries.id, buckets(data)
           FROM entries CROSS JOIN slots ON slots.id = words ORDER BY entries.id""",
        """CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
            INSERT INTO search (rowid, buckets)
            SELECT new.id, buckets(data) FROM slots WHERE id = new.words;
        END""",
        """CREATE TRIGGER entry_deleted AFTER DELETE ON entries BEGIN
            INSERT INTO search (search, rowid, buckets)
            SELECT 'delete', old.id, buckets(data) FROM slots WHERE id = old.words;
            INSERT INTO free_slots
            SELECT length(data), id FROM slots WHERE id IN (old.words, old.body);
        END""",
        """CREATE TRIGGER entry_replaced AFTER UPDATE OF words ON entries BEGIN
            INSERT INTO search (search, rowid, buckets)
            SELECT 'delete', old.id, buckets(data) FROM slots WHERE id = old.words;
            INSERT INTO search (rowid, buckets)
            SELECT new.id, buckets(data) FROM slots WHERE id = new.words;
            INSERT INTO free_slots
            SELECT length(data), id FROM slots WHERE id IN (old.words, old.body);
        END""",
        """CREATE TRIGGER piece_deleted AFTER DELETE ON pieces BEGIN
            INSERT INTO free_slots SELECT length(data), id FROM slots WHERE id = old.slot;
        END""",
        """CREATE TRIGGER slot_freed AFTER INSERT ON free_slots BEGIN
            UPDATE slots SET data = zeroblob(new.size) WHERE id = new.slot;
        END""",
        # What harnesses have yet to erase, after a reset or a delete.
        """CREATE TABLE erasures (
            key TEXT NOT NULL,
            runtime TEXT NOT NULL,
            thread TEXT NOT NULL,  -- empty if there is no binding
            binding TEXT NOT NULL,
            PRIMARY KEY (key, runtime, thread)
        ) WITHOUT ROWID""",
        *_DURABLE_TURNS,
    ),
    (
        # The host that is filling a fork. The fork gets its key only when it is whole.
        "ALTER TABLE sessions ADD COLUMN builder TEXT",
        # After a fork or a rewind, and until the next turn begins: the last turn that was kept.
        "ALTER TABLE sessions ADD COLUMN branch_turn INTEGER",
        "ALTER TABLE sessions ADD COLUMN rewinds INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE turns ADD COLUMN undone INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE turns ADD COLUMN has_files INTEGER NOT NULL DEFAULT 0",
        # 1 for a fork's copy of a turn, which has the same id as the original, and no log.
        "ALTER TABLE states ADD COLUMN copied INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX with_files ON turns (session, epoch) WHERE has_files AND NOT undone",
        # The binding with which a turn completed, if its harness can branch from there.
        """CREATE TABLE turn_bindings (
            turn INTEGER PRIMARY KEY REFERENCES turns ON DELETE CASCADE,
            owner INTEGER NOT NULL,  -- the session that has the thread, which may be gone
            binding TEXT NOT NULL
        )""",
        # Threads that a session no longer uses. They are erased when it is reset or deleted.
        """CREATE TABLE left_threads (
            session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
            runtime TEXT NOT NULL,
            thread TEXT NOT NULL,
            binding TEXT NOT NULL,
            PRIMARY KEY (session, runtime, thread)
        ) WITHOUT ROWID""",
        # The hashes of the actions that a person has allowed for the rest of a session.
        """CREATE TABLE allowed (
            session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
            action TEXT NOT NULL,
            PRIMARY KEY (session, action)
        ) WITHOUT ROWID""",
    ),
    (
        # With `chosen_model`, these are a session's `Setup`.
        "ALTER TABLE sessions ADD COLUMN workspace TEXT",
        "ALTER TABLE sessions ADD COLUMN chosen_access TEXT",
        "ALTER TABLE sessions ADD COLUMN chosen_thinking TEXT",
    ),
]


def is_outdated(db: sqlite3.Connection, path: Path) -> bool:
    """Whether the database needs `migrate`. Raises `StorageError` if we cannot read it."""
    return bool(_steps_due(db, path))


def needs_rewriting(db: sqlite3.Connection) -> bool:
    """Whether `migrate` has to write the rows anew. The later steps only add to the schema."""
    return not _has_states(db)


def migrate(db: sqlite3.Connection, path: Path) -> None:
    """Bring the database to the newest format, in one transaction. Foreign keys must be off."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        for step in _steps_due(db, path):  # Another process may have been quicker.
            for change in step:
                if isinstance(change, str):
                    db.execute(change)
                else:
                    change(db)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def _steps_due(db: sqlite3.Connection, path: Path) -> list[Step]:
    found = _format_of(db, path)
    # Builds from between the releases wrote format 2 without these tables.
    return [*([_DURABLE_TURNS] if found == 2 and not _has_states(db) else []), *MIGRATIONS[found:]]


def _has_states(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'states'").fetchone())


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
