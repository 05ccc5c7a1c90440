"""The queries that only read.

Those whose answer has no bound read one page at a time. A long transaction would hold up the other
readers of its connection, and keep the log from being emptied.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import takewhile
from sqlite3 import Connection

import msgspec
from msgspec.structs import asdict, replace

from harness_host.store._budget import fit, without
from harness_host.store._content import Loader
from harness_host.store._records import (
    History,
    Omission,
    SearchHit,
    SessionInfo,
    SessionState,
    StoredBinding,
    TranscriptEntry,
)
from harness_host.store._words import buckets
from harness_protocol import Entry, ErrorInfo, entry_text

_PAGE_SIZE = 2 << 20  # Of entries that are decoded.
_SCAN_SIZE = 16 << 20  # Of entries that are searched.
_MOST_CHARACTERS_PER_TOKEN = 4
_BODY = "(SELECT data FROM slots WHERE slots.id = body)"


class TooLongError(Exception):
    """The history is more than a quick read may take."""


def session_state(db: Connection, key: str) -> SessionState:
    row = db.execute(
        """SELECT id, channel, chosen_model, runtime, turns, last_turn, omissions
           FROM sessions WHERE key = ?""",
        [key],
    ).fetchone()
    if row is None:
        return SessionState()
    id, channel, chosen_model, runtime, turns, last_turn, omitted = row
    rows = db.execute("SELECT runtime, body FROM bindings WHERE session = ?", [id])
    bindings = {runtime: msgspec.json.decode(body, type=StoredBinding) for runtime, body in rows}
    omissions = msgspec.json.decode(omitted, type=tuple[Omission, ...]) if omitted else ()
    return SessionState(channel, chosen_model, runtime, turns, last_turn, bindings, omissions)


def sessions(db: Connection) -> list[SessionInfo]:
    rows = db.execute(
        """SELECT key, channel, model, runtime, turns, created_at, updated_at
           FROM sessions WHERE key IS NOT NULL ORDER BY updated_at DESC"""
    )
    return [
        SessionInfo(key, channel, model, runtime, turns, _date(created), _date(updated))
        for key, channel, model, runtime, turns, created, updated in rows
    ]


def history(
    db: Connection,
    turn: int,
    after: int,
    tokens: int,
    summaries_of: str | None,
    omissions: Sequence[Omission],
    data_of: str | None,
    quick: bool,
) -> History:
    """The newest entries between two turns that fit. A `quick` read may raise `TooLongError`."""
    loader = Loader(db, most_text=tokens * _MOST_CHARACTERS_PER_TOKEN)
    rows = db.execute(
        f"""SELECT number, runtime, session, {_BODY}, content
           FROM turns JOIN entries ON turn = number
           WHERE (session, epoch) = (
               SELECT session, turns.epoch FROM turns JOIN sessions ON sessions.id = session
               WHERE number = :turn AND key IS NOT NULL
           ) AND number > :after AND number < :turn AND heard
           ORDER BY number DESC, position DESC""",
        {"turn": turn, "after": after},
    )

    omitted: set[Omission] = set()

    def newest_first() -> Iterator[tuple[int, str, Entry]]:
        for number, runtime, session, body, content in rows:
            if quick and (content is not None or loader.size > _PAGE_SIZE):
                raise TooLongError
            entry = loader.load(session, body, content)
            if entry.provider_data and runtime != data_of:
                entry = replace(entry, provider_data=None)
            for omission in omissions:
                if omission.first <= number <= omission.last:
                    whole, entry = entry, without(entry, text=omission.text)
                    if entry is not whole:
                        omitted.add(omission)
            yield number, runtime, entry

    try:
        found = fit(newest_first(), tokens, summaries_of=summaries_of)
    finally:
        rows.close()
    return replace(found, omitted=frozenset(omitted))


def first_failure(db: Connection, turn: int, kind: str) -> int | None:
    """See `Store.first_failure`."""
    rows = db.execute(
        """SELECT number, status, json_extract(result, '$.error.kind') FROM turns
           WHERE (session, epoch) = (SELECT session, epoch FROM turns WHERE number = :turn)
             AND number < :turn AND heard
           ORDER BY number DESC""",
        {"turn": turn},
    )
    with closing(rows):
        unanswered = takewhile(lambda row: row[1] != "completed", rows)
        return min((number for number, _, failure in unanswered if failure == kind), default=None)


class TranscriptPages:
    """Gathers a session's `entries`. `is_busy` says whether anyone holds the session."""

    def __init__(self, key: str, is_busy: Callable[[str], bool], *, archived: bool) -> None:
        self._key, self._is_busy, self._archived = key, is_busy, archived
        self.entries: list[TranscriptEntry] = []
        self._conversation = (0, 0)  # The session's id and epoch.
        self._after = (0, 0, 0)  # The epoch, turn and position of the last entry.

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        busy = self._is_busy(self._key)  # Before the snapshot, in which the turn may have ended.
        found = db.execute("SELECT id, epoch, last_turn FROM sessions WHERE key = ?", [self._key])
        session, epoch, last_turn = found.fetchone() or (0, 0, 0)
        if (session, epoch) != self._conversation:  # After a reset or a delete, we start again.
            self._conversation, self.entries = (session, epoch), []
            self._after = (0 if self._archived else epoch, 0, 0)
        rows = db.execute(
            f"""SELECT epoch, number, position, {_BODY}, content, turns.id, time, model, runtime,
                      status, json_extract(result, '$.error')
               FROM turns JOIN entries ON turn = number
               WHERE session = ?1 AND (epoch, number) >= (?2, ?3)
                 AND (epoch, number, position) > (?2, ?3, ?4)
               ORDER BY epoch, number, position""",
            [session, *self._after],
        )
        loader = Loader(db)
        for its_epoch, turn, position, body, content, id, at, model, runtime, status, error in rows:
            may_be_alive = busy and 0 < last_turn <= turn
            entry = TranscriptEntry(
                **asdict(replace(loader.load(session, body, content), provider_data=None)),
                turn_id=id,
                time=_date(at),
                model=model,
                runtime=runtime,
                turn_status="interrupted" if status == "running" and not may_be_alive else status,
                turn_error=error and msgspec.json.decode(error, type=ErrorInfo),
                archived=its_epoch < epoch,
            )
            self.entries.append(entry)
            self._after = (its_epoch, turn, position)
            if loader.size > _PAGE_SIZE:
                rows.close()
                return True
        return False


class SearchPages:
    """Gathers the `hits` that hold every phrase, from the newest back."""

    def __init__(self, phrases: Sequence[bytes], key: str | None, limit: int) -> None:
        self._phrases, self._key, self._limit = phrases, key, limit
        self._query = " ".join(f'"{bucket}"' for bucket in buckets(b"".join(phrases)).split())
        self.hits: list[SearchHit] = []
        self._before = sys.maxsize  # The id of the last entry that was checked.

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        holds_all = " AND ".join(["instr(data, ?)"] * len(self._phrases))
        rows = db.execute(
            f"""SELECT entries.id, size, (SELECT {holds_all} FROM slots WHERE slots.id = words)
                FROM search CROSS JOIN entries ON entries.id = search.rowid
                     CROSS JOIN turns ON number = turn CROSS JOIN sessions ON sessions.id = session
                WHERE search MATCH ? AND search.rowid < ? AND key = coalesce(?, key)
                ORDER BY search.rowid DESC""",
            [*self._phrases, self._query, self._before, self._key],
        )
        loader, checked = Loader(db), 0
        with closing(rows):
            for self._before, size, is_hit in rows:
                if is_hit:
                    self.hits.append(_hit(db, self._before, loader))
                if len(self.hits) == self._limit:
                    break
                if (checked := checked + size) > _SCAN_SIZE or loader.size > _PAGE_SIZE:
                    return True
        return False


def _hit(db: Connection, id: int, loader: Loader) -> SearchHit:
    session, body, content, key, turn_id, at, old = db.execute(
        f"""SELECT session, {_BODY}, content, key, turns.id, time, turns.epoch < sessions.epoch
            FROM entries JOIN turns ON number = turn JOIN sessions ON sessions.id = session
            WHERE entries.id = ?""",
        [id],
    ).fetchone()
    entry = loader.load(session, body, content)
    return SearchHit(key, turn_id, entry.role, entry_text(entry), _date(at), bool(old))


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
