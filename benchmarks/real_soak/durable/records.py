"""What the supervisor and its processes tell each other, as lines of JSON."""

import logging
import sys

import msgspec
from msgspec import Struct

from benchmarks.real_soak import records
from benchmarks.real_soak.durable.plan import Job
from benchmarks.real_soak.records import Record, Transcript
from harness_host import events


class Setup(records.Setup):
    """The first line that a process gets. On SIGTERM, a worker drains for `drain` seconds."""

    name: str
    seed: int
    state_dir: str
    drain: float = 0


def read_setup() -> Setup:
    """The first thing that each process does. Its log gets the same clock as its records."""
    logging.basicConfig(format="%(created).3f %(levelname)s %(message)s")
    return msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup)


class Order(Struct, tag=True):
    job: Job
    turn_id: str = ""


class Submit(Order):
    pass


class Follow(Order):
    """An order to read the turn's log to its end."""


class Attend(Order):
    """An order to give `value` to each request of the turn."""

    value: bool = True


class Disturb(Order):
    pass


class Inspect(Order):
    """An order to report the turn as it is stored, without waiting for its end."""


AnyOrder = Submit | Follow | Attend | Disturb | Inspect


class Ready(Record):
    """A worker has opened its host."""


class Raised(Record):
    """The host raised an exception that it should not have."""

    traceback: str


class LockedOut(Record):
    """A call failed with a `storage` error, and is made again."""

    message: str


class Submitted(Record):
    job: str
    turn_id: str


class Took(Record):
    """A worker is about to run the turn, or to go on with it."""

    turn_id: str


class Saw(Record):
    job: str
    seq: int
    event: events.AnyEvent


class Answered(Record):
    """From `since` on, a desk tried to answer a request. `was_first` is what it was told."""

    job: str
    request: str
    call: str
    value: bool
    since: float
    was_first: bool


class Interrupting(Record):
    job: str


class Steered(Record):
    job: str
    was_taken: bool


class Inspected(Record):
    """`state` is followed by what the turn waits for, if anything."""

    job: str
    state: str


AnyRecord = (
    Ready
    | Raised
    | LockedOut
    | Submitted
    | Took
    | Saw
    | Answered
    | Interrupting
    | Steered
    | Inspected
    | Transcript
)
