"""The rules on where a turn is in its life, which every store and every host must share."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from harness_host.store._records import SessionState
from harness_host.store._turn_records import (
    Bindings,
    Changes,
    Claim,
    ClaimLostError,
    DuplicateTurnError,
    KeyTakenError,
    NewTurn,
    StoredTurn,
    TurnState,
)
from harness_protocol import Binding, TurnResult
from harness_protocol.errors import BusyError


def stored_turn(row: Sequence[Any], *, is_owned: bool) -> StoredTurn:
    """A turn from a row with the columns that are named below."""
    id, key, state, submitted, interrupted, begun, acted, fence, last_seq, *rest = row
    unanswered, answered, model, runtime, terms, reason = rest
    return StoredTurn(
        id=id,
        session=key,
        state=public_state(state, is_owned=is_owned, waits=bool(unanswered)),
        is_new=state == "new",
        is_submitted=bool(submitted),
        is_owned=is_owned,
        is_interrupted=bool(interrupted),
        has_begun=bool(begun),
        has_acted=bool(acted),
        fence=fence,
        last_seq=last_seq,
        open_requests=unanswered,
        answered_requests=answered,
        model=model,
        runtime=runtime,
        terms=terms,
        reason=reason,
    )


def public_state(state: str, *, is_owned: bool, waits: bool) -> TurnState:
    """What callers are told of a turn whose row has this state. It `waits` if a request is open.

    A row is `new` while a submit is under way, then `queued`, `running`, `parked` or `ended`. A
    parked turn is kept apart from the queued ones so that an idle worker need not look at it.
    """
    if state == "ended":
        return "ended"
    if waits:
        return "waiting"
    return "running" if state == "running" and is_owned else "queued"


def must_end(turn: StoredTurn) -> bool:
    """Whether a turn that has no owner may not go on. This is the rule for a dead worker.

    A turn that waits for a person goes on from there, whatever it did before. Any other would have
    to start again, which it may only if it has not acted.
    """
    if turn.is_interrupted or not turn.is_submitted:
        return True
    return turn.has_acted and not (turn.open_requests or turn.answered_requests)


def is_being_ended(turn: StoredTurn) -> bool:
    """Whether a host has taken a turn over, and has done so only to store its end."""
    return turn.is_owned and turn.fence > 0 and turn.state != "running" and must_end(turn)


def is_abandoned(turn: StoredTurn, *, is_busy: bool) -> bool:
    """Whether a turn that has not ended has lost the process without which it cannot go on.

    `is_busy` says whether anyone holds the lease on its session.
    """
    if turn.is_submitted:
        return False
    return not turn.is_owned or is_being_ended(turn) or (turn.has_begun and not is_busy)


def keeps_its_key(state: str, result: TurnResult) -> bool:
    """Whether a turn that ends from this state keeps its idempotency key.

    A submit that was cut short never gave its caller a turn, so the caller may try the key again.
    """
    return state != "new" or result.steered


def bound_ahead(session: SessionState, runtime: str, number: int, attempt: str | None) -> Bindings:
    """The binding that an attempt of the turn `number` will store if it only goes on in its thread.

    There is none unless that thread has the whole conversation, since a crash must not leave it on
    record as having history that it was never given.
    """
    stored = session.bindings.get(runtime)
    if attempt is None or stored is None or stored.unsure or stored.covered != session.last_turn:
        return {}
    binding = replace(stored.binding, revision=attempt)
    return {runtime: replace(stored, binding=binding, covered=number)}


def branch_point(number: int, last: Changes, result: TurnResult) -> Binding | None:
    """The binding with which a turn completes, if its thread ends with it and can be branched."""
    stored = last.bindings.get(result.runtime or "")
    if result.status != "completed" or stored is None or stored.unsure:
        return None
    return stored.binding if stored.can_branch and stored.covered == number else None


def key_is_taken(turn: NewTurn, id: str, digest: str) -> Exception:
    """What to raise if the turn with this id and digest has the new turn's idempotency key."""
    if digest == turn.digest:
        return DuplicateTurnError(id)
    error = KeyTakenError(
        f"that idempotency_key belongs to turn {id} of session {turn.session}, which has "
        "another prompt; use a new key for a new message"
    )
    error.id = id
    return error


def not_alone(key: str) -> BusyError:
    return BusyError(f"session {key} has a turn that has not ended; try again when it has")


def claim_lost(claim: Claim) -> ClaimLostError:
    return ClaimLostError(f"turn {claim.id} has ended, or another process has taken it over")


def session_deleted(claim: Claim) -> ClaimLostError:
    return ClaimLostError(f"the session of turn {claim.id} has been deleted")
