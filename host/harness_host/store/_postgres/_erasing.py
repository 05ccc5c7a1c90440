"""The queries that reset and delete sessions. Each runs inside its caller's transaction.

A delete only takes the session's key away, which hides it at once. The row stays, as the record
that there are rows to wipe, until those are gone.
"""

from collections.abc import Collection, Iterable
from datetime import datetime

import msgspec

from harness_host.store._interface import ERASE
from harness_host.store._postgres._claims import IN_ORDER, IS_OWNED, lock
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._records import Erasure, Leftovers
from harness_protocol import Binding

Thread = tuple[str, str, Binding | None]
"""A node, a runtime, and the binding of what that runtime has to erase there, if it has one."""

_STEP_TURNS, _STEP_ROWS, _STEP_BYTES = 64, 2048, 8 << 20
# The tables whose rows for one turn have no bound, with the size of a row.
_SIZES = {
    "pieces": "length(data)",
    "entries": "coalesce(length(body), 0) + length(words)",
    "events": "length(data)",
}
_ERASURE_LOCKS = int.from_bytes(b"hher")  # The first half of each advisory lock's key.

_decode_binding = msgspec.json.Decoder(Binding | None).decode


def reset(
    db: Connection, key: str, node: str, runtimes: Collection[str]
) -> dict[str, Binding] | None:
    (session,) = lock(db, key).fetchone() or (None,)
    dropped = _drop_bindings(db, key, session, node, runtimes)
    db.execute(
        """UPDATE sessions SET epoch = epoch + 1, model = NULL, runtime = NULL, node = NULL,
               turns = 0, last_turn = 0, omissions = NULL, branch_turn = NULL, allowed = '{}',
               updated_at = clock_timestamp()
           WHERE id = %s""",
        [session],
    )
    return None if session is None else dropped


def hide(
    db: Connection, key: str, node: str, runtimes: Collection[str], idle_since: datetime | None
) -> int | None:
    session: int | None
    (session,) = lock(db, key).fetchone() or (None,)
    if idle_since is not None and not _is_idle(db, session, idle_since):
        return None
    _drop_bindings(db, key, session, node, runtimes)
    db.execute(
        """UPDATE sessions SET key = NULL, key_hash = NULL, channel = NULL, chosen_model = NULL,
               model = NULL, runtime = NULL, omissions = NULL, allowed = '{}', workspace = NULL,
               chosen_access = NULL, chosen_thinking = NULL
           WHERE id = %s""",
        [session],
    )
    return session


def wipe_some(db: Connection, session: int) -> bool:
    """Remove a bounded part of a deleted session. False once nothing is left."""
    # It may be a fork whose builder was wrongly taken for dead. This stops that, unless it is done.
    keyless = "UPDATE sessions SET builder = NULL WHERE id = %s AND key IS NULL RETURNING true"
    if db.execute(keyless, [session]).fetchone() is None:
        return False
    # Whoever drops old deltas locks a turn and then its events, so we must keep to that order.
    turns = db.execute(
        f"""SELECT place FROM turns WHERE session = %s AND {IN_ORDER}
            ORDER BY epoch, number LIMIT {_STEP_TURNS} FOR UPDATE""",
        [session],
    )
    if not (places := [place for (place,) in turns]):
        db.execute("DELETE FROM sessions WHERE id = %s", [session])
        return False
    for table, size in _SIZES.items():
        deleted = db.execute(
            f"""DELETE FROM {table} WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM (
                        SELECT ctid, {size} AS size, sum({size}) OVER (ROWS UNBOUNDED PRECEDING)
                        FROM {table} WHERE turn = ANY (%s::bigint[]) LIMIT {_STEP_ROWS}
                    ) AS first WHERE sum - size <= {_STEP_BYTES}
                )) RETURNING {size}""",
            [places],
        ).fetchall()
        if len(deleted) == _STEP_ROWS or sum(size for (size,) in deleted) > _STEP_BYTES:
            return True
    db.execute("DELETE FROM turns WHERE place = ANY (%s::bigint[])", [places])
    return True


def add_erasures(db: Connection, key: str, threads: Iterable[Thread]) -> None:
    _lock_erasures(db, [key])
    for node, runtime, binding in threads:
        db.execute(
            """INSERT INTO erasures VALUES (%s, %s, %s, %s, %s, %s)
               ON CONFLICT (node, key_hash, runtime, thread_hash)
               DO UPDATE SET binding = excluded.binding""",
            [node, hashed(key), runtime, _thread_hash(binding), key, msgspec.json.encode(binding)],
        )
    db.topics.append(ERASE)


def erasures(db: Connection, key: str, node: str) -> tuple[Erasure, ...]:
    return _erasures(db, "erasures.node = %s AND erasures.key_hash = %s", node, hashed(key))


def clear_erasures(db: Connection, done: Collection[Erasure], node: str) -> None:
    _lock_erasures(db, [each.session for each in done])
    for each in done:
        db.execute(
            "DELETE FROM erasures WHERE (node, key_hash, runtime, thread_hash) = (%s, %s, %s, %s)",
            [each.node or node, hashed(each.session), each.runtime, _thread_hash(each.binding)],
        )


def leftovers(db: Connection, node: str, elsewhere: bool) -> Leftovers:
    deleted = db.execute(
        """SELECT id FROM sessions
           WHERE key IS NULL AND NOT EXISTS (SELECT FROM live_hosts WHERE id = builder)"""
    )
    return Leftovers(
        _erasures(db, "erasures.node = %s", node),
        tuple(id for (id,) in deleted),
        _erasures(db, "erasures.node <> %s", node) if elsewhere else (),
    )


def _erasures(db: Connection, where: str, *values: object) -> tuple[Erasure, ...]:
    rows = db.execute(
        f"""SELECT key, runtime, binding, EXISTS (
                SELECT FROM bindings
                WHERE session = (SELECT id FROM sessions WHERE key_hash = erasures.key_hash)
                  AND (node, runtime) = (erasures.node, erasures.runtime) OFFSET 0
            ), node FROM erasures WHERE {where} ORDER BY node, key COLLATE "C", runtime""",
        values,
    )
    return tuple(
        Erasure(key, runtime, _decode_binding(binding), is_bound, node)
        for key, runtime, binding, is_bound, node in rows
    )


def _lock_erasures(db: Connection, keys: Iterable[str]) -> None:
    """Erasures outlive their session's row, so they have a lock of their own, taken after that."""
    for half in sorted({int.from_bytes(hashed(key)[:4], signed=True) for key in keys}):
        db.execute("SELECT pg_advisory_xact_lock(%s::integer, %s::integer)", [_ERASURE_LOCKS, half])


def _thread_hash(binding: Binding | None) -> bytes:
    return hashed(binding.thread if binding else "")


def _is_idle(db: Connection, session: int | None, since: datetime) -> bool:
    idle = db.execute(
        f"""SELECT true FROM sessions WHERE id = %s AND updated_at < %s AND NOT EXISTS (
                SELECT FROM turns
                WHERE session = sessions.id AND state <> 'ended' AND (submitted OR {IS_OWNED})
            )""",
        [session, since],
    )
    return idle.fetchone() is not None


def _drop_bindings(
    db: Connection, key: str, session: int | None, our_node: str, runtimes: Collection[str]
) -> dict[str, Binding]:
    """Record the erasures of every node, and return the bindings that our own had."""
    dropping = "WHERE session = %s RETURNING node, runtime, binding"
    left = db.execute(f"DELETE FROM left_threads {dropping}", [session])
    dropped = db.execute(f"DELETE FROM bindings {dropping}", [session])
    # Another node may lack some of our runtimes, and would keep their erasures for ever.
    visits = db.execute(
        "SELECT node, runtime FROM visits WHERE session = %s AND node <> %s", [session, our_node]
    )
    used: dict[tuple[str, str], Binding | None] = dict.fromkeys(visits.fetchall())
    used |= {(our_node, runtime): None for runtime in runtimes}
    used |= {(node, runtime): _decode_binding(binding) for node, runtime, binding in dropped}
    threads = [(node, runtime, _decode_binding(binding)) for node, runtime, binding in left]
    if threads := threads + [(*where, binding) for where, binding in used.items()]:
        add_erasures(db, key, threads)
    return {runtime: each for (node, runtime), each in used.items() if each and node == our_node}
