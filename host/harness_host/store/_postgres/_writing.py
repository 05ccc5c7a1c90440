"""The queries that store a turn. Each runs inside its caller's transaction."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace
from psycopg import Cursor

from harness_host.store._content import Packed
from harness_host.store._event_rows import bare
from harness_host.store._interface import WORK
from harness_host.store._json import encode
from harness_host.store._postgres import _entries, _log, _requests
from harness_host.store._postgres._claims import (
    OF_SESSION,
    Me,
    TurnRow,
    ask_for_row,
    hold,
    lock,
    lock_or_add,
    lock_unended,
    row_under,
)
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._erasing import add_erasures
from harness_host.store._postgres._sessions import ask_for_state, state_in
from harness_host.store._postgres._states import IS_READY, KEYED, ask_for_saved, saved_in
from harness_host.store._postgres._text import hashed
from harness_host.store._records import SessionState, StoredBinding
from harness_host.store._turn_records import Changes, Claim, Ending, NewTurn, Saved, UndoneError
from harness_host.store._turn_states import (
    bound_ahead,
    branch_point,
    keeps_its_key,
    key_is_taken,
    not_alone,
)

INTERRUPT = """UPDATE turns
    SET interrupted = true, state = CASE state WHEN 'parked' THEN 'queued' ELSE state END"""
_VISIT = "INSERT INTO visits VALUES (%(session)s, %(node)s, %(runtime)s) ON CONFLICT DO NOTHING"


class Commit(NamedTuple):
    """Changes, with their entries and events encoded. `events` is None if those are staged."""

    changes: Changes
    entries: Mapping[int, Packed]
    events: Sequence[_log.Piece] | None


class Choice(NamedTuple):
    """What a turn begins with."""

    channel: str | None
    model: str
    runtime: str
    attempt: str | None


def add(db: Connection, turn: NewTurn, me: Me, entries: Mapping[int, Packed]) -> Claim:
    row = _add_row(db, turn, lock_or_add(db, turn.session), me.host)
    row.require(turn.first_claim, me)
    _entries.insert(db, row.place, entries)
    return replace(turn.first_claim, number=row.number)


def submit_new(db: Connection, turn: NewTurn, commit: Commit, spec: bytes) -> None:
    """Nobody has a claim on such a turn, so a host that only submits needs no lease."""
    row = _add_row(db, turn, lock_or_add(db, turn.session), None)
    if not row.is_submitted and row.state != "ended":
        _leave_to_workers(db, row, commit, spec)


def submit(db: Connection, claim: Claim, me: Me, commit: Commit, spec: bytes) -> bool:
    """Returns False if the turn's session has been deleted."""
    if row := hold(db, claim, me):
        _leave_to_workers(db, row, commit, spec)
    return row is not None


def take(
    db: Connection, id: str, me: Me, above: int, if_ready: bool, on_new: Callable[[str], None]
) -> tuple[Claim, Saved | None] | None:
    """The claim's fence is higher than the turn's, and than `above`.

    If the turn has yet to begin, `on_new` is given its session's key, and can add to the pipeline.
    """
    if (row := lock_unended(db, id, IS_READY if if_ready else "true")) is None or row.is_owned:
        return None
    if row.has_mail:
        _requests.refuse_steers(db, row.place)
    state = "new" if row.state == "new" else "queued"
    claim = Claim(row.key, id, row.number, max(row.fence, above) + 1)
    _set(db, row, owner=me.host, fence=claim.fence, state=state)
    if row.has_begun:  # It may have saved too much to read under the lock.
        return claim, None
    on_new(row.key)
    turn, asked = ask_for_saved(db, claim)
    entries = asked.fetchall()
    is_small = all(content is None for *_, content in entries)
    return claim, saved_in(db, row, turn, entries) if is_small else None


def begin(
    db: Connection, turn: NewTurn, claim: Claim | None, me: Me, commit: Commit, choice: Choice
) -> tuple[Claim, SessionState] | None:
    """Returns None if the turn was stored, but its session has been deleted since."""
    key = turn.session
    locked = lock(db, key) if claim else lock_or_add(db, key)
    asked = ask_for_state(db, key, me.node, turn.id)
    if claim is None:
        claim, row = turn.first_claim, _add_row(db, turn, locked, me.host)
    elif found := row_under(locked, ask_for_row(db, key, turn.id)):
        row = found
    else:
        return None
    row.require(claim, me)
    if row.is_undone:
        raise UndoneError
    before, number = state_in(asked), row.number
    is_new = number != before.last_turn
    if number < before.last_turn or not row.is_current:
        # Numbers must follow the conversation's order. If a later turn got the session first, or
        # the session was reset, this turn moves to a new number.
        number = _renumber(db, row)
    seen_from = row.number if row.has_begun else number
    _make_latest(db, row, me, choice, number=number, added=int(is_new), seen_from=seen_from)
    for stored in bound_ahead(before, choice.runtime, number, choice.attempt).values():
        _put_binding(db, row.session, me.node, choice.runtime, stored)
    running = {"state": "running", "begun": True, "heard": True, "reason": None, "node": me.node}
    running |= {"model": choice.model, "runtime": choice.runtime}
    _apply(db, claim, me, row._replace(is_current=True), commit, **running)
    db.topics.append(turn.id)
    turns = before.turns - (not is_new)  # A turn that goes on has been counted already.
    return replace(claim, number=number), replace(before, turns=turns)


def write(db: Connection, claim: Claim, me: Me, commit: Commit) -> TurnRow | None:
    _apply(db, claim, me, row := hold(db, claim, me), commit)
    if commit.changes.opened:  # Its worker has room for another turn while it waits.
        db.topics += claim.id, WORK
    elif commit.changes.events or commit.changes.steers:
        db.topics.append(claim.id)
    return row


def release(db: Connection, claim: Claim, me: Me, commit: Commit, reason: str | None) -> None:
    if (row := write(db, claim, me, commit)) is None:
        return
    _requests.refuse_steers(db, row.place)
    db.execute(
        f"""UPDATE turns SET owner = NULL, fence = fence + 1, reason = %s, state = CASE
                WHEN state = 'new' THEN state
                WHEN submitted AND NOT interrupted AND {_requests.WAITS_FOR_A_PERSON} THEN 'parked'
                ELSE 'queued' END
            WHERE place = %s""",
        [reason, row.place],
    )
    db.topics += claim.id, WORK


def end(db: Connection, claim: Claim, me: Me, commit: Commit, ending: Ending) -> bool:
    """Returns whether the turn is in the current conversation."""
    _apply(db, claim, me, row := hold(db, claim, me), commit)
    db.topics += claim.id, WORK
    if row is None:
        return False
    result, branch = bare(ending.result), branch_point(row.number, commit.changes, ending.result)
    # The spec goes because its `env` may be secret.
    db.execute(
        """UPDATE turns SET state = 'ended', owner = NULL, spec = NULL, progress = NULL,
               reason = NULL, terms = '', ended_at = clock_timestamp(), heard = %(heard)s,
               idempotency = CASE WHEN %(keeps_key)s THEN idempotency END, status = %(status)s,
               model = %(model)s, runtime = coalesce(%(runtime)s, runtime), steered = %(steered)s,
               error = %(error)s, result = %(result)s, usage = %(usage)s, branch = %(branch)s,
               branch_owner = session, node = CASE WHEN %(has_branch)s THEN %(node)s ELSE node END
           WHERE place = %(place)s""",
        values := {
            **asdict(result),
            **row._asdict(),
            "heard": ending.heard,
            "keeps_key": keeps_its_key(row.state, result),
            "error": result.error and encode(result.error),
            "result": encode(result),
            "usage": encode(ending.usage),
            "branch": branch and encode(branch),
            "has_branch": branch is not None,
            "node": me.node,
        },
    )
    if ending.omissions and row.is_current and not row.is_undone:
        omissions = encode(ending.omissions)
        db.execute("UPDATE sessions SET omissions = %s WHERE id = %s", [omissions, row.session])
    if ending.heard:
        db.execute(
            """UPDATE sessions SET model = %(model)s, runtime = coalesce(%(runtime)s, runtime),
                   updated_at = clock_timestamp()
               WHERE id = %(session)s AND last_turn = %(number)s""",
            values,
        )
    if row.state == "running" and result.runtime:  # It may have fallen back to another runtime.
        db.execute(_VISIT, values)
    if row.has_mail or commit.changes.opened:
        _requests.close_all(db, row.place)
    return row.is_current


def stage(
    db: Connection, claim: Claim, me: Me, after: int, rows: Sequence[_log.Piece], is_first: bool
) -> None:
    """Store events ahead of their commit. No reader sees them until `last_seq` has passed them."""
    if row := hold(db, claim, me):
        if is_first:
            _log.cut(db, row.place, after)
            _set(db, row, last_seq=after, staged=True)
        _log.insert(db, row.place, rows)


def _add_row(db: Connection, turn: NewTurn, locked: Cursor[Any], owner: str | None) -> TurnRow:
    """Store a turn, unless an earlier call did so and could not tell. The session is locked."""
    values = asdict(turn) | {"hash": hashed(turn.session), "owner": owner}
    others = f"SELECT true FROM turns WHERE {OF_SESSION} AND state <> 'ended' AND id <> %(id)s"
    keyed = None if turn.idempotency is None else db.execute(f"{KEYED} AND id <> %(id)s", values)
    unended = db.execute(f"{others} LIMIT 1", values) if turn.alone else None
    db.execute(
        """INSERT INTO turns (id, session, epoch, state, owner, idempotency, digest, terms)
           SELECT %(id)s, id, epoch, CASE WHEN %(is_submitted)s THEN 'new' ELSE 'queued' END,
                  %(owner)s, %(idempotency)s, %(digest)s, %(terms)s
           FROM sessions WHERE key_hash = %(hash)s ON CONFLICT DO NOTHING""",
        values,
    )
    row = row_under(locked, ask_for_row(db, turn.session, turn.id))
    if keyed is not None and (rival := keyed.fetchone()):
        raise key_is_taken(turn, *rival)
    if unended is not None and unended.fetchone():
        raise not_alone(turn.session)
    assert row is not None
    return row


def _leave_to_workers(db: Connection, row: TurnRow, commit: Commit, spec: bytes) -> None:
    _entries.insert(db, row.place, commit.entries)
    _set(db, row, state="queued", submitted=True, spec=spec, owner=None, fence=row.fence + 1)
    db.topics.append(WORK)


def _renumber(db: Connection, row: TurnRow) -> int:
    db.execute("UPDATE entries SET time = statement_timestamp() WHERE turn = %s", [row.place])
    lock_or_add(db, row.key)
    ((number,),) = db.execute(
        """UPDATE turns
           SET number = DEFAULT, epoch = (SELECT epoch FROM sessions WHERE id = session)
           WHERE place = %s RETURNING number""",
        [row.place],
    ).fetchall()
    return int(number)


def _make_latest(db: Connection, row: TurnRow, me: Me, choice: Choice, **values: int) -> None:
    """A thread of another node that has seen the turn's start would miss its rest."""
    db.execute(
        f"""WITH visit AS ({_VISIT}), distrusted AS (
                UPDATE bindings SET unsure = true
                WHERE session = %(session)s AND node <> %(node)s AND covered >= %(seen_from)s
            ), disowned AS (
                UPDATE turns SET owner = NULL, fence = fence + 1
                WHERE session = %(session)s AND state NOT IN ('ended', 'new', 'queued', 'parked')
                  AND place <> %(place)s
            )
            UPDATE sessions SET channel = %(channel)s, node = %(node)s, turns = turns + %(added)s,
                last_turn = %(number)s, branch_turn = NULL
            WHERE id = %(session)s""",
        row._asdict() | me._asdict() | choice._asdict() | values,
    )


def _apply(
    db: Connection, claim: Claim, me: Me, row: TurnRow | None, commit: Commit, **columns: object
) -> None:
    """Store a commit, and set further columns of the turn."""
    changes = commit.changes
    if row and row.is_current:
        for runtime, stored in changes.bindings.items():
            stored = replace(stored, unsure=True) if row.is_undone else stored
            _put_binding(db, row.session, me.node, runtime, stored)
    elif changes.bindings:  # Whoever reset the session may not have known of these threads.
        threads = [(me.node, runtime, each.binding) for runtime, each in changes.bindings.items()]
        add_erasures(db, claim.session, threads)
    if row is None:
        return
    _entries.insert(db, row.place, commit.entries)
    _requests.change(db, row.place, changes)
    if changes.allowed and row.is_current:
        db.execute(
            "UPDATE sessions SET allowed = ARRAY(SELECT DISTINCT unnest(allowed || %s::text[])) "
            "WHERE id = %s",
            [list(changes.allowed), row.session],
        )
    if changes.events:
        columns |= {"last_seq": changes.after + len(changes.events), "staged": False}
    if commit.events:
        if row.is_staged or row.last_seq != changes.after:
            _log.cut(db, row.place, changes.after)
        _log.insert(db, row.place, commit.events)
    if changes.acted is not None:
        columns["acted"] = changes.acted
    if changes.progress is not None:
        columns["progress"] = changes.progress
    if columns:
        _set(db, row, **columns)


def _put_binding(
    db: Connection, session: int, node: str, runtime: str, stored: StoredBinding
) -> None:
    """Store a binding. If that leaves an unsure thread behind, remember it for erasing."""
    values = {"session": session, "node": node, "runtime": runtime, **asdict(stored)}
    db.execute(
        """WITH abandoned AS (
               INSERT INTO left_threads
               SELECT session, node, runtime, thread_hash, binding FROM bindings
               WHERE (session, node, runtime) = (%(session)s, %(node)s, %(runtime)s) AND unsure
                 AND thread_hash <> %(thread)s
               ON CONFLICT (session, node, runtime, thread_hash)
               DO UPDATE SET binding = excluded.binding
           )
           INSERT INTO bindings VALUES (%(session)s, %(node)s, %(runtime)s, %(thread)s, %(binding)s,
                                        %(covered)s, %(unsure)s, %(can_branch)s)
           ON CONFLICT (session, node, runtime) DO UPDATE
           SET (thread_hash, binding, covered, unsure, can_branch) = (excluded.thread_hash,
               excluded.binding, excluded.covered, excluded.unsure, excluded.can_branch)""",
        values | {"thread": hashed(stored.binding.thread), "binding": encode(stored.binding)},
    )


def _set(db: Connection, row: TurnRow, **columns: object) -> None:
    assignments = ", ".join(f"{name} = %s" for name in columns)
    db.execute(f"UPDATE turns SET {assignments} WHERE place = %s", [*columns.values(), row.place])
