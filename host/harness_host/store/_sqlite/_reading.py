"""The queries that only read.

Those whose answer has no bound read one page at a time. A long transaction would hold up the other
readers of its connection, and keep the log from being emptied.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import takewhile
from sqlite3 import Connection

import msgspec
from msgspec.structs import asdict, replace

from harness_host.store._budget import MOST_CHARACTERS_PER_TOKEN, HistoryQuery
from harness_host.store._json import decode_omissions
from harness_host.store._records import (
    History,
    SearchHit,
    SessionInfo,
    SessionState,
    StoredBinding,
    TranscriptEntry,
    files_of,
)
from harness_host.store._sqlite._content import Loader
from harness_host.store._sqlite._slots import data_in
from harness_host.store._sqlite._states import unended
from harness_host.store._turn_states import is_abandoned
from harness_host.store._words import buckets
from harness_protocol import Binding, Branch, Entry, ErrorInfo, Media, entry_text

_PAGE_SIZE = 2 << 20  # Of entries that are decoded.
_SCAN_SIZE = 16 << 20  # Of entries that are searched.
_BODY = data_in("body")
_FEW_ROWS = 10_000
# The prefix is given as bytes. A range can use the keys' index, and no UTF-8 has the byte FF.
PAST_PREFIX = "CAST(:prefix || x'ff' AS TEXT)"
HAS_PREFIX = f"key >= CAST(:prefix AS TEXT) AND key < {PAST_PREFIX}"


class TooLongError(Exception):
    """The history is more than a quick read may take."""


def session_state(db: Connection, key: str) -> SessionState:
    row = db.execute(
        """SELECT id, channel, chosen_model, runtime, turns, last_turn, omissions, EXISTS (
               SELECT 1 FROM states WHERE session = sessions.id AND state != 'ended' AND submitted
           ), EXISTS (
               SELECT 1 FROM turns INDEXED BY with_files
               WHERE session = sessions.id AND epoch = sessions.epoch AND has_files AND NOT undone
           ), (SELECT group_concat(action, ' ') FROM allowed WHERE session = sessions.id),
           branch_turn, model FROM sessions WHERE key = ?""",
        [key],
    ).fetchone()
    if row is None:
        return SessionState()
    id, channel, chosen_model, runtime, turns, last_turn, omitted, *rest = row
    has_submitted, has_files, allowed, branch_turn, model = rest
    rows = db.execute("SELECT runtime, body FROM bindings WHERE session = ?", [id])
    bindings = {runtime: msgspec.json.decode(body, type=StoredBinding) for runtime, body in rows}
    omissions = decode_omissions(omitted)
    stored = (channel, chosen_model, runtime, turns, last_turn, bindings, omissions)
    return SessionState(
        *stored,
        has_submitted=bool(has_submitted),
        has_files=bool(has_files),
        allowed=frozenset((allowed or "").split()),
        branches=_branches(db, branch_turn) if branch_turn else {},
        model=model,
    )


def _branches(db: Connection, turn: int) -> dict[str, Branch]:
    """A deleted session has no thread left, and its key may have passed to another."""
    rows = db.execute(
        """SELECT turns.runtime, key, binding FROM turn_bindings JOIN turns ON number = turn
           JOIN sessions ON sessions.id = owner WHERE turn = ? AND key IS NOT NULL""",
        [turn],
    )
    return {
        runtime: Branch(key, msgspec.json.decode(binding, type=Binding))
        for runtime, key, binding in rows
    }


def sessions(
    db: Connection, prefix: str, limit: int, after: tuple[datetime, str] | None
) -> list[SessionInfo]:
    at, last = (after[0].timestamp(), after[1]) if after else (math.inf, "")
    # A few sessions are found by their keys and then sorted. Many are met soon enough in any order.
    is_few = prefix and _is_few(db, f"SELECT 1 FROM sessions WHERE {HAS_PREFIX}", prefix)
    source = "sessions" if is_few else "sessions INDEXED BY sessions_by_use"
    time = "+updated_at" if is_few else "updated_at"  # The sign keeps its index from being used.
    rows = db.execute(
        f"""SELECT key, channel, model, runtime, turns, created_at, updated_at FROM {source}
            WHERE {HAS_PREFIX} AND ({time}, key) < (:at, :last)
            ORDER BY {time} DESC, key DESC LIMIT :limit""",
        {"prefix": prefix.encode(), "at": at, "last": last, "limit": limit},
    )
    return [
        SessionInfo(key, channel, model, runtime, turns, _date(created), _date(updated))
        for key, channel, model, runtime, turns, created, updated in rows
    ]


def _is_few(db: Connection, query: str, prefix: str) -> bool:
    one_more = db.execute(f"{query} LIMIT 1 OFFSET {_FEW_ROWS}", {"prefix": prefix.encode()})
    return not one_more.fetchall()


def history(db: Connection, query: HistoryQuery, quick: bool) -> History:
    """The newest entries between two turns that fit. A `quick` read may raise `TooLongError`."""
    loader = Loader(db, most_text=query.tokens * MOST_CHARACTERS_PER_TOKEN)
    rows = db.execute(
        f"""SELECT number, runtime, session, {_BODY}, content
           FROM turns JOIN entries ON turn = number
           WHERE (session, epoch) = (
               SELECT session, turns.epoch FROM turns JOIN sessions ON sessions.id = session
               WHERE number = :turn AND key IS NOT NULL
           ) AND number > :after AND number <= :turn AND (number < :turn OR position < :own)
             AND heard AND NOT undone
           ORDER BY number DESC, position DESC""",
        {"turn": query.turn, "own": query.own, "after": query.after},
    )

    def newest_first() -> Iterator[tuple[int, str, Entry]]:
        for number, runtime, session, body, content in rows:
            if quick and (content is not None or loader.size > _PAGE_SIZE):
                raise TooLongError
            yield number, runtime, loader.load(session, body, content)

    with closing(rows):
        return query.answer(newest_first())


def first_failure(db: Connection, turn: int, kind: str) -> int | None:
    """See `SessionStore.first_failure`."""
    rows = db.execute(
        """SELECT number, status, json_extract(result, '$.error.kind') FROM turns
           WHERE (session, epoch) = (SELECT session, epoch FROM turns WHERE number = :turn)
             AND number < :turn AND heard AND NOT undone
           ORDER BY number DESC""",
        {"turn": turn},
    )
    with closing(rows):
        unanswered = takewhile(lambda row: row[1] != "completed", rows)
        return min((number for number, _, failure in unanswered if failure == kind), default=None)


class FilePages:
    """Gathers the `files` of the messages before a turn, newest first, while they fit in `room`."""

    def __init__(self, turn: int, room: int) -> None:
        self._turn, self._room = turn, room
        self.files: list[Media] = []
        self._before = turn  # The number of the last turn that was read.

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        rows = db.execute(
            f"""SELECT number, session, {_BODY}, content
                FROM turns INDEXED BY with_files CROSS JOIN entries ON turn = number
                WHERE (session, epoch) = (SELECT session, epoch FROM turns WHERE number = ?)
                  AND number < ? AND has_files AND NOT undone AND heard AND position = 0
                ORDER BY number DESC""",
            [self._turn, self._before],
        )
        loader = Loader(db, most_text=0)
        with closing(rows):
            for self._before, *stored in rows:
                for file in files_of(loader.load(*stored)):
                    self._room -= len(file.data)
                    if self._room < 0:
                        return False
                    self.files.append(file)
                if loader.size > _PAGE_SIZE:
                    return True
        return False


class TranscriptPages:
    """Gathers a session's `entries`.

    `is_busy` says whether anyone holds the session, and `alive` gives the hosts that are alive.
    """

    def __init__(
        self,
        key: str,
        is_busy: Callable[[str], bool],
        alive: Callable[[], set[str]],
        *,
        archived: bool,
    ) -> None:
        self._key, self._is_busy, self._alive, self._archived = key, is_busy, alive, archived
        self.entries: list[TranscriptEntry] = []
        self._conversation = (0, 0, 0)  # The session's id, its epoch and its count of rewinds.
        self._after = (0, 0, 0)  # The epoch, turn and position of the last entry.

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        # We look before and after the snapshot, since a turn may have ended or begun in between.
        busy, alive = self._is_busy(self._key), self._alive()
        found = db.execute("SELECT id, epoch, rewinds FROM sessions WHERE key = ?", [self._key])
        session, epoch, _ = conversation = found.fetchone() or (0, 0, 0)
        busy, alive = busy or self._is_busy(self._key), alive | self._alive()
        turns = unended(db, self._key, sys.maxsize, alive.__contains__)
        abandoned = {turn.id for turn in turns if is_abandoned(turn, is_busy=busy)}
        if conversation != self._conversation:  # After a reset, rewind or delete, we start again.
            self._conversation, self.entries = conversation, []
            self._after = (0 if self._archived else epoch, 0, 0)
        rows = db.execute(
            f"""SELECT epoch, number, position, {_BODY}, content, turns.id, time, model, runtime,
                      status, json_extract(result, '$.error'), undone
               FROM turns JOIN entries ON turn = number
               WHERE session = ?1 AND (epoch, number) >= (?2, ?3)
                 AND (epoch, number, position) > (?2, ?3, ?4) AND (?5 OR NOT undone)
               ORDER BY epoch, number, position""",
            [session, *self._after, self._archived],
        )
        loader = Loader(db)
        for its_epoch, turn, position, body, content, *facts in rows:
            id, at, model, runtime, status, error, is_undone = facts
            entry = TranscriptEntry(
                **asdict(replace(loader.load(session, body, content), provider_data=None)),
                turn_id=id,
                time=_date(at),
                model=model,
                runtime=runtime,
                turn_status="interrupted" if id in abandoned else status,
                turn_error=error and msgspec.json.decode(error, type=ErrorInfo),
                archived=its_epoch < epoch or bool(is_undone),
            )
            self.entries.append(entry)
            self._after = (its_epoch, turn, position)
            if loader.size > _PAGE_SIZE:
                rows.close()
                return True
        return False


class SearchPages:
    """Gathers the `hits` that hold every phrase, from the newest back.

    The index suggests entries of all sessions. So if those with the prefix have few entries, each
    of these is checked instead, and the rest of the store costs nothing.
    """

    def __init__(self, phrases: Sequence[bytes], key: str | None, prefix: str, limit: int) -> None:
        self._phrases, self._key, self._prefix, self._limit = phrases, key, prefix, limit
        self._query = " ".join(f'"{bucket}"' for bucket in buckets(b"".join(phrases)).split())
        self.hits: list[SearchHit] = []
        self._before = sys.maxsize  # The id of the last entry that was checked.

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        own = f"""SELECT entries.id FROM sessions CROSS JOIN turns ON session = sessions.id
                  CROSS JOIN entries ON turn = number WHERE {HAS_PREFIX}"""
        if self._prefix and _is_few(db, own, self._prefix):
            source, id, where = "entries", "entries.id", f"entries.id IN ({own})"
        else:
            source = "search CROSS JOIN entries ON entries.id = search.rowid"
            id, where = "search.rowid", "search MATCH :query"
        phrases = {f"phrase{n}": phrase for n, phrase in enumerate(self._phrases)}
        holds_all = " AND ".join(f"instr(data, :{name})" for name in phrases)
        values = {"query": self._query, "before": self._before, "key": self._key}
        rows = db.execute(
            f"""SELECT entries.id, size, (SELECT {holds_all} FROM slots WHERE slots.id = words)
                FROM {source}
                     CROSS JOIN turns ON number = turn CROSS JOIN sessions ON sessions.id = session
                WHERE {where} AND {id} < :before AND key = coalesce(:key, key) AND {HAS_PREFIX}
                ORDER BY {id} DESC""",
            {**phrases, **values, "prefix": self._prefix.encode()},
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
        f"""SELECT session, {_BODY}, content, key, turns.id, time,
                   turns.epoch < sessions.epoch OR undone
            FROM entries JOIN turns ON number = turn JOIN sessions ON sessions.id = session
            WHERE entries.id = ?""",
        [id],
    ).fetchone()
    entry = loader.load(session, body, content)
    return SearchHit(key, turn_id, entry.role, entry_text(entry), _date(at), bool(old))


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
