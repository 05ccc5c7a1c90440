"""What each session will do. The same seed gives the same plan."""

import random
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

# Each runtime's share of the sessions. A Claude CLI child serves one session and is slow to start,
# so it gets few. Of 150 it still gets more than the 16 children that may run at once.
RUNTIMES = {"codex-floor": 4, "codex": 5, "claude-cli": 2, "embedded": 4}

# How often each kind of act is drawn. One signal to a Codex child hits every session on it.
KINDS = {
    "talk": 36,
    "host tool": 9,
    "command": 9,
    "steer": 3,
    "approve": 4,
    "deny": 3,
    "approve slowly": 2,
    "interrupt approval": 3,
    "interrupt": 8,
    "cancel": 4,
    "time out": 3,
    "compact": 3,
    "reset": 2,
    "delete": 2,
    "reset midway": 1,
    "delete midway": 1,
    "kill child": 0.2,
    "freeze": 0.3,
    "freeze and interrupt": 0.3,
}
HOUSEKEEPING = {"compact", "reset", "delete"}
SIGNALS = {"kill child", "freeze", "freeze and interrupt"}
APPROVALS = {"approve", "deny", "approve slowly", "interrupt approval"}
INTERRUPTS = {"interrupt", "interrupt approval", "freeze and interrupt"}
STOPS = INTERRUPTS | {"cancel", "time out", "reset midway", "delete midway"}

Moment = Literal["start", "text", "tool", "approval"]


class Act(Struct, frozen=True):
    """One thing that a session does: a turn, or a piece of housekeeping.

    If the act disturbs its turn, it does so `delay` seconds after `moment`. `seconds` is how long a
    child stays frozen, or a person takes to approve.
    """

    session: int
    number: int
    runtime: str
    kind: str
    tool: Literal["command", "host"] | None = None
    moment: Moment = "start"
    delay: float = 0
    seconds: float = 0

    @property
    def id(self) -> str:
        """One word, with which every text of this act begins."""
        return f"soak{self.session}x{self.number}"

    @property
    def key(self) -> str:
        return f"session-{self.session}"

    @property
    def model(self) -> str:
        name = "claude-sonnet-4-5" if self.runtime == "claude-cli" else "gpt-5.5"
        return f"for-{self.runtime}/{name}"

    @property
    def is_turn(self) -> bool:
        return self.kind not in HOUSEKEEPING

    @property
    def deletes(self) -> bool:
        return self.kind.startswith("delete")

    @property
    def clears(self) -> bool:
        """Whether the session has a new conversation after this act."""
        return self.kind.startswith(("reset", "delete"))


def make_plan(sessions: int, turns: int, runtimes: Sequence[str], seed: int) -> list[list[Act]]:
    """Each session's acts. Every runtime gets every kind of act, if it has enough turns."""
    chance = random.Random(seed)
    homes = spread(sessions, runtimes)
    plan: list[list[Act]] = [[] for _ in homes]
    for runtime in runtimes:
        owners = [n % sessions for n in range(turns) if homes[n % sessions] == runtime]
        kinds = {k: w for k, w in KINDS.items() if runtime != "embedded" or k not in SIGNALS}
        for session, kind in zip(owners, draw_kinds(kinds, len(owners), chance), strict=True):
            acts = plan[session]
            # Housekeeping comes after a turn, so that it has something to work on.
            for part in ("talk", kind) if kind in HOUSEKEEPING else (kind,):
                acts.append(Act(session, len(acts), runtime, part, **_draw_details(part, chance)))
    return plan


def spread(sessions: int, runtimes: Sequence[str]) -> list[str]:
    """Each session's runtime. The next session goes to the one that is furthest below its share."""
    homes: list[str] = []
    for _ in range(sessions):
        homes.append(min(runtimes, key=lambda runtime: homes.count(runtime) / RUNTIMES[runtime]))
    return homes


def draw_kinds(weights: Mapping[str, float], count: int, chance: random.Random) -> list[str]:
    """Each kind once, if there is room for that, and the rest by weight."""
    kinds = chance.sample(list(weights), min(count, len(weights)))
    kinds += chance.choices(list(weights), list(weights.values()), k=count - len(kinds))
    chance.shuffle(kinds)
    return kinds


def _draw_details(kind: str, chance: random.Random) -> dict[str, object]:
    tool = chance.choice(["command", "command", "host"])
    delay = round(chance.choice([0, chance.uniform(0, 0.05), chance.uniform(0, 1)]), 3)
    # A freeze outlasts the 3 s in which a turn must stop, and is far from a request's 30 s.
    seconds = round(chance.uniform(4, 8), 1)
    match kind:
        case "host tool" | "steer":
            return {"tool": "host"}
        case "command":
            return {"tool": "command"}
        case "approve" | "deny":
            return {"tool": tool}
        case "approve slowly":
            return {"tool": tool, "seconds": seconds}
        case "interrupt approval":
            return {"tool": tool, "moment": "approval", "delay": delay}
        case "time out":
            return {"tool": tool, "delay": round(chance.uniform(0.01, 2), 3)}
        case "freeze and interrupt":
            # The delay lets the turn's first request reach the frozen child.
            moment, delay = chance.choice(["start", "tool"]), round(chance.uniform(0.3, 0.8), 3)
            return {"tool": "command", "moment": moment, "delay": delay, "seconds": seconds}
        case _ if kind in STOPS | SIGNALS:
            moment = chance.choice(["start", "text", "tool"])
            return {"tool": tool, "moment": moment, "delay": delay, "seconds": seconds}
    return {}
