"""Interrupts, steers and answers in PostgreSQL. The interface's `Inbox` says what each must do."""

from collections.abc import Sequence

import msgspec

from harness_host.store._interface import MAIL, WORK
from harness_host.store._json import decode_request
from harness_host.store._postgres import _requests, _writing
from harness_host.store._postgres._claims import IS_OWNED, LIVE, OF_SESSION, Me, lock_unended
from harness_host.store._postgres._database import Connection, Database
from harness_host.store._postgres._text import hashed
from harness_host.store._postgres._turns import PostgresTurns
from harness_host.store._postgres._writes import Writes
from harness_host.store._turn_records import COMPACTION, Answer, Changes, Claim, Mail, Request

_REQUESTS = f"{LIVE} JOIN requests ON turn = place"
# A turn that was not submitted dies with its process, and its requests with it.
_IS_OPEN = f"requests.state = 'open' AND NOT interrupted AND (submitted OR {IS_OWNED})"


class PostgresInbox:
    """Stores what is sent to a turn, and wakes whoever may be waiting for it."""

    def __init__(self, database: Database, writes: Writes, turns: PostgresTurns) -> None:
        self._database, self._writes, self._turns = database, writes, turns
        # A try that seemed to fail may have closed these requests, so the next would find nothing.
        self._unsure_answers: dict[str, Answer] = {}

    async def interrupt(self, id: str) -> None:
        await self._writes.repeatable(id, _interrupt, id)

    async def steer(self, id: str, text: str) -> int | None:
        return await self._writes.once(id, _steer, id, msgspec.json.encode(text))

    async def was_steered(self, steer: int) -> bool | None:
        return await self._database.read(_was_steered, steer)

    async def requests(self, key: str | None, prefix: str = "") -> list[Request]:
        return await self._database.browse(_open_requests, key, prefix)

    async def count_open(self) -> int:
        return await self._database.browse(_count_open)

    async def request(self, id: str, prefix: str = "") -> Request | bool:
        return await self._database.read(_request, id, prefix)

    async def answer(self, id: str, answer: Answer) -> bool:
        return await self._writes.once(id, _answer, id, msgspec.json.encode(answer))

    async def take_answers(
        self, claim: Claim, ids: Sequence[str], changes: Changes
    ) -> dict[str, Answer]:
        def take(db: Connection) -> None:
            self._unsure_answers.update(_take_answers(db, claim, me, commit, ids))

        me = await self._turns.me()
        commit = await self._turns.prepare(claim, me, changes)
        await self._writes.once(claim.session, take)
        return {id: self._unsure_answers.pop(id) for id in ids if id in self._unsure_answers}

    async def mail(self) -> Mail:
        return await self._database.read(_mail, await self._turns.me())


def _interrupt(db: Connection, id: str) -> None:
    if row := lock_unended(db, id):
        db.execute(f"{_writing.INTERRUPT} WHERE place = %s", [row.place])
        db.topics.append(MAIL)


def _steer(db: Connection, id: str, text: bytes) -> int | None:
    row = lock_unended(db, id)
    if row is None or row.is_interrupted or not (row.is_owned or row.is_submitted):
        return None
    steer = db.execute(
        """INSERT INTO steers (turn, state, body)
           SELECT place, %s, %s FROM turns WHERE place = %s AND terms <> %s RETURNING id""",
        ["sent" if row.is_owned else "kept", text, row.place, COMPACTION],
    ).fetchone()
    if steer is None:
        return None
    db.topics.append(MAIL)
    return int(steer[0])


def _was_steered(db: Connection, steer: int) -> bool | None:
    state, is_owned = db.execute(
        f"SELECT steers.state, {IS_OWNED} FROM {LIVE} JOIN steers ON turn = place "
        "WHERE steers.id = %s",
        [steer],
    ).fetchone() or ("refused", False)
    return None if state == "sent" and is_owned else state in ("kept", "taken")


def _open_requests(db: Connection, key: str | None, prefix: str) -> list[Request]:
    where = "true" if key is None else f"{OF_SESSION} AND turns.state <> 'ended'"
    rows = db.execute(
        f"""SELECT body, deferred FROM {_REQUESTS} WHERE {_IS_OPEN} AND {where}
              AND starts_with(key, %(prefix)s) ORDER BY requests.number""",
        {"hash": hashed(key or ""), "prefix": prefix},
        binary=True,
    )
    return [decode_request(*row) for row in rows]


def _count_open(db: Connection) -> int:
    ((count,),) = db.execute(f"SELECT count(*) FROM {_REQUESTS} WHERE {_IS_OPEN}")
    return int(count)


def _request(db: Connection, id: str, prefix: str) -> Request | bool:
    query = f"""SELECT {_IS_OPEN}, body, deferred FROM {_REQUESTS}
                WHERE requests.id = %s AND starts_with(key, %s)"""
    if (row := db.execute(query, [id, prefix]).fetchone()) is None:
        return False
    is_open, *request = row
    return decode_request(*request) if is_open else True


def _answer(db: Connection, id: str, answer: bytes) -> bool:
    asked = db.execute(f"SELECT turns.id FROM {_REQUESTS} WHERE requests.id = %s", [id]).fetchone()
    if asked is None or (row := lock_unended(db, *asked)) is None:
        return False
    answered = db.execute(
        f"""UPDATE requests SET state = 'answered', answer = %s FROM turns
            WHERE requests.id = %s AND turn = place AND {_IS_OPEN} RETURNING true""",
        [answer, id],
    )
    if answered.fetchone() is None:
        return False
    db.execute(
        f"""UPDATE turns SET state = 'queued'
            WHERE place = %s AND state = 'parked' AND NOT {_requests.WAITS_FOR_A_PERSON}""",
        [row.place],
    )
    db.topics += MAIL, WORK, *asked
    return True


def _take_answers(
    db: Connection, claim: Claim, me: Me, commit: _writing.Commit, ids: Sequence[str]
) -> dict[str, Answer]:
    row = _writing.write(db, claim, me, commit)
    db.topics.append(claim.id)
    return _requests.take_answers(db, row.place, ids) if row else {}


def _mail(db: Connection, me: Me) -> Mail:
    with db.pipeline():
        interrupted, steers, requests = [
            db.execute(f"{query} AND owner = %s", [me.host])
            for query in (
                "SELECT id FROM turns WHERE interrupted",
                f"{_requests.STEERS} WHERE steers.state = 'sent'",
                f"""SELECT requests.id, requests.state = 'answered' FROM {_REQUESTS}
                    WHERE requests.state <> 'closed'""",
            )
        ]
    return Mail([id for (id,) in interrupted], _requests.steers_in(steers), dict(requests))
