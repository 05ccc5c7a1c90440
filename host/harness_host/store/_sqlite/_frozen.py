"""Opening a store that no host is using, to read all of it while changing none of its files."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from harness_host._scratch import Scratch
from harness_host.store._sqlite._connection import require_room
from harness_host.store._sqlite._format import is_outdated, migrate
from harness_host.store._sqlite._lease import FileLock
from harness_host.store._sqlite._locks import DATABASE_IN_USE
from harness_host.store._words import buckets
from harness_protocol.errors import BusyError, StorageError


@contextmanager
def open_frozen(path: Path) -> Iterator[sqlite3.Connection]:
    """The database in the newest format. No host can open it or write to it during the block.

    Raises `BusyError` if it is in use, and `StorageError` if it cannot be read. This blocks.
    """
    real = path.resolve()  # SQLite puts its side files beside the real one.
    with ExitStack() as stack:
        try:
            _keep_hosts_out(real, path.parent / "locks", stack)
            db = stack.enter_context(closing(_connect(f"{real.as_uri()}?immutable=1")))
            log = Path(f"{real}-wal")
            # Reading a log that a killed host left, or upgrading the format, writes to the files.
            if (log.exists() and log.stat().st_size) or is_outdated(db, path):
                db = _upgraded_copy(path, [each for each in (real, log) if each.exists()], stack)
        except (OSError, sqlite3.Error) as error:
            raise unreadable(path, error) from None
        yield db


def unreadable(path: Path, error: Exception) -> StorageError:
    problem = error.strerror if isinstance(error, OSError) else error
    return StorageError(f"cannot read {path}: {problem}")


def _keep_hosts_out(path: Path, locks: Path, stack: ExitStack) -> None:
    folder = os.open(path.parent, os.O_RDONLY)
    stack.callback(os.close, folder)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)  # As in `Locks.writing`.
        with path.open("r+b") as file:  # Every open connection shares a lock on these bytes.
            start, length = DATABASE_IN_USE
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        if any(FileLock(str(lock)).is_held() for lock in locks.glob("*")):
            raise BlockingIOError
    except BlockingIOError:
        raise BusyError(
            f"another process is using {path}; stop every host, worker and chat that uses it, "
            "and try again"
        ) from None


def _upgraded_copy(path: Path, files: list[Path], stack: ExitStack) -> sqlite3.Connection:
    scratch = stack.enter_context(closing(Scratch(path.parent / "scratch")))
    size = sum(file.stat().st_size for file in files)
    require_room(scratch.path, size, f"make a working copy of {path}")
    for file in files:
        shutil.copyfile(file, scratch.path / file.name)
    db = stack.enter_context(closing(_connect((scratch.path / files[0].name).as_uri())))
    if is_outdated(db, path):
        require_room(scratch.path, 2 * size, f"upgrade a working copy of {path}")
        db.execute("PRAGMA synchronous = OFF")
        db.execute("PRAGMA trusted_schema = ON")
        db.create_function("buckets", 1, buckets, deterministic=True)
        migrate(db, path)
    return db


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
