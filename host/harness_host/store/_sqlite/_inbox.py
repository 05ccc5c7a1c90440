"""Interrupts, steers and answers in SQLite. The interface's `Inbox` says what each must do."""

from collections.abc import Sequence
from functools import cache
from sqlite3 import Connection

import msgspec

from harness_host.store._interface import MAIL, WORK
from harness_host.store._json import decode_request
from harness_host.store._sqlite import _requests, _writing
from harness_host.store._sqlite._database import Database
from harness_host.store._sqlite._hosts import SqliteHosts
from harness_host.store._sqlite._reading import HAS_PREFIX
from harness_host.store._sqlite._slots import data_in, put
from harness_host.store._sqlite._states import IsAlive
from harness_host.store._sqlite._turns import SqliteTurns
from harness_host.store._turn_records import COMPACTION, Answer, Changes, Claim, Mail, Request

_SESSIONS = "CROSS JOIN sessions ON sessions.id = session AND key IS NOT NULL"
_REQUESTS = f"requests CROSS JOIN states USING (place) {_SESSIONS}"
_UNENDED = f"states {_SESSIONS} WHERE states.id = ? AND state != 'ended'"


class SqliteInbox:
    """Stores what is sent to a turn, and then wakes whoever may be waiting for it."""

    def __init__(
        self, main: Database, browsing: Database, turns: SqliteTurns, hosts: SqliteHosts
    ) -> None:
        self._main, self._browsing, self._turns, self._hosts = main, browsing, turns, hosts

    async def interrupt(self, id: str) -> None:
        await self._main.write(_interrupt, id)
        self._hosts.notify(MAIL)

    async def steer(self, id: str, text: str) -> int | None:
        steer = await self._main.write(_steer, id, msgspec.json.encode(text), self._hosts.is_alive)
        self._hosts.notify(MAIL)
        return steer

    async def was_steered(self, steer: int) -> bool | None:
        return await self._main.read(_was_steered, steer, self._hosts.is_alive)

    async def requests(self, key: str | None, prefix: str = "") -> list[Request]:
        return await self._browsing.read(_open_requests, key, prefix, self._hosts.is_alive)

    async def count_open(self) -> int:
        return len(await self._browsing.read(_open_rows, None, "", self._hosts.is_alive, "NULL"))

    async def request(self, id: str, prefix: str = "") -> Request | bool:
        return await self._main.read(_request, id, prefix, self._hosts.is_alive)

    async def answer(self, id: str, answer: Answer) -> bool:
        data = msgspec.json.encode(answer)
        if turn := await self._main.write(_answer, id, data, self._hosts.is_alive):
            self._hosts.notify(MAIL, WORK, turn)
        return turn is not None

    async def take_answers(
        self, claim: Claim, ids: Sequence[str], changes: Changes
    ) -> dict[str, Answer]:
        commit = await self._turns.prepare(claim, changes)
        answers, leftover = await self._main.write(_take_answers, claim, ids, commit)
        self._hosts.notify(claim.id)
        await self._turns.erase_secret(leftover)
        return answers

    async def mail(self) -> Mail:
        return await self._main.read(_mail, self._hosts.id)


def _interrupt(db: Connection, id: str) -> None:
    db.execute(
        """UPDATE states SET interrupted = 1, state = iif(state = 'parked', 'queued', state)
           WHERE id = ? AND state != 'ended'""",
        [id],
    )


def _steer(db: Connection, id: str, text: bytes, is_alive: IsAlive) -> int | None:
    row = db.execute(
        f"SELECT place, owner, submitted FROM {_UNENDED} AND NOT interrupted AND terms != ?",
        [id, COMPACTION],
    ).fetchone()
    if row is None:
        return None
    place, owner, is_submitted = row
    if not ((is_owned := is_alive(owner)) or is_submitted):
        return None
    values = [place, "sent" if is_owned else "kept", put(db, text)]
    return db.execute("INSERT INTO steers (place, state, body) VALUES (?, ?, ?)", values).lastrowid


def _was_steered(db: Connection, steer: int, is_alive: IsAlive) -> bool | None:
    state, owner = db.execute(
        f"""SELECT steers.state, owner FROM steers CROSS JOIN states USING (place) {_SESSIONS}
            WHERE steers.id = ?""",
        [steer],
    ).fetchone() or ("refused", None)
    return None if state == "sent" and is_alive(owner) else state in ("kept", "taken")


def _open_requests(
    db: Connection, key: str | None, prefix: str, is_alive: IsAlive
) -> list[Request]:
    return [decode_request(*row) for row in _open_rows(db, key, prefix, is_alive, data_in("body"))]


def _open_rows(
    db: Connection, key: str | None, prefix: str, is_alive: IsAlive, body: str
) -> list[tuple[bytes, int]]:
    """For each open request, what the SQL `body` gives, and whether the request is deferred."""
    is_alive = cache(is_alive)
    rows = db.execute(
        f"""SELECT {body}, deferred, submitted, owner FROM {_REQUESTS}
            WHERE requests.state != 'closed' AND requests.state = 'open' AND NOT interrupted
              AND key = coalesce(:key, key) AND {HAS_PREFIX} ORDER BY number""",
        {"key": key, "prefix": prefix.encode()},
    )
    return [row[:2] for row in rows if row[2] or is_alive(row[3])]


def _request(db: Connection, id: str, prefix: str, is_alive: IsAlive) -> Request | bool:
    row = db.execute(
        f"""SELECT requests.state = 'open' AND NOT interrupted, submitted, owner,
                   {data_in("body")}, deferred
            FROM {_REQUESTS} WHERE requests.id = :id AND {HAS_PREFIX}""",
        {"id": id, "prefix": prefix.encode()},
    ).fetchone()
    if row is None:
        return False
    is_open, is_submitted, owner, *request = row
    # A turn that was not submitted dies with its process, and its requests with it.
    is_open = is_open and (is_submitted or is_alive(owner))
    return decode_request(*request) if is_open else True


def _answer(db: Connection, id: str, answer: bytes, is_alive: IsAlive) -> str | None:
    """Returns the id of the request's turn, or None if the request is not open."""
    if not isinstance(request := _request(db, id, "", is_alive), Request):
        return None
    ((place,),) = db.execute(
        "UPDATE requests SET state = 'answered', answer = ? WHERE id = ? RETURNING place",
        [put(db, answer), id],
    ).fetchall()
    if not _requests.waits_for_a_person(db, place):
        db.execute(
            "UPDATE states SET state = 'queued' WHERE place = ? AND state = 'parked'", [place]
        )
    return request.turn_id


def _take_answers(
    db: Connection, claim: Claim, ids: Sequence[str], commit: _writing.Commit
) -> tuple[dict[str, Answer], int | None]:
    found = _writing.write(db, claim, commit)
    return _requests.take_answers(db, found.place, ids) if found else ({}, None)


def _mail(db: Connection, owner: str) -> Mail:
    interrupted = db.execute("SELECT id FROM states WHERE owner = ? AND interrupted", [owner])
    requests = db.execute(
        f"""SELECT requests.id, requests.state = 'answered'
            FROM states CROSS JOIN requests USING (place) {_SESSIONS}
            WHERE owner = ? AND requests.state != 'closed'""",
        [owner],
    )
    return Mail(
        [id for (id,) in interrupted],
        _requests.steers(db, "steers.state = 'sent' AND owner = ?", owner),
        {id: bool(is_answered) for id, is_answered in requests},
    )
