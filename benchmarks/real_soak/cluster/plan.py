"""What befalls the cluster. The seed fixes it."""

import random
from typing import NamedTuple

from benchmarks.real_soak.durable.plan import Blow
from benchmarks.real_soak.plan import draw_kinds

# How long a fault lasts, from least to most, in leases.
BRIEFLY, PAST_THE_LEASE = (0.05, 0.3), (1.2, 1.6)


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
