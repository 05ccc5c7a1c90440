"""The queries that read where turns are in their lives."""

from collections.abc import Collection, Iterable
from typing import Any

from psycopg import Cursor

from harness_host.store._postgres import _entries, _requests
from harness_host.store._postgres._claims import (
    CLAIMED,
    IN_ORDER,
    IS_OWNED,
    LIVE,
    OF_SESSION,
    Me,
    TurnRow,
    ask_for_row,
)
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._text import hashed
from harness_host.store._turn_records import Claim, NewTurn, RecentTurn, Saved, StoredTurn
from harness_host.store._turn_states import key_is_taken, session_deleted, stored_turn

KEYED = f"SELECT id, digest FROM turns WHERE {OF_SESSION} AND idempotency = %(idempotency)s"
"""The turn that has an idempotency key."""

_REQUESTS = "SELECT count(*) FROM requests WHERE turn = place AND requests.state"
_COLUMNS = f"""
    {IS_OWNED}, turns.id, key, state, submitted, interrupted, begun, acted, fence, last_seq,
    ({_REQUESTS} = 'open'), ({_REQUESTS} = 'answered'), turns.model, turns.runtime, terms, reason"""
# With OFFSET, the planner cannot trade a look-up for each turn for a pass over all parked turns.
_OTHERS = (
    "SELECT FROM turns AS other WHERE other.session = turns.session AND other.state <> 'ended'"
)
IS_READY = f"""
    state <> 'parked' AND NOT {IS_OWNED} AND (
        begun OR NOT EXISTS ({_OTHERS} AND other.place < turns.place OFFSET 0)
        AND NOT EXISTS ({_OTHERS} AND other.begun OFFSET 0)
    )"""


def find(db: Connection, ids: Collection[str]) -> dict[str, StoredTurn]:
    # A fork's copy of a turn stands in for the original only once that has been deleted.
    where = "turns.id = ANY (%(ids)s::text[]) ORDER BY copied DESC, place"
    return {turn.id: turn for turn in _select(db, where, ids=list(ids))}


def unended(db: Connection, key: str | None, limit: int | None) -> list[StoredTurn]:
    return _oldest(db, "state <> 'ended'", key, limit=limit)


def recent(db: Connection, key: str, limit: int) -> list[RecentTurn]:
    rows = db.execute(
        f"""SELECT turns.id, CASE WHEN idempotency IS NULL THEN '' ELSE digest END, state = 'ended',
                   undone OR turns.epoch <> sessions.epoch, heard
            FROM {LIVE} WHERE {OF_SESSION} AND {IN_ORDER}
            ORDER BY turns.epoch DESC, number DESC LIMIT %(limit)s""",
        {"hash": hashed(key), "limit": limit},
    ).fetchall()
    return [RecentTurn(*row) for row in reversed(rows)]


def ready(db: Connection, limit: int, skip: Collection[str], key: str | None) -> list[StoredTurn]:
    state = "IN ('new', 'queued', 'running')" if key is None else "<> 'ended'"
    where = f"state {state} AND turns.id <> ALL (%(skip)s::text[]) AND {IS_READY}"
    return _oldest(db, where, key, limit=limit, skip=list(skip))


def check_duplicate(db: Connection, turn: NewTurn) -> None:
    values = {"hash": hashed(turn.session), "idempotency": turn.idempotency}
    if row := db.execute(KEYED, values).fetchone():
        raise key_is_taken(turn, *row)


def saved(db: Connection, claim: Claim, me: Me) -> Saved:
    with db.pipeline():
        asked, rest = ask_for_row(db, claim.session, claim.id), ask_for_saved(db, claim)
    if (found := asked.fetchone()) is None:
        raise session_deleted(claim)
    (row := TurnRow(*found)).require(claim, me)
    return saved_in(db, row, *rest)


def ask_for_saved(db: Connection, claim: Claim) -> tuple[Cursor[Any], Cursor[Any]]:
    """The turn's own row and its entries, for `saved_in`."""
    turn = db.execute(
        f"SELECT spec, progress, {_COLUMNS} FROM {LIVE} WHERE {CLAIMED}",
        {"hash": hashed(claim.session), "id": claim.id},
        binary=True,
    )
    return turn, _entries.ask_for_all(db, claim.session, claim.id)


def saved_in(db: Connection, row: TurnRow, turn: Cursor[Any], entries: Iterable[Any]) -> Saved:
    ((spec, progress, is_owned, *columns),) = turn.fetchall()
    return Saved(
        turn=stored_turn(columns, is_owned=is_owned),
        spec=spec,
        progress=progress,
        entries=[_entries.load(db, *entry) for entry in entries],
        requests=_requests.untaken(db, row.place) if row.has_mail else [],
        steers=_requests.kept_steers(db, row.place) if row.has_mail else [],
    )


def _oldest(db: Connection, where: str, key: str | None, **values: object) -> list[StoredTurn]:
    if key is not None:
        where, values["hash"] = f"{OF_SESSION} AND {where}", hashed(key)
    return _select(db, f"{where} ORDER BY place LIMIT %(limit)s", **values)


def _select(db: Connection, where: str, **values: object) -> list[StoredTurn]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM {LIVE} WHERE {where}", values)
    return [stored_turn(row, is_owned=is_owned) for is_owned, *row in rows]
