"""The states that a turn goes through in the process that runs it."""

from enum import Enum, auto


class State(Enum):
    """Where a turn is in its life."""

    NEW = auto()
    """Its spec is being checked. Nothing is stored yet."""
    QUEUED = auto()
    """Its message is stored, and it waits for another turn to leave the session."""
    STARTING = auto()
    """It has the session, and its runtime is being selected."""
    RUNNING = auto()
    """Its attempts run. If it has a session, it is stored as that session's latest turn."""
    SETTLING = auto()
    """Its result is being stored, and the plugins are being told."""
    ENDED = auto()
    """Its result is final, and whoever waits for it is woken."""


# A turn can be refused, fail or be stopped at any point, so every early state leads to SETTLING.
NEXT_STATES = {
    State.NEW: (State.QUEUED, State.STARTING, State.SETTLING),
    State.QUEUED: (State.STARTING, State.SETTLING),
    State.STARTING: (State.RUNNING, State.SETTLING),
    State.RUNNING: (State.SETTLING,),
    State.SETTLING: (State.ENDED,),
    State.ENDED: (),
}
