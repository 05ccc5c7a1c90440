"""What the sessions submit, and what befalls the cluster. The seed fixes both."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.real_soak.durable.plan import Blow, Call, Job, make_plan
from benchmarks.real_soak.marks import TICK_SECONDS
from benchmarks.real_soak.plan import draw_kinds

# How long a fault lasts, from least to most, in leases.
BRIEFLY, PAST_THE_LEASE = (0.05, 0.3), (1.2, 1.6)
# The share of each tool's calls that last for `LONG_LEASES`. A shorter call would be over before a
# lease could run out, whether or not anything stopped it.
LONG_CALLS = {"command": 0.6, "mark": 0.05, "guarded_mark": 0.02}
LONG_LEASES = 1.5


class Kind(NamedTuple):
    """A kind of fault: how often it is drawn, what is done, to which servers, and for how long."""

    weight: float
    action: str
    servers: tuple[str, ...] = ()
    leases: tuple[float, float] = (0, 0)


KINDS = {
    "kill": Kind(5, "kill"),
    "power off": Kind(2, "power off"),
    "drain": Kind(3, "drain"),
    "rolling deploy": Kind(1, "deploy"),
    "freeze briefly": Kind(2, "freeze", leases=BRIEFLY),
    "freeze past the lease": Kind(4, "freeze", leases=PAST_THE_LEASE),
    "cut briefly": Kind(2, "cut", ("postgres", "temporal"), BRIEFLY),
    "cut past the lease": Kind(3, "cut", ("postgres", "temporal"), PAST_THE_LEASE),
    "cut from PostgreSQL": Kind(1, "cut", ("postgres",), PAST_THE_LEASE),
    "cut from Temporal": Kind(1, "cut", ("temporal",), PAST_THE_LEASE),
    "restart PostgreSQL": Kind(1, "stop", ("postgres",), (0, 0.1)),
    "crash PostgreSQL": Kind(1, "crash", ("postgres",), (0, 0.1)),
    "stop PostgreSQL past the lease": Kind(0.2, "stop", ("postgres",), (1.1, 1.2)),
    "restart Temporal": Kind(1, "stop", ("temporal",), (0, 0.1)),
    "crash Temporal": Kind(1, "crash", ("temporal",), (0, 0.6)),
}


def make_jobs(
    sessions: int, turns: int, runtimes: Sequence[str], lease: float, seed: int
) -> list[list[Job]]:
    """The jobs of the soak on one machine, with some calls that outlast a lease."""
    chance, ticks = random.Random(seed), round(LONG_LEASES * lease / TICK_SECONDS)

    def lengthen(call: Call) -> Call:
        is_long = chance.random() < LONG_CALLS.get(call.tool, 0)
        return replace(call, ticks=ticks) if is_long else call

    return [
        [replace(job, replies=tuple(tuple(map(lengthen, r)) for r in job.replies)) for job in jobs]
        for jobs in make_plan(sessions, turns, runtimes, seed)
    ]


def make_blows(count: int, turns: int, lease: float, seed: int) -> list[Blow]:
    """Faults that are spread evenly over the turns. They are of every kind, if there are enough."""
    chance = random.Random(seed)
    kinds = draw_kinds({name: kind.weight for name, kind in KINDS.items()}, count, chance)
    return [
        Blow(
            name,
            turns=turns * (number + 1) // (count + 2),
            pause=chance.uniform(0, 1),
            victim=chance.random(),
            seconds=lease * chance.uniform(*KINDS[name].leases),
        )
        for number, name in enumerate(kinds)
    ]
