"""What each session will submit, and what befalls the workers. The seed fixes both."""

import random
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from benchmarks.real_soak.plan import Act, draw_kinds, spread

PARK_SECONDS = 1
TICKS = (0, 0, 2, 8)

Tool = Literal["look_up", "mark", "guarded_mark", "command", "guarded_command"]

# How often each kind of job is drawn, and the tools that each reply of its model calls.
KINDS: dict[str, tuple[float, list[list[Tool]]]] = {
    "talk": (12, []),
    "look up": (4, [["look_up"]]),
    "host tool": (8, [["mark"]]),
    "command": (4, [["command"]]),
    "approve": (10, [["guarded_mark"]]),
    "approve a command": (6, [["guarded_command"]]),
    "act, then approve": (6, [["mark"], ["guarded_mark"]]),
    "approve two in a row": (4, [["guarded_mark"], ["guarded_mark"]]),
    "approve two at once": (4, [["guarded_mark", "guarded_mark"]]),
    "approve beside a tool": (3, [["mark", "guarded_mark"]]),
}
# How often each fault is drawn. One "in a commit" waits until the worker has the write lock.
FAULTS = {"kill": 3, "kill in a commit": 2, "freeze": 2, "freeze in a commit": 0.7, "drain": 4}


class Call(Struct, frozen=True):
    """One tool call. If it has an effect, it leaves a mark under its `id`, and `ticks` more."""

    id: str
    tool: Tool
    ticks: int = 0

    @property
    def is_guarded(self) -> bool:
        return self.tool.startswith("guarded")

    @property
    def is_native(self) -> bool:
        return self.tool.endswith("command")

    @property
    def is_long(self) -> bool:
        return self.ticks > max(TICKS)

    @property
    def has_effect(self) -> bool:
        return self.tool != "look_up"

    @property
    def result(self) -> str:
        return f"{self.id}result"


class Job(Act, frozen=True):
    """One submitted turn. It is sent once the job `lead` places before it has ended.

    `repeat` says when a second process submits it with the same key. Each desk gives its value in
    `answers` to every request of the turn, after about `seconds`. The `disturbance` comes `delay`
    seconds after `moment`.
    """

    replies: tuple[tuple[Call, ...], ...] = ()
    lead: int = 1
    repeat: Literal["at once", "after its end"] | None = None
    answers: tuple[bool, ...] = (True,)
    disturbance: Literal["interrupt", "steer"] | None = None

    @property
    def calls(self) -> list[Call]:
        return [call for reply in self.replies for call in reply]


class Blow(NamedTuple):
    """A fault that comes `pause` seconds after so many `turns` have ended, in all.

    Faults by the clock would leave a slow machine no time for turns. A freeze lasts for `seconds`.
    """

    kind: str
    turns: float
    pause: float
    victim: float
    """From 0 to 1: which of the workers that are well."""
    seconds: float


def make_plan(sessions: int, turns: int, runtimes: Sequence[str], seed: int) -> list[list[Job]]:
    """Each session's jobs. Every runtime gets every kind of job, if it has enough turns."""
    chance, homes = random.Random(seed), spread(sessions, runtimes)
    weights = {kind: weight for kind, (weight, _) in KINDS.items()}
    plan: list[list[Job]] = [[] for _ in homes]
    for runtime in runtimes:
        owners = [n % sessions for n in range(turns) if homes[n % sessions] == runtime]
        for session, kind in zip(owners, draw_kinds(weights, len(owners), chance), strict=True):
            plan[session].append(_draw_job(Act(session, len(plan[session]), runtime, kind), chance))
    return plan


def blows(seed: int, gap: float) -> Iterator[Blow]:
    """Faults without end, `gap` turns apart on average. Each dozen has every kind."""
    chance, turns = random.Random(seed), 0.0
    while True:
        for kind in draw_kinds(FAULTS, 12, chance):
            # The longer freezes outlast the 5 s for which a write waits for the store's lock.
            seconds = chance.uniform(5.5, 8) if "commit" in kind else chance.uniform(0.2, 8)
            yield Blow(kind, turns, chance.uniform(0, 1), chance.random(), seconds)
            turns += chance.uniform(0, 2 * gap)


def _draw_job(act: Act, chance: random.Random) -> Job:
    ids = (f"{act.id}c{number}" for number in range(10))
    replies = tuple(
        tuple(Call(next(ids), tool, chance.choice(TICKS)) for tool in tools)
        for tools in KINDS[act.kind][1]
    )
    moments = ["start", "text", *(["tool"] if replies else [])]
    moments += ["approval"] * 2 if "approve" in act.kind else []
    # An answer comes at once, just as its turn is being parked, or well after that.
    waits = [0, PARK_SECONDS + chance.uniform(-0.3, 0.3), chance.uniform(0, 4 * PARK_SECONDS)]
    return Job(
        act.session,
        act.number,
        act.runtime,
        act.kind,
        moment=chance.choice(moments),
        delay=round(chance.choice([0, chance.uniform(0, 0.1), chance.uniform(0, 2)]), 3),
        seconds=round(chance.choice(waits), 3),
        replies=replies,
        lead=chance.choice([1, 2, 3]),
        repeat=chance.choices([None, "at once", "after its end"], [7, 2, 1])[0],
        answers=chance.choices([(True,), (False,), (True, True), (True, False)], [6, 1, 2, 2])[0],
        disturbance=chance.choices([None, "interrupt", "steer"], [7, 1.5, 1.5])[0],
    )
