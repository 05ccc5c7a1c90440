"""The steps of a copy: look, retire the source, and write the sessions.

Each session is written in one transaction, so a copy that is killed leaves whole sessions or none.
The source is retired before the first of them, and so stays as it is until a copy has finished.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import psycopg

from harness_host._chat_history import history_path, lines_of, note_lines
from harness_host.store._copy import _source, _target
from harness_host.store._copy._rows import SessionCopier
from harness_host.store._copy._source import SourceSession
from harness_host.store._interface import ERASE, WORK
from harness_host.store._node import node_id
from harness_host.store._postgres._connection import Connection
from harness_host.store._postgres._notifications import Notifications
from harness_host.store._postgres._server import Server
from harness_host.store._sqlite._erasing import erasures
from harness_host.store._sqlite._frozen import open_frozen, unreadable
from harness_host.store._sqlite._retired import Mark, mark_path, read_mark, retire
from harness_protocol import Entry
from harness_protocol.errors import InputError, StorageError

_MOST_NAMED = 10


class CopyReport(msgspec.Struct, kw_only=True, rename="camel"):
    """What a copy has done, or in a dry run would do.

    `sessions` were copied now, with their `turns`, of which `unended_turns` go on in the target.
    `already_copied` counts the sessions of earlier runs. `skipped` has the keys that were taken.
    """

    source: str
    target: str
    dry_run: bool
    sessions: int = 0
    turns: int = 0
    unended_turns: int = 0
    already_copied: int = 0
    skipped: list[str] = []

    def add(self, found: _target.Sorted) -> None:
        self.sessions += len(found.new)
        self.turns += sum(session.turns for session in found.new)
        self.unended_turns += sum(session.unended for session in found.new)
        self.already_copied += len(found.done)
        self.skipped += (session.key for session in found.taken)


def copy_store(
    state_dir: Path,
    url: str,
    *,
    lease_seconds: float,
    skip_existing: bool = False,
    dry_run: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> CopyReport:
    """Copy a state directory's SQLite store to a PostgreSQL database. This blocks.

    `on_progress` gets counts of sessions. Raises `BusyError` if a host is using the source,
    `InputError` if the target has one of its keys, and `StorageError` if either store fails.
    """
    path, server = state_dir / "sessions.db", Server(url, lease_seconds)
    if not path.is_file():
        raise InputError(f"there is no store {path}; set HARNESS_HOST_HOME to its directory")
    with open_frozen(path) as source, _plain_errors(path, server), closing(server.connect()) as db:
        copy = _Copy(path, source, server, db, skip_existing=skip_existing)
        plan, identity = copy.plan()
        return plan if dry_run else copy.run(identity, plan.sessions, on_progress)


class _Copy:
    def __init__(
        self,
        path: Path,
        source: sqlite3.Connection,
        server: Server,
        db: Connection,
        *,
        skip_existing: bool,
    ) -> None:
        self._path, self._state_dir, self._source = path, path.parent, source
        self._location, self._db, self._skip_existing = server.location, db, skip_existing
        self._wake_hosts = Notifications(server).statements([WORK, ERASE])

    def plan(self) -> tuple[CopyReport, bytes]:
        """What there is to do, and a hash of the whole source. This writes nothing."""
        report = CopyReport(source=str(self._path), target=self._location, dry_run=True)
        whole = hashlib.sha256(b"store")
        for batch in _source.batches_of(self._source):
            whole.update(b"".join(session.digest for session in batch))
            with _target.transaction(self._db):
                report.add(_target.sort_out(self._db, batch))
        with _target.transaction(self._db):
            has_begun = _target.recorded_id(self._db, whole.digest()) is not None
        if not has_begun and (mark := read_mark(self._state_dir)):
            raise InputError(
                f"{self._path} was copied to another database, {mark.target}, so its queued turns "
                f"could run twice; if that one is no longer in use, remove "
                f"{mark_path(self._state_dir)} and try again"
            )
        self._refuse_taken(report.skipped, "Nothing was copied")
        return report, whole.digest()

    def run(
        self, identity: bytes, total: int, on_progress: Callable[[int, int], None]
    ) -> CopyReport:
        report = CopyReport(source=str(self._path), target=self._location, dry_run=False)
        node = node_id(self._state_dir)
        with _target.transaction(self._db):
            offset = _target.reserve_ids(self._db, identity, _source.id_span(self._source))
        retire(self._state_dir, Mark(self._location))
        self._note_typed_lines()
        # An erasure is postponed by its session's binding, so such a one must come after that.
        self._copy_erasures(node, postponed=False)
        copier = SessionCopier(self._source, self._db, node, offset)
        for batch in _source.batches_of(self._source):
            report.add(self._copy_batch(copier, batch))
            on_progress(report.sessions, total)
        self._copy_erasures(node, postponed=True)
        retire(self._state_dir, Mark(self._location, skipped=len(report.skipped)))
        return report

    def _copy_batch(self, copier: SessionCopier, batch: Sequence[SourceSession]) -> _target.Sorted:
        while True:
            try:
                with _target.transaction(self._db):
                    found = _target.sort_out(self._db, batch)
                    self._refuse_taken([each.key for each in found.taken], "The copy has stopped")
                    if found.new:
                        copier.copy(found.new)
                        self._db.run(self._wake_hosts)
                return found
            except psycopg.errors.UniqueViolation as error:
                # A host, or another machine's copy, has just taken a key. The next look finds it.
                if error.diag.table_name != "sessions":
                    raise

    def _copy_erasures(self, node: str, *, postponed: bool) -> None:
        with _target.transaction(self._db):
            for erasure in erasures(self._source, None):
                if erasure.postponed == postponed:
                    _target.add_erasure(self._db, node, erasure)

    def _note_typed_lines(self) -> None:
        """Let a delete on another machine erase what was typed in a chat before the copy."""
        if (history := history_path(self._state_dir)).is_file():
            typed = lines_of([history.read_bytes().decode(errors="replace")])
            for key, body in _source.user_messages(self._source):
                if lines := typed & lines_of([msgspec.json.decode(body, type=Entry).text]):
                    note_lines(self._state_dir, key, lines)

    def _refuse_taken(self, keys: Sequence[str], outcome: str) -> None:
        if keys and not self._skip_existing:
            named = ", ".join(f"{key!r:.100}" for key in keys[:_MOST_NAMED])
            more = f" and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
            raise InputError(
                f"{self._location} already has another session under each of these keys: "
                f"{named}{more}. {outcome}. Pass --skip-existing to copy only the others, or "
                "free a key in either store with `sessions fork` and `sessions delete`"
            )


@contextmanager
def _plain_errors(path: Path, server: Server) -> Iterator[None]:
    try:
        yield
        return
    except psycopg.Error as error:
        failure = StorageError(server.explain(error))
    except (sqlite3.Error, msgspec.MsgspecError) as error:
        failure = unreadable(path, error)
    except OSError as error:
        failure = StorageError(f"cannot use {error.filename or path.parent}: {error.strerror}")
    raise failure  # Out here it does not hold on to psycopg's error, which has the password.
