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

from harness_host.store._budget import fit, without
from harness_host.store._records import (
    History,
    Omission,
    SearchHit,
    SessionInfo,
    SessionState,
    StoredBinding,
    TranscriptEntry,
)
from harness_host.store._sqlite._content import Loader
from harness_host.store._sqlite._slots import data_in
from harness_host.store._words import buckets
from harness_protocol import Entry, ErrorInfo, TokenUsage, entry_text

_PAGE_SIZE = 2 << 20  # Of entries that are decoded.
_SCAN_SIZE = 16 << 20  # Of entries that are searched.
_MOST_CHARACTERS_PER_TOKEN = 4
_USAGE_ROWS = 2000
_BODY = data_in("body")
_HAS_PREFIX = "substr(CAST(key AS BLOB), 1, length(:prefix)) = :prefix"  # A key may hold a NUL.

_decode_usage = msgspec.json.Decoder(dict[str, TokenUsage]).decode


class TooLongError(Exception):
    """The history is more than a quick read may take."""


def session_state(db: Connection, key: str) -> SessionState:
    row = db.execute(
        """SELECT id, channel, chosen_model, runtime, turns, last_turn, omissions, EXISTS (
               SELECT 1 FROM states WHERE session = sessions.id AND state != 'ended' AND submitted
           ) FROM sessions WHERE key = ?""",
        [key],
    ).fetchone()
    if row is None:
        return SessionState()
    id, channel, chosen_model, runtime, turns, last_turn, omitted, has_submitted = row
    rows = db.execute("SELECT runtime, body FROM bindings WHERE session = ?", [id])
    bindings = {runtime: msgspec.json.decode(body, type=StoredBinding) for runtime, body in rows}
    omissions = msgspec.json.decode(omitted, type=tuple[Omission, ...]) if omitted else ()
    stored = (channel, chosen_model, runtime, turns, last_turn, bindings, omissions)
    return SessionState(*stored, has_submitted=bool(has_submitted))


def sessions(
    db: Connection, prefix: str, limit: int, after: tuple[datetime, str] | None
) -> list[SessionInfo]:
    at, last = (after[0].timestamp(), after[1]) if after else (math.inf, "")
    rows = db.execute(
        f"""SELECT key, channel, model, runtime, turns, created_at, updated_at FROM sessions
            WHERE {_HAS_PREFIX} AND (updated_at, key) < (:at, :last)
            ORDER BY updated_at DESC, key DESC LIMIT :limit""",
        {"prefix": prefix.encode(), "at": at, "last": last, "limit": limit},
    )
    return [
        SessionInfo(key, channel, model, runtime, turns, _date(created), _date(updated))
        for key, channel, model, runtime, turns, created, updated in rows
    ]


def history(
    db: Connection,
    turn: int,
    own: int,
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
           ) AND number > :after AND number <= :turn AND (number < :turn OR position < :own)
             AND heard
           ORDER BY number DESC, position DESC""",
        {"turn": turn, "own": own, "after": after},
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
    """See `SessionStore.first_failure`."""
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
        self._conversation = (0, 0)  # The session's id and epoch.
        self._after = (0, 0, 0)  # The epoch, turn and position of the last entry.

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        # We look before and after the snapshot, since a turn may have ended or begun in between.
        busy, alive = self._is_busy(self._key), self._alive()
        found = db.execute("SELECT id, epoch FROM sessions WHERE key = ?", [self._key])
        session, epoch = found.fetchone() or (0, 0)
        unended = db.execute(
            """SELECT turn, submitted, owner, state FROM states
               WHERE session = ? AND state != 'ended'""",
            [session],
        ).fetchall()
        busy, alive = busy or self._is_busy(self._key), alive | self._alive()
        living = {
            turn
            for turn, is_submitted, owner, state in unended
            if is_submitted or (owner in alive and (busy or state != "running"))
        }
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
            entry = TranscriptEntry(
                **asdict(replace(loader.load(session, body, content), provider_data=None)),
                turn_id=id,
                time=_date(at),
                model=model,
                runtime=runtime,
                turn_status="interrupted" if status == "running" and turn not in living else status,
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


class UsagePages:
    """Adds up what the turns of the sessions with a prefix have used, in `by_model`."""

    def __init__(self, prefix: str, since: datetime | None) -> None:
        self._values = {"prefix": prefix.encode(), "since": since.timestamp() if since else 0}
        self.by_model: dict[str, TokenUsage] = {}
        self._after = 0  # The place of the last turn that was looked at.

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        rows = db.execute(
            f"""SELECT place, iif(ended_at >= :since AND {_HAS_PREFIX}, usage, NULL)
                FROM states CROSS JOIN sessions ON sessions.id = session
                WHERE place > :after ORDER BY place LIMIT {_USAGE_ROWS}""",
            self._values | {"after": self._after},
        ).fetchall()
        for self._after, usage in rows:
            for model, used in _decode_usage(usage or "{}").items():
                self.by_model[model] = self.by_model.get(model, TokenUsage()).plus(used)
        return len(rows) == _USAGE_ROWS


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
