"""The queries that reset and delete sessions. Each runs inside its caller's transaction.

A delete only takes the session's key away, which hides it at once. The row stays, as the record
that there is text to wipe, until that text has left the database and its log.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from sqlite3 import Connection

import msgspec

from harness_host.store._records import Erasure, Leftovers
from harness_host.store._sqlite import _bindings
from harness_host.store._sqlite._reading import session_state
from harness_host.store._sqlite._states import IsAlive
from harness_protocol import Binding

_STEP_BYTES = 1 << 20
_STEP_ROWS = 256

# For each table, in the order of wiping: the ids and sizes of a session's rows. Turns go as soon
# as their entries have, or each step would have more empty turns to look through.
_FIRST_TURNS = "SELECT number, result FROM turns WHERE session = ? ORDER BY epoch, number LIMIT 64"
_ROWS_OF_SESSION = {
    "pieces": "SELECT id, size FROM pieces WHERE session = ?",
    "entries": f"SELECT id, size FROM ({_FIRST_TURNS}) CROSS JOIN entries ON turn = number",
    "events": f"""SELECT events.id, size FROM ({_FIRST_TURNS}) CROSS JOIN states ON turn = number
                  CROSS JOIN events USING (place)""",
    "turns": f"SELECT number, coalesce(length(result), 0) FROM ({_FIRST_TURNS})",
}


def reset(db: Connection, key: str, runtimes: Iterable[str]) -> dict[str, Binding] | None:
    dropped = _drop_bindings(db, key, runtimes)
    db.execute("DELETE FROM allowed WHERE session = (SELECT id FROM sessions WHERE key = ?)", [key])
    changed = db.execute(
        """UPDATE sessions SET epoch = epoch + 1, model = NULL, runtime = NULL, turns = 0,
           last_turn = 0, omissions = NULL, branch_turn = NULL, updated_at = ? WHERE key = ?""",
        [datetime.now(UTC).timestamp(), key],
    )
    return dropped if changed.rowcount else None


def hide(
    db: Connection,
    key: str,
    runtimes: Iterable[str],
    idle_since: datetime | None,
    is_alive: IsAlive,
) -> int | None:
    if idle_since is not None and not _is_idle(db, key, idle_since, is_alive):
        return None
    _drop_bindings(db, key, runtimes)
    hidden = db.execute(
        """UPDATE sessions SET key = NULL, channel = NULL, chosen_model = NULL, model = NULL,
           runtime = NULL, omissions = NULL, workspace = NULL, chosen_access = NULL,
           chosen_thinking = NULL WHERE key = ? RETURNING id""",
        [key],
    ).fetchall()
    return hidden[0][0] if hidden else None


def wipe_some(db: Connection, session: int) -> bool:
    """Remove a bounded part of a deleted session. False once nothing is left."""
    # It may be a fork whose builder was wrongly taken for dead. This stops that, unless it is done.
    keyless = "UPDATE sessions SET builder = NULL WHERE id = ? AND key IS NULL"
    if not db.execute(keyless, [session]).rowcount:
        return False
    db.execute("DELETE FROM allowed WHERE session = ?", [session])
    room = _STEP_BYTES
    for table, query in _ROWS_OF_SESSION.items():
        ids: list[int] = []
        rows = db.execute(query, [session])
        for id, size in rows:
            ids.append(id)
            if (room := room - max(size, _STEP_BYTES // _STEP_ROWS)) <= 0:
                break
        rows.close()
        db.execute(f"DELETE FROM {table} WHERE rowid IN ({', '.join('?' * len(ids))})", ids)
        if room <= 0:
            return True
    return db.execute("SELECT 1 FROM turns WHERE session = ?", [session]).fetchone() is not None


def forget(db: Connection, session: int) -> None:
    db.execute("DELETE FROM sessions WHERE id = ? AND key IS NULL", [session])


def add_erasure(db: Connection, key: str, runtime: str, binding: Binding | None) -> None:
    db.execute(
        "REPLACE INTO erasures VALUES (?, ?, ?, ?)",
        [key, runtime, binding.thread if binding else "", msgspec.json.encode(binding).decode()],
    )


def has_erasures(db: Connection, key: str) -> bool:
    return db.execute("SELECT 1 FROM erasures WHERE key = ?", [key]).fetchone() is not None


def erasures(db: Connection, key: str | None) -> tuple[Erasure, ...]:
    """The erasures of one session, or with None of all."""
    rows = db.execute(
        f"""SELECT erasures.key, erasures.runtime, binding, body IS NOT NULL
            FROM erasures LEFT JOIN sessions USING (key)
            LEFT JOIN bindings ON session = sessions.id AND bindings.runtime = erasures.runtime
            WHERE {"? IS NULL" if key is None else "erasures.key = ?"}""",
        [key],
    )
    return tuple(
        Erasure(key, runtime, msgspec.json.decode(binding, type=Binding | None), bool(bound))
        for key, runtime, binding, bound in rows
    )


def clear_erasures(db: Connection, done: Iterable[Erasure]) -> None:
    db.executemany(
        "DELETE FROM erasures WHERE (key, runtime, thread) = (?, ?, ?)",
        [
            (each.session, each.runtime, each.binding.thread if each.binding else "")
            for each in done
        ],
    )


def leftovers(db: Connection, is_alive: IsAlive) -> Leftovers:
    rows = db.execute("SELECT id, builder FROM sessions WHERE key IS NULL").fetchall()
    return Leftovers(erasures(db, None), tuple(id for id, builder in rows if not is_alive(builder)))


def _is_idle(db: Connection, key: str, since: datetime, is_alive: IsAlive) -> bool:
    found = db.execute("SELECT id, updated_at FROM sessions WHERE key = ?", [key]).fetchone()
    if found is None or found[1] >= since.timestamp():
        return False
    turns = db.execute(
        "SELECT submitted, owner FROM states WHERE session = ? AND state != 'ended'", found[:1]
    )
    return not any(is_submitted or is_alive(owner) for is_submitted, owner in turns.fetchall())


def _drop_bindings(db: Connection, key: str, runtimes: Iterable[str]) -> dict[str, Binding]:
    bound = {runtime: each.binding for runtime, each in session_state(db, key).bindings.items()}
    for runtime, left in _bindings.take_left(db, key):
        add_erasure(db, key, runtime, left)
    for runtime in {*runtimes, *bound}:
        add_erasure(db, key, runtime, bound.get(runtime))
    db.execute(
        "DELETE FROM bindings WHERE session = (SELECT id FROM sessions WHERE key = ?)", [key]
    )
    return bound
