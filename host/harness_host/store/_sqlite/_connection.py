"""One SQLite connection and its locks, for use in a thread. Nothing here waits for a lock."""

import math
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from harness_host.store._sqlite._format import is_outdated, migrate, needs_rewriting
from harness_host.store._sqlite._lease import FileLock
from harness_host.store._sqlite._locks import Locks, UpkeepError, inode_of
from harness_host.store._sqlite._retired import refuse_if_retired
from harness_host.store._words import buckets
from harness_protocol.errors import StorageError

_LOG_BYTES = 16 << 20


class Connection:
    """Opens the database, creating or upgrading it. One that we cannot read is left untouched.

    `inode` is that of the file which an earlier connection used, or 0.
    """

    def __init__(self, path: Path, inode: int) -> None:
        self._path, self._state_dir = path, path.parent
        if inode and inode_of(path) != inode:
            raise _replaced(path)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._upgrading = FileLock(f"{path}-upgrade")  # Tells others why they wait so long.
        with ExitStack() as undo:
            self._locks = undo.enter_context(closing(Locks(str(path))))
            try:
                # Until our own locks are in place, nobody may write, open or close.
                with self._locks.writing():
                    if not self._locks.is_in_wal_mode():
                        self._switch_to_wal()
                    self._locks.hold_database()
                    self.db = undo.enter_context(closing(self._open()))
                    self._set_up()
            except BlockingIOError:
                if self._upgrading.is_held():
                    raise UpkeepError from None
                raise
            self.inode = inode_of(path)
            undo.pop_all()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        self._check_files()
        with self._locks.reading(), self.db:
            self.db.execute("BEGIN")
            yield self.db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._locks.writing(), self.db:
            self._check_files()
            refuse_if_retired(self._state_dir)
            self.db.execute("BEGIN IMMEDIATE")
            yield self.db

    def empty_log(self) -> None:
        with self._locks.writing():
            self._check_files()
            if self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
                raise BlockingIOError

    def close(self) -> None:
        with closing(self._locks), closing(self.db), suppress(OSError), self._locks.writing():
            self._locks.let_go()
            self.db.close()

    def _open(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)

    def _switch_to_wal(self) -> None:
        with closing(self._open()) as db:
            is_outdated(db, self._path)  # This refuses a file that is not ours to change.
            if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise StorageError(f"{self._path} cannot have a log; keep it on a local disk")

    def _set_up(self) -> None:
        outdated = is_outdated(self.db, self._path)
        self._locks.hold_log()
        self.db.create_function("buckets", 1, buckets, deterministic=True)
        self.db.execute("PRAGMA trusted_schema = ON")  # The triggers call that function.
        self.db.execute("PRAGMA synchronous = FULL")
        self.db.execute("PRAGMA secure_delete = ON")
        if outdated and needs_rewriting(self.db):
            # The new tables go to the log, and from there to the file, which keeps the old pages.
            require_room(self._path, 2 * self._path.stat().st_size, "upgrade its format")
        if outdated:
            if not self._upgrading.acquire_nowait():
                raise BlockingIOError
            try:
                migrate(self.db, self._path)
            finally:
                self._upgrading.release()
        self.db.execute("PRAGMA foreign_keys = ON")
        # After a migration or a long read, the log would otherwise keep its size.
        self.db.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")

    def _check_files(self) -> None:
        """SQLite would go on writing to an unlinked file, and all of that would be lost."""
        if inode_of(self._path) != self.inode:
            raise _replaced(self._path)
        if side_file := self._locks.replaced_file():
            raise _replaced(side_file)


def require_room(path: Path, size: int, purpose: str) -> None:
    """Raise `StorageError` unless the database's disk has `size` bytes free."""
    with suppress(OSError):  # The write itself will report that.
        if shutil.disk_usage(path).free < size:
            raise StorageError(
                f"cannot use {path}: its disk is too full to {purpose}, which needs "
                f"{math.ceil(size / 2**20)} MiB; free some disk space, and try again"
            )


def _replaced(path: str | Path) -> StorageError:
    return StorageError(f"{path} was removed or replaced while in use; restart the host")
