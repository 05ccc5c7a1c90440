"""Erases threads from Codex's private home. A script, never imported by the host.

    python -I -S _scrub.py STATE_DIR erase THREAD_LIST...
    python -I -S _scrub.py STATE_DIR rewrite MAX_BYTES

It is a process of its own so that it can be killed at any moment, and so that the host holds no
SQLite lock on Codex's files, which a fork would copy and a stray `close` would drop.

Codex's own `thread/delete` would not do: older releases lack it, and it leaves the text in the
databases' files. Even after its rows are overwritten, scraps of them stay in the unused parts of
pages that Codex has rearranged. Only rewriting a database removes those, and that locks Codex out
for a time that grows with the database. So `erase` rewrites the small ones, and leaves a note in
`STATE_DIR/rewrite` for each of the others. `rewrite` does those, and gives up when a turn starts.
"""

import fcntl
import json
import os
import re
import shutil
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

SMALL_BYTES = 2 << 20
PATIENCE_SECONDS = 3.0
# Codex polls for a database's lock, so a pause must be long enough for it to get its turn.
WORK_SECONDS, PAUSE_SECONDS = 0.01, 0.03

GIVEN = "(SELECT value FROM json_each(?))"
FAMILY = f"""
    WITH RECURSIVE family (id) AS (
        SELECT * FROM {GIVEN}
        UNION SELECT child_thread_id FROM thread_spawn_edges JOIN family ON parent_thread_id = id
    ) SELECT id, rollout_path FROM family LEFT JOIN threads USING (id)"""
# Other tables refer to `threads`, so it comes last.
THREAD_COLUMNS = """
    SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND (
        c.name IN ('thread_id', 'child_thread_id', 'rollout')
        OR (t.name, c.name) = ('threads', 'id')
    ) ORDER BY t.name = 'threads'"""
# Older releases log whole requests, some under no thread, and seconds after the turn has ended.
# No setting turns that log off.
STOP_LOGGING = """
    CREATE TRIGGER IF NOT EXISTS harness_host_keeps_no_log BEFORE INSERT ON logs
    BEGIN SELECT RAISE(IGNORE); END;
    PRAGMA secure_delete = OFF;  -- The empty database is small, so it is about to be rewritten.
    DELETE FROM logs;"""

Threads = dict[str, str | None]
"""The path of each thread's rollout file, if Codex has noted it, by the thread's id."""


def erase(state_dir: Path, lists: list[Path]) -> None:
    """Erase the listed threads. A list is removed last, so a later run can finish its work."""
    home, deadline = state_dir / "home", time.monotonic() + PATIENCE_SECONDS
    while True:
        families = {path: find_family(home, path) for path in lists if path.exists()}
        loaded = [path for path, family in families.items() if is_loaded(home, family)]
        if not loaded or time.monotonic() > deadline:
            break
        time.sleep(PAUSE_SECONDS)
    if threads := {id: path for family in families.values() for id, path in family.items()}:
        remove_files(home, threads)
        for path in home.glob("*.sqlite"):
            scrub_database(state_dir, path, threads)
    for path in families.keys() - loaded:
        path.unlink(missing_ok=True)
    if loaded:
        sys.exit("a Codex process still has one of them loaded")


def find_family(home: Path, thread_list: Path) -> Threads:
    """The listed threads and their subagents, which join the list before their rows are gone."""
    listed = thread_list.read_text("utf-8").split()
    family: Threads = dict.fromkeys(listed)
    for path in home.glob("state_*.sqlite"):
        with connect(path) as db:
            if ("thread_spawn_edges", "child_thread_id") in db.execute(THREAD_COLUMNS).fetchall():
                family.update(db.execute(FAMILY, [json.dumps(list(family))]))
    with thread_list.open("a", encoding="utf-8") as file:
        file.writelines(f"{id}\n" for id in family.keys() - listed)
    return family


def is_loaded(home: Path, ids: Iterable[str]) -> bool:
    """Whether Codex may still write one of these threads. It unloads them in the background."""
    return any(is_locked(home / "thread-writer-locks" / f"{id}.lock") for id in ids)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def remove_files(home: Path, threads: Threads) -> None:
    """Remove the rollouts, and whatever else is named for a thread, such as its images."""
    # Only the end of a noted path counts, since the state directory may have been moved or copied.
    days = {Path(*Path(path).parts[-4:-1]) for path in threads.values() if path}
    found = [*home.glob("*/*"), *(p for day in days for p in (home / "sessions" / day).glob("*"))]
    rollouts = " ".join(path.name for path in found if path.name.startswith("rollout-"))
    if not all(id in rollouts for id in threads):
        found += home.glob("sessions/**/rollout-*")
    # Only a whole id may match. A list may hold the start of one, which other threads share.
    named = re.compile(rf"(?<![0-9a-z])({'|'.join(map(re.escape, threads))})(?![0-9a-z-])")
    for path in found:
        if named.search(path.name):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def scrub_database(state_dir: Path, path: Path, threads: Threads) -> None:
    old_notes = notes_on(state_dir, path)
    with connect(path) as db:
        for table, column in db.execute(THREAD_COLUMNS).fetchall():
            if table == "logs":
                db.executescript(STOP_LOGGING)
            else:
                in_slices(db, partial(delete_some, db, table, column, json.dumps(list(threads))))
        if used_bytes(db) <= SMALL_BYTES:
            db.execute("VACUUM")
        else:
            in_slices(db, partial(drop_a_free_page, db))
            # Each note has a new name, so a rewrite that began earlier cannot remove it.
            (state_dir / "rewrite").mkdir(0o700, exist_ok=True)
            (state_dir / "rewrite" / f"{path.name}.{os.urandom(8).hex()}").touch(0o600)
        empty_wal(db)
    remove_notes(old_notes)


def rewrite(state_dir: Path, max_bytes: float) -> None:
    """Rewrite the databases that have a note, and hold at most `max_bytes`."""
    in_the_way = threading.Event()
    threading.Thread(target=give_way, args=(state_dir, in_the_way), daemon=True).start()
    for name in {note.stem for note in state_dir.glob("rewrite/*")}:
        notes = notes_on(state_dir, path := state_dir / "home" / name)
        if path.exists():
            with connect(path) as db:
                if used_bytes(db) > max_bytes or is_locked(state_dir / "in-use"):
                    continue
                # Copying the new pages from the WAL locks nobody out, so it is a step of its own.
                db.execute("PRAGMA wal_autocheckpoint = 0")
                in_the_way.set()
                db.execute("VACUUM")
                in_the_way.clear()
                empty_wal(db)
        remove_notes(notes)


def give_way(state_dir: Path, in_the_way: threading.Event) -> None:
    """Exit as soon as a turn starts. SQLite cannot interrupt the second half of a VACUUM."""
    while in_the_way.wait() and not is_locked(state_dir / "in-use"):
        time.sleep(WORK_SECONDS)
    os._exit(0)


def notes_on(state_dir: Path, database: Path) -> list[Path]:
    return list(state_dir.glob(f"rewrite/{database.name}.*"))


def remove_notes(notes: list[Path]) -> None:
    for note in notes:
        note.unlink(missing_ok=True)


@contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, PATIENCE_SECONDS, isolation_level=None)) as db:
            for setting in ("secure_delete = ON", "foreign_keys = ON", "synchronous = NORMAL"):
                db.execute(f"PRAGMA {setting}")
            yield db
    except sqlite3.Error as error:
        sys.exit(f"{path.name}: {error}")


def in_slices(db: sqlite3.Connection, step: Callable[[], bool]) -> None:
    """Repeat `step` until it returns False, holding the write lock only for moments."""
    while True:
        db.execute("BEGIN IMMEDIATE")
        deadline = time.monotonic() + WORK_SECONDS
        while (more := step()) and time.monotonic() < deadline:
            pass
        db.execute("COMMIT")
        if not more:
            return
        time.sleep(PAUSE_SECONDS)


def delete_some(db: sqlite3.Connection, table: str, column: str, ids: str) -> bool:
    some = f'SELECT rowid FROM "{table}" WHERE "{column}" IN {GIVEN} LIMIT 4'
    return db.execute(f'DELETE FROM "{table}" WHERE rowid IN ({some})', [ids]).rowcount > 0


def drop_a_free_page(db: sqlite3.Connection) -> bool:
    """Free pages hold the old versions of the rows that Codex has updated."""
    before = pragma(db, "freelist_count")
    db.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return pragma(db, "freelist_count") < before


def empty_wal(db: sqlite3.Connection) -> None:
    """Truncating locks writers out while it copies or waits, so it is left little of either."""
    db.execute(f"PRAGMA busy_timeout = {WORK_SECONDS * 1000:.0f}")
    pragma(db, "wal_checkpoint(PASSIVE)")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while pragma(db, "wal_checkpoint(TRUNCATE)"):
        if time.monotonic() > deadline:
            raise sqlite3.OperationalError("another program keeps reading it")
        time.sleep(PAUSE_SECONDS)
        pragma(db, "wal_checkpoint(PASSIVE)")


def used_bytes(db: sqlite3.Connection) -> int:
    return (pragma(db, "page_count") - pragma(db, "freelist_count")) * pragma(db, "page_size")


def pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])


def main() -> None:
    state_dir, job, *arguments = sys.argv[1:]
    try:
        if job == "erase":
            erase(Path(state_dir), [Path(state_dir, "threads", name) for name in arguments])
        else:
            rewrite(Path(state_dir), float(arguments[0]))
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
