"""The queries on a turn's requests and steers. A turn is named by its `place`.

A request is `open`, then perhaps `answered`, and `closed` once its turn has taken the answer or has
withdrawn it. A steer is `sent` to a turn's owner or `kept` for the next one, and then `taken` or
`refused`. What is over keeps its row, so that a latecomer can be told, but loses its text.
"""

from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from harness_host.store._json import decode_answer, decode_request
from harness_host.store._sqlite._slots import data_in, put
from harness_host.store._turn_records import Answer, Changes, Request, Steer

_CLOSE = "UPDATE requests SET state = 'closed', body = NULL, answer = NULL"


def change(db: Connection, place: int, changes: Changes) -> None:
    for request in changes.opened:
        if not db.execute("SELECT 1 FROM requests WHERE id = ?", [request.id]).fetchone():
            is_secret = any(question.is_secret for question in request.questions)
            body = put(db, msgspec.json.encode(request))
            db.execute(
                "INSERT INTO requests (id, place, deferred, secret, body) VALUES (?, ?, ?, ?, ?)",
                [request.id, place, request.is_deferred, is_secret, body],
            )
    for id in changes.deferred:
        db.execute("UPDATE requests SET deferred = 1 WHERE id = ? AND place = ?", [id, place])
    for id in changes.withdrawn:
        # An answer that is secret stays until the turn's end, which also empties the log.
        db.execute(
            """UPDATE requests SET state = 'closed', body = NULL, answer = iif(secret, answer, NULL)
               WHERE id = ? AND place = ?""",
            [id, place],
        )
    for steer, is_taken in changes.steers.items():
        db.execute(
            "UPDATE steers SET state = ?, body = NULL WHERE id = ? AND place = ?",
            ["taken" if is_taken else "refused", steer, place],
        )


def take_answers(
    db: Connection, place: int, ids: Sequence[str]
) -> tuple[dict[str, Answer], int | None]:
    """Close requests. Returns their answers and, if any was secret, a `leftover`."""
    answers, had_secret = {}, False
    for id in ids:
        for answer, is_secret in db.execute(
            f"""SELECT {data_in("answer")}, secret FROM requests
                WHERE id = ? AND place = ? AND state = 'answered'""",
            [id, place],
        ).fetchall():
            answers[id], had_secret = decode_answer(answer), had_secret or bool(is_secret)
        db.execute(f"{_CLOSE} WHERE id = ? AND place = ?", [id, place])
    return answers, leftover(db) if had_secret else None


def close_all(db: Connection, place: int) -> bool:
    """Close a turn's requests and steers. Returns whether an answer was secret."""
    secret = "SELECT 1 FROM requests WHERE place = ? AND secret AND answer IS NOT NULL"
    had_secret = db.execute(secret, [place]).fetchone() is not None
    db.execute(f"{_CLOSE} WHERE place = ?", [place])
    refuse_steers(db, place)
    db.execute("UPDATE steers SET body = NULL WHERE place = ?", [place])
    return had_secret


def waits_for_a_person(db: Connection, place: int) -> bool:
    """Whether the turn has open requests, and no handler is going to answer any of them."""
    query = "SELECT min(deferred) FROM requests WHERE place = ? AND state = 'open'"
    return bool(db.execute(query, [place]).fetchone()[0])


def untaken(db: Connection, place: int) -> list[Request]:
    rows = db.execute(
        f"""SELECT {data_in("body")}, deferred, {data_in("answer")} FROM requests
            WHERE place = ? AND state != 'closed' ORDER BY number""",
        [place],
    )
    return [decode_request(*row) for row in rows]


def kept_steers(db: Connection, place: int) -> list[Steer]:
    return steers(db, "steers.state = 'kept' AND place = ?", place)


def steers(db: Connection, where: str, value: object) -> list[Steer]:
    rows = db.execute(
        f"""SELECT steers.id, states.id, {data_in("body")}
            FROM steers CROSS JOIN states USING (place) WHERE {where} ORDER BY steers.id""",
        [value],
    )
    return [Steer(id, turn, msgspec.json.decode(body, type=str)) for id, turn, body in rows]


def refuse_steers(db: Connection, place: int) -> None:
    """Refuse what was sent to an owner that no longer has the turn."""
    db.execute(
        "UPDATE steers SET state = 'refused', body = NULL WHERE place = ? AND state = 'sent'",
        [place],
    )


def leftover(db: Connection) -> int | None:
    """Record that the write-ahead log must be emptied, as an empty session that is deleted.

    If that fails now, or we are killed first, it is tried again as for any delete.
    """
    return db.execute("INSERT INTO sessions (created_at, updated_at) VALUES (0, 0)").lastrowid
