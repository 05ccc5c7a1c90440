"""What the store gives back."""

from datetime import datetime
from typing import Literal

from harness_protocol import Access, Binding, Branch, Entry, ErrorInfo, Media, Record, Thinking

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class SessionInfo(Record, frozen=True):
    """A stored session. `model` and `runtime` ran its last turn; `turns` counts since its reset."""

    key: str
    channel: str | None
    model: str | None
    runtime: str | None
    turns: int
    created_at: datetime
    updated_at: datetime


class Setup(Record, frozen=True):
    """Where an editor last opened a session, and what was chosen for it. None is no choice.

    `model` is the one that `set_model` stores.
    """

    workspace: str | None = None
    model: str | None = None
    access: Access | None = None
    thinking: Thinking | None = None


class ListedSession(Record, frozen=True):
    """A session whose `Setup` has a workspace."""

    key: str
    workspace: str
    updated_at: datetime


class TranscriptEntry(Entry, frozen=True, kw_only=True):
    """An entry with the facts of its turn. An `archived` one was undone, or precedes a reset."""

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
    forgotten in silence. A rewind makes every thread unsure. `can_branch` is the contract's
    `branch`.
    """

    binding: Binding
    covered: int
    unsure: bool = False
    can_branch: bool = False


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
    `has_files` says that a message of the conversation has `files_of`. `allowed` are the hashes of
    the actions that need no more approval. From a fork or a rewind until a turn begins, `branches`
    has the point from which the runtime of the last kept turn can go on. `model` and `runtime` are
    those of its last turn. Only `Turns.begin` sets `is_alone`: the other turns have all ended.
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
    has_files: bool = False
    allowed: frozenset[str] = frozenset()
    branches: dict[str, Branch] = {}
    model: str | None = None
    is_alone: bool = False


class Erasure(Record, frozen=True):
    """A call of `Harness.reset` that has yet to succeed.

    It is `postponed` while the session's new conversation has a thread on the same runtime, which
    the call might erase too. `node` has the thread's files, if machines can share the store.
    """

    session: str
    runtime: str
    binding: Binding | None
    postponed: bool
    node: str | None = None


class Leftovers(Record, frozen=True):
    """What resets and deletes have left to do. `deleted` has the ids of sessions to `wipe`.

    `erasures` are those of our own node, and `elsewhere` those that only other nodes can carry out.
    """

    erasures: tuple[Erasure, ...]
    deleted: tuple[int, ...]
    elsewhere: tuple[Erasure, ...] = ()


class History(Record, frozen=True):
    """Entries, oldest first. `cut` says that some did not fit, and `omitted` what they lack."""

    entries: tuple[Entry, ...] = ()
    cut: bool = False
    omitted: frozenset[Omission] = frozenset()


def files_of(entry: Entry) -> list[Media]:
    """What a user has attached to a message, apart from the images that models take."""
    return [m for m in entry.media if entry.role == "user" and m.mime_type not in _IMAGE_TYPES]
