"""The queries on a turn's requests and steers. A turn is named by its `place`.

A steer is `sent` to a turn's owner, or `kept` for the next one. What is over keeps its row, so that
a latecomer can be told, but loses its text, which may be secret.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from harness_host.store._json import decode_answer, decode_request
from harness_host.store._postgres._database import Connection
from harness_host.store._turn_records import Answer, Changes, Request, Steer

WAITS_FOR_A_PERSON = """coalesce(
    (SELECT bool_and(deferred) FROM requests WHERE turn = place AND requests.state = 'open'), false
)"""
"""Whether a turn has open requests, and no handler is going to answer any of them."""
STEERS = "SELECT steers.id, turns.id, body FROM turns JOIN steers ON turn = place"

_CLOSE = "UPDATE requests SET state = 'closed', body = NULL, answer = NULL WHERE turn = %s"
_AMONG = "id = ANY (%s::text[])"


def change(db: Connection, place: int, changes: Changes) -> None:
    for request in changes.opened:
        db.execute(
            """INSERT INTO requests (id, turn, deferred, body) VALUES (%s, %s, %s, %s)
               ON CONFLICT (id) DO NOTHING""",
            [request.id, place, request.is_deferred, msgspec.json.encode(request)],
        )
    if changes.deferred:
        query = f"UPDATE requests SET deferred = true WHERE turn = %s AND {_AMONG}"
        db.execute(query, [place, list(changes.deferred)])
    if changes.withdrawn:
        db.execute(f"{_CLOSE} AND {_AMONG}", [place, list(changes.withdrawn)])
    for steer, is_taken in changes.steers.items():
        db.execute(
            "UPDATE steers SET state = %s, body = NULL WHERE id = %s AND turn = %s",
            ["taken" if is_taken else "refused", steer, place],
        )


def take_answers(db: Connection, place: int, ids: Sequence[str]) -> dict[str, Answer]:
    """Close requests, and return the answers that they had."""
    answered = db.execute(
        f"SELECT id, answer FROM requests WHERE turn = %s AND {_AMONG} AND state = 'answered'",
        [place, list(ids)],
    )
    db.execute(f"{_CLOSE} AND {_AMONG}", [place, list(ids)])
    return {id: decode_answer(answer) for id, answer in answered.fetchall()}


def close_all(db: Connection, place: int) -> None:
    db.execute(f"{_CLOSE} AND state <> 'closed'", [place])
    refuse_steers(db, place)
    db.execute("UPDATE steers SET body = NULL WHERE turn = %s AND body IS NOT NULL", [place])


def refuse_steers(db: Connection, place: int) -> None:
    """Refuse what was sent to an owner that no longer has the turn."""
    query = "UPDATE steers SET state = 'refused', body = NULL WHERE turn = %s AND state = 'sent'"
    db.execute(query, [place])


def untaken(db: Connection, place: int) -> list[Request]:
    rows = db.execute(
        """SELECT body, deferred, answer FROM requests WHERE turn = %s AND state <> 'closed'
           ORDER BY number""",
        [place],
    )
    return [decode_request(*row) for row in rows]


def kept_steers(db: Connection, place: int) -> list[Steer]:
    return steers_in(db.execute(f"{STEERS} WHERE place = %s AND steers.state = 'kept'", [place]))


def steers_in(rows: Iterable[tuple[Any, ...]]) -> list[Steer]:
    """The steers that a query of `STEERS` has found, oldest first."""
    return [Steer(id, turn, msgspec.json.decode(body, type=str)) for id, turn, body in sorted(rows)]
