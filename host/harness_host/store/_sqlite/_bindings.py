"""The queries on a session's native threads. Each runs inside its caller's transaction."""

from sqlite3 import Connection

import msgspec

from harness_host.store._records import StoredBinding
from harness_protocol import Binding


def put(db: Connection, session: int, runtime: str, stored: StoredBinding) -> None:
    """Store a binding. If that leaves an unsure thread behind, remember it for erasing.

    The harness is never given an unsure binding, so it cannot carry that thread over to the next.
    """
    db.execute(
        """REPLACE INTO left_threads
           SELECT session, runtime, json_extract(body, '$.binding.thread') AS thread,
                  json_extract(body, '$.binding')
           FROM bindings WHERE session = ? AND runtime = ? AND json_extract(body, '$.unsure')
             AND thread != ?""",
        [session, runtime, stored.binding.thread],
    )
    db.execute("REPLACE INTO bindings VALUES (?, ?, ?)", [session, runtime, _json(stored)])


def keep_for_branching(db: Connection, session: int, turn: int, binding: Binding) -> None:
    db.execute("REPLACE INTO turn_bindings VALUES (?, ?, ?)", [turn, session, _json(binding)])


def distrust(db: Connection, session: int) -> None:
    """Let no thread of the session be resumed."""
    db.execute(
        "UPDATE bindings SET body = json_set(body, '$.unsure', json('true')) WHERE session = ?",
        [session],
    )


def take_left(db: Connection, key: str) -> list[tuple[str, Binding]]:
    """Remove the records of the threads that a session left behind, and return those by runtime."""
    rows = db.execute(
        """DELETE FROM left_threads WHERE session = (SELECT id FROM sessions WHERE key = ?)
           RETURNING runtime, binding""",
        [key],
    ).fetchall()
    return [(runtime, msgspec.json.decode(binding, type=Binding)) for runtime, binding in rows]


def _json(value: StoredBinding | Binding) -> str:
    return msgspec.json.encode(value).decode()
