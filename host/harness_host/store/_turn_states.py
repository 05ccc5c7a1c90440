"""The rules on where a turn is in its life, which every store and every host must share."""

from harness_host.store._turn_records import StoredTurn, TurnState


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
