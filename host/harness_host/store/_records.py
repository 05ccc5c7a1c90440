"""What the store gives back."""

from datetime import datetime
from typing import Literal

from harness_protocol import Binding, Entry, ErrorInfo, Record


class SessionInfo(Record, frozen=True):
    """A stored session. `model` and `runtime` ran its last turn; `turns` counts since its reset."""

    key: str
    channel: str | None
    model: str | None
    runtime: str | None
    turns: int
    created_at: datetime
    updated_at: datetime


class TranscriptEntry(Entry, frozen=True, kw_only=True):
    """An entry with the facts of its turn. An `archived` one is from before a reset."""

    turn_id: str
    time: datetime
    model: str | None
    runtime: str | None
    turn_status: Literal["running", "completed", "failed", "interrupted"]
    turn_error: ErrorInfo | None = None
    archived: bool = False


class SearchHit(Record, frozen=True):
    """An entry that holds all the words searched for."""

    session: str
    turn_id: str
    role: str
    text: str
    time: datetime
    archived: bool


class StoredBinding(Record, frozen=True):
    """A binding, and the number of the last turn that its thread has seen.

    It is `unsure` from when history is handed to the thread until the model answers there. An
    unsure thread is not resumed: if the handover failed, part of the conversation would be
    forgotten in silence.
    """

    binding: Binding
    covered: int
    unsure: bool = False


class Omission(Record, frozen=True):
    """A part of the conversation that one model is no longer given, because it refused it.

    That is the attachments of the turns with the numbers `first` to `last`. With `text`, it is also
    their user messages and tool results.
    """

    model: str
    first: int
    last: int
    text: bool = False


class SessionState(Record, frozen=True):
    """What a turn needs to know of its session. The defaults describe one that is not stored.

    `has_erasures` says that an earlier conversation under its key is not erased yet. Only
    `Turns.begin` sets it. `has_submitted` says that it has a submitted turn that has not ended.
    """

    channel: str | None = None
    chosen_model: str | None = None
    runtime: str | None = None
    turns: int = 0
    last_turn: int = 0
    bindings: dict[str, StoredBinding] = {}
    omissions: tuple[Omission, ...] = ()
    has_erasures: bool = False
    has_submitted: bool = False


class Erasure(Record, frozen=True):
    """A call of `Harness.reset` that has yet to succeed.

    It is `postponed` while the session's new conversation has a thread on the same runtime, which
    the call might erase too.
    """

    session: str
    runtime: str
    binding: Binding | None
    postponed: bool


class Leftovers(Record, frozen=True):
    """What resets and deletes have left to do. `deleted` has the ids of sessions to `wipe`."""

    erasures: tuple[Erasure, ...]
    deleted: tuple[int, ...]


class History(Record, frozen=True):
    """Entries, oldest first. `cut` says that some did not fit, and `omitted` what they lack."""

    entries: tuple[Entry, ...] = ()
    cut: bool = False
    omitted: frozenset[Omission] = frozenset()
