"""The rows of some SQLite sessions, as those of PostgreSQL's tables."""

import sqlite3
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from harness_host.store._copy._source import SourceSession, origin_of
from harness_host.store._copy._target import draw, load, record, recorded_id
from harness_host.store._going_back import Source
from harness_host.store._postgres._buckets import buckets
from harness_host.store._postgres._connection import Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._records import Omission, StoredBinding
from harness_host.store._sqlite._slots import data_in

Row = dict[str, Any]

_OURS = "IN (SELECT value FROM json_each(:sessions))"
_TURNS = f"""(SELECT place, number, turns.session FROM turns CROSS JOIN states ON turn = number
              WHERE turns.session {_OURS})"""


class Numbering:
    """The new numbers of one session's turns, which keep their order."""

    def __init__(self, old: list[int], new: Sequence[int]) -> None:
        self._old, self._new = old, [0, *new]

    def __getitem__(self, number: int) -> int:
        """The new number of a turn, or if that is gone, of the turn before it. 0 stays 0."""
        return self._new[bisect_right(self._old, number)]

    def omissions(self, stored: Sequence[Omission]) -> Iterator[Omission]:
        return Source("", 0, self._old, stored).omissions_of(self._new[1:])


class SessionCopier:
    """Writes whole sessions inside its caller's transaction, as the sessions of `node`.

    `offset` is added to the ids of their entries, turns and requests.
    """

    def __init__(
        self, source: sqlite3.Connection, target: Connection, node: str, offset: int
    ) -> None:
        self._source, self._target, self._node, self._offset = source, target, node, offset
        self._ids: Mapping[int, int] = {}
        self._numbers: Mapping[int, Numbering] = {}

    def copy(self, sessions: Sequence[SourceSession]) -> None:
        ids = draw(self._target, "sessions_id_seq", len(sessions))
        self._ids = {session.id: id for session, id in zip(sessions, ids, strict=True)}
        self._numbers = self._number(sessions)
        record(self._target, list(zip(sessions, ids, strict=True)))
        for table, rows in (
            ("sessions", self._sessions()),
            ("turns", self._turns(self._thread_owners())),
            ("entries", self._entries()),
            ("pieces", self._pieces()),
            ("events", self._events()),
            ("requests", self._requests()),
            ("steers", self._steers()),
            ("visits", self._visits()),
            ("bindings", self._bindings()),
            ("left_threads", self._left_threads()),
        ):
            load(self._target, table, rows)

    def _select(self, query: str) -> Iterator[Row]:
        values = {"sessions": str(list(self._ids)), "offset": self._offset, "node": self._node}
        rows = self._source.execute(query, values)
        names = [name for name, *_ in rows.description]
        return (dict(zip(names, row, strict=True)) for row in rows)

    def _number(self, sessions: Sequence[SourceSession]) -> dict[int, Numbering]:
        drawn = iter(draw(self._target, "turn_numbers", sum(each.turns for each in sessions)))
        numbers = {}
        for session in sessions:
            query = "SELECT number FROM turns WHERE session = ? ORDER BY number"
            old = [number for (number,) in self._source.execute(query, [session.id])]
            numbers[session.id] = Numbering(old, [next(drawn) for _ in old])
        return numbers

    def _thread_owners(self) -> dict[int, int | None]:
        """The copy of each session that has a thread from which one of ours can branch.

        A fork is younger than its source, so by now that has been copied if it is going to be.
        """
        rows = self._select(
            f"""SELECT DISTINCT sessions.id, key, created_at FROM turns
                CROSS JOIN turn_bindings ON turn = number CROSS JOIN sessions ON sessions.id = owner
                WHERE session {_OURS} AND key IS NOT NULL"""
        )
        return {
            row["id"]: self._ids.get(row["id"])
            or recorded_id(self._target, origin_of(row["key"], row["created_at"]))
            for row in rows
        }

    def _sessions(self) -> Iterator[Row]:
        for row in self._select(
            f"""SELECT id, key, epoch, rewinds, channel, chosen_model, model, runtime, turns,
                       last_turn, branch_turn, omissions, created_at, updated_at, workspace,
                       chosen_access, chosen_thinking, iif(last_turn, :node, NULL) AS node,
                       (SELECT group_concat(action, ' ') FROM allowed WHERE session = id) AS allowed
                FROM sessions WHERE id {_OURS}"""
        ):
            numbers = self._numbers[row["id"]]
            omissions = msgspec.json.decode(row["omissions"] or "[]", type=list[Omission])
            yield row | {
                "id": self._ids[row["id"]],
                "key_hash": hashed(row["key"]),
                "last_turn": numbers[row["last_turn"]],
                "branch_turn": row["branch_turn"] and numbers[row["branch_turn"]],
                "omissions": msgspec.json.encode(list(numbers.omissions(omissions))),
                "allowed": (row["allowed"] or "").split(),
                "created_at": _date(row["created_at"]),
                "updated_at": _date(row["updated_at"]),
            }

    def _turns(self, owners: Mapping[int, int | None]) -> Iterator[Row]:
        """A turn has no owner in the copy, since no host was using the store."""
        for row in self._select(
            f"""SELECT place + :offset AS place, number, turns.id, turns.session, epoch, state,
                       fence, iif(begun, :node, NULL) AS node, model, runtime, submitted, begun,
                       heard, acted, interrupted, undone, has_files, copied, last_seq, trimmed,
                       idempotency, digest, terms, reason, status, ended_at,
                       {data_in("spec")} AS spec, {data_in("progress")} AS progress,
                       coalesce(json_extract(result, '$.steered'), 0) AS steered,
                       CAST(json_extract(result, '$.error') AS BLOB) AS error,
                       CAST(result AS BLOB) AS result, CAST(usage AS BLOB) AS usage,
                       CAST(binding AS BLOB) AS branch, turn_bindings.owner AS branch_owner
                FROM turns CROSS JOIN states ON states.turn = number
                LEFT JOIN turn_bindings ON turn_bindings.turn = number
                WHERE turns.session {_OURS}"""
        ):
            owner = owners.get(row["branch_owner"])
            yield _unpadded(row, "spec", "progress") | {
                "number": self._numbers[row["session"]][row["number"]],
                "session": self._ids[row["session"]],
                "ended_at": None if row["ended_at"] is None else _date(row["ended_at"]),
                "branch": owner and row["branch"],
                "branch_owner": owner,
            }

    def _entries(self) -> Iterator[Row]:
        for row in self._select(
            f"""SELECT id + :offset AS id, place + :offset AS turn, position, time, content,
                       {data_in("body")} AS body, {data_in("words")} AS words
                FROM {_TURNS} CROSS JOIN entries ON turn = number"""
        ):
            words = row["words"].rstrip(b" ") + b" "
            more = {"time": _date(row["time"]), "words": words, "buckets": buckets(words)}
            yield _unpadded(row, "body") | more

    def _pieces(self) -> Iterator[Row]:
        """Those that a killed write left belong to no entry, and stay behind."""
        rows = self._select(
            f"""SELECT place + :offset AS turn, position, content, part, slot, pieces.size,
                       row_number() OVER (PARTITION BY entries.id, part ORDER BY pieces.id) - 1
                           AS piece
                FROM {_TURNS} CROSS JOIN entries ON turn = number
                CROSS JOIN pieces USING (session, content)"""
        )
        return map(self._with_data, rows)

    def _events(self) -> Iterator[Row]:
        """Those past `last_seq` were never committed, and stay behind."""
        rows = self._select(
            f"""SELECT place + :offset AS turn, seq, deltas, slot, size,
                       row_number() OVER (PARTITION BY place, seq ORDER BY events.id) - 1 AS piece
                FROM {_TURNS} CROSS JOIN states USING (place) CROSS JOIN events USING (place)
                WHERE seq <= last_seq"""
        )
        return map(self._with_data, rows)

    def _with_data(self, row: Row) -> Row:
        """Fetch a row's slot apart, or SQLite would put all the data through its sorter."""
        query = "SELECT substr(data, 1, ?) FROM slots WHERE id = ?"
        (data,) = self._source.execute(query, [row.pop("size"), row.pop("slot")]).fetchone()
        return row | {"data": data}

    def _requests(self) -> Iterator[Row]:
        """A closed request's answer is a secret that has yet to be erased, and stays behind."""
        rows = self._select(
            f"""SELECT requests.number + :offset AS number, id, place + :offset AS turn, state,
                       deferred, {data_in("body")} AS body,
                       iif(state = 'closed', NULL, {data_in("answer")}) AS answer
                FROM {_TURNS} CROSS JOIN requests USING (place)"""
        )
        return (_unpadded(row, "body", "answer") for row in rows)

    def _steers(self) -> Iterator[Row]:
        rows = self._select(
            f"""SELECT place + :offset AS turn, state, {data_in("body")} AS body
                FROM {_TURNS} CROSS JOIN steers USING (place) ORDER BY steers.id"""
        )
        return (_unpadded(row, "body") for row in rows)

    def _visits(self) -> Iterator[Row]:
        rows = self._select(
            f"""SELECT session, :node AS node, runtime FROM (
                    SELECT session, runtime FROM turns UNION ALL
                    SELECT session, runtime FROM bindings UNION ALL
                    SELECT session, runtime FROM left_threads
                ) WHERE session {_OURS} AND runtime IS NOT NULL GROUP BY session, runtime"""
        )
        return (row | {"session": self._ids[row["session"]]} for row in rows)

    def _bindings(self) -> Iterator[Row]:
        for row in self._select(
            f"SELECT session, :node AS node, runtime, body FROM bindings WHERE session {_OURS}"
        ):
            stored = msgspec.json.decode(row.pop("body"), type=StoredBinding)
            yield row | {
                "session": self._ids[row["session"]],
                "thread_hash": hashed(stored.binding.thread),
                "binding": msgspec.json.encode(stored.binding),
                "covered": self._numbers[row["session"]][stored.covered],
                "unsure": stored.unsure,
                "can_branch": stored.can_branch,
            }

    def _left_threads(self) -> Iterator[Row]:
        for row in self._select(
            f"""SELECT session, :node AS node, runtime, thread, CAST(binding AS BLOB) AS binding
                FROM left_threads WHERE session {_OURS}"""
        ):
            thread = row.pop("thread")
            yield row | {"session": self._ids[row["session"]], "thread_hash": hashed(thread)}


def _unpadded(row: Row, *columns: str) -> Row:
    return row | {column: row[column] and row[column].rstrip(b" ") for column in columns}


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
