"""What workflows and activities send each other. Temporal keeps all of it, so it has only ids.

Histories outlive a release, and two releases run side by side during a deploy. So no field may be
renamed or removed, and a new one needs a default.
"""

from dataclasses import dataclass, field
from typing import Literal

RUN_TURN = "run_turn"
SETTLE = "settle"
SWEEP = "sweep"


@dataclass(frozen=True)
class Wake:
    """The signal that a session may have a turn to run.

    `turn` is any of the session's turns, by which a worker finds the session. `node` is the node to
    try first. A reminder comes from a sweep, and does not mean that anything has changed.
    """

    turn: str
    node: str | None = None
    is_reminder: bool = False


@dataclass(frozen=True)
class Start:
    """A workflow's input. `queues` is the prefix of its store's task queues.

    The limits are here, and not in the workflow's code, so that changing one cannot break a replay.
    `due` is the work that the workflow's previous run has left to this one.
    """

    queues: str
    heartbeat_seconds: float
    node_seconds: float
    idle_seconds: float
    retry_seconds: float
    most_events: int
    due: list[Wake] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    """What a worker found in a session, or did there.

    - `idle`: no turn can run until something happens, such as a submit or an answer.
    - `ready`: `turn` can run, best on `node`.
    - `held`: a host may still have a turn of the session.
    - `full`: the worker had no room.
    - `left`: `worker`, on `node`, lacks something that the turn needs. `nodes` have workers.
    - `failed`: the worker could not use the store.
    """

    state: Literal["idle", "ready", "held", "full", "left", "failed"]
    turn: str | None = None
    node: str | None = None
    worker: str | None = None
    nodes: list[str] = field(default_factory=list)
