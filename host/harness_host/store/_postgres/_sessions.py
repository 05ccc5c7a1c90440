"""The queries on sessions' own rows, and on what their turns have used."""

from datetime import UTC, datetime
from typing import Any

import msgspec
from psycopg import Cursor

from harness_host.store._json import decode_omissions
from harness_host.store._postgres._claims import IN_ORDER, OF_SESSION, lock_or_add
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._records import SessionInfo, SessionState, StoredBinding
from harness_protocol import Binding, Branch

USAGE_ROWS = 2000

# One row for each binding. A deleted session has no thread left from which to branch.
_STATE = """
    SELECT bindings.runtime, binding, covered, unsure, can_branch,
           sessions.channel, sessions.chosen_model, sessions.runtime, sessions.turns,
           sessions.last_turn, sessions.omissions, sessions.allowed,
           EXISTS (SELECT FROM erasures WHERE (node, key_hash) = (%(node)s, %(hash)s)),
           EXISTS (
               SELECT FROM turns WHERE session = sessions.id AND state <> 'ended' AND submitted
               OFFSET 0
           ), EXISTS (
               SELECT FROM turns WHERE (session, epoch) = (sessions.id, sessions.epoch)
                 AND has_files AND NOT undone OFFSET 0
           ), kept.runtime, (SELECT key FROM sessions WHERE id = kept.branch_owner), kept.branch,
           sessions.model, %(turn)s::text IS NOT NULL AND NOT EXISTS (
               SELECT FROM turns
               WHERE session = sessions.id AND state <> 'ended' AND id <> %(turn)s OFFSET 0
           )
    FROM sessions
    LEFT JOIN bindings ON bindings.session = sessions.id AND bindings.node = %(node)s
    LEFT JOIN turns AS kept ON kept.number = branch_turn AND kept.node = %(node)s
    WHERE key_hash = %(hash)s"""

_decode_binding = msgspec.json.Decoder(Binding).decode


def ask_for_state(db: Connection, key: str, node: str, turn: str | None = None) -> Cursor[Any]:
    """`turn` is the id of the one that begins, if any does."""
    return db.execute(_STATE, {"hash": hashed(key), "node": node, "turn": turn}, binary=True)


def state_in(asked: Cursor[Any]) -> SessionState:
    if not (rows := asked.fetchall()):
        return SessionState()
    channel, chosen_model, runtime, turns, last_turn, omissions, allowed = rows[0][5:12]
    has_erasures, has_submitted, has_files, kept_runtime, owner, branch, model = rows[0][12:19]
    can_branch = branch is not None and owner is not None
    return SessionState(
        channel=channel,
        chosen_model=chosen_model,
        runtime=runtime,
        turns=turns,
        last_turn=last_turn,
        bindings={r[0]: StoredBinding(_decode_binding(r[1]), *r[2:5]) for r in rows if r[1]},
        omissions=decode_omissions(omissions),
        has_erasures=has_erasures,
        has_submitted=has_submitted,
        has_files=has_files,
        allowed=frozenset(allowed),
        branches={kept_runtime: Branch(owner, _decode_binding(branch))} if can_branch else {},
        model=model,
        is_alone=rows[0][19],
    )


def sessions(
    db: Connection, prefix: str, limit: int | None, after: tuple[datetime, str] | None
) -> list[SessionInfo]:
    at, last = after or ("infinity", "")
    rows = db.execute(
        """SELECT key, channel, model, runtime, turns, created_at, updated_at FROM sessions
           WHERE key IS NOT NULL AND starts_with(key, %(prefix)s) AND updated_at <= %(at)s
             AND (updated_at < %(at)s OR key < %(last)s)
           ORDER BY updated_at DESC, key DESC LIMIT %(limit)s""",
        {"prefix": prefix, "at": at, "last": last, "limit": limit},
        binary=True,
        prepare=False,  # The best plan depends on the limit.
    )
    return [SessionInfo(*row[:5], *(time.astimezone(UTC) for time in row[5:])) for row in rows]


def set_model(db: Connection, key: str, model: str | None) -> None:
    if model is not None:
        lock_or_add(db, key)
    db.execute("UPDATE sessions SET chosen_model = %s WHERE key_hash = %s", [model, hashed(key)])


def usage_page(
    db: Connection, prefix: str, since: datetime | None, after: tuple[int, int, int]
) -> list[tuple[int, int, int, bytes | None]]:
    """The sessions' ids, epochs and numbers of the next turns, with the usage that counts."""
    session, epoch, number = after
    return db.execute(
        f"""SELECT id, next.* FROM sessions, LATERAL (
                SELECT epoch, number, CASE WHEN ended_at >= %(since)s THEN usage END FROM turns
                WHERE session = sessions.id AND {IN_ORDER} AND (epoch, number) > (
                    CASE sessions.id WHEN %(session)s THEN %(epoch)s ELSE -1 END, %(number)s
                ) ORDER BY epoch, number LIMIT {USAGE_ROWS}
            ) AS next
            WHERE id >= %(session)s AND starts_with(key, %(prefix)s)
            ORDER BY id, next.epoch, number LIMIT {USAGE_ROWS}""",
        {"since": since or "-infinity", "prefix": prefix}
        | {"session": session, "epoch": epoch, "number": number},
        binary=True,
    ).fetchall()


def session_usage_page(
    db: Connection, key: str, after: tuple[int, int]
) -> list[tuple[int, int, bytes | None]]:
    """The epochs, numbers and usage of a session's next turns."""
    return db.execute(
        f"""SELECT epoch, number, usage FROM turns
            WHERE {OF_SESSION} AND {IN_ORDER} AND (epoch, number) > (%(epoch)s, %(number)s)
            ORDER BY epoch, number LIMIT {USAGE_ROWS}""",
        {"hash": hashed(key), "epoch": after[0], "number": after[1]},
        binary=True,
    ).fetchall()
