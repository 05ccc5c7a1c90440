"""What the supervisor and the worker tell each other, as lines of JSON.

Times are read from the wall clock, which a shell command can read too.
"""

import time
from typing import Any

from msgspec import Struct, field

from benchmarks.real_soak.plan import Act


class Setup(Struct):
    """The first line that a worker gets. `commands` starts each runtime's program."""

    loop: str
    folder: str
    config: dict[str, Any]
    commands: dict[str, list[str]]


class Wave(Struct, tag=True):
    """An order to play these acts: all sessions at once, and each one's acts in order."""

    sessions: list[list[Act]]


class Read(Struct, tag=True):
    """An order to report the transcripts of these sessions."""

    keys: list[str]


class Close(Struct, tag=True):
    """An order to close the host. The worker stays, so that its exit cannot hide a stray child."""


Order = Wave | Read | Close


class Record(Struct, tag=True, kw_only=True):
    at: float = field(default_factory=time.time)


class Began(Record):
    act: str


class Opened(Record):
    """The host has accepted the act's turn."""

    act: str
    turn_id: str


class Stopped(Record):
    """The turn was asked to stop."""

    act: str


class Asked(Record):
    """The turn asked for an approval."""

    act: str


class Approved(Record):
    act: str


class Signalled(Record):
    """The children with these ids are about to get `signal`."""

    act: str
    signal: str
    pids: list[int]


class Released(Record):
    """The frozen children run again, or the host has reaped the killed ones."""

    act: str


class Ended(Record, kw_only=True):
    """How a turn or a compaction ended. `ends` counts its `turn_ended` events."""

    act: str
    status: str
    ends: int = 1
    error_kind: str | None = None
    error: str = ""
    text: str = ""
    streamed: str = ""
    thread: str | None = None
    replay_safe: bool = False
    notices: list[str] = []


class Done(Record):
    """The whole act is over. `raised` is an exception that the host should not have raised."""

    act: str
    raised: str | None = None


class StoredEntry(Struct):
    """A transcript entry. For a tool call, `text` holds the arguments and then the result."""

    turn_id: str
    turn_status: str
    role: str
    text: str
    status: str | None = None
    archived: bool = False


class Transcript(Record):
    key: str
    entries: list[StoredEntry]


class Rest(Record):
    """The worker has carried out its order, and this is what it holds now."""

    memory_mib: float
    descriptors: int
    children: int


AnyRecord = (
    Began
    | Opened
    | Stopped
    | Asked
    | Approved
    | Signalled
    | Released
    | Ended
    | Done
    | Transcript
    | Rest
)
