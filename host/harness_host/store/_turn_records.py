"""What the store is told of a turn, and what it gives back."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from harness_host._errors import ConflictError
from harness_host.store._records import Omission, StoredBinding
from harness_protocol import Answers, Approval, Entry, Question, Record, TokenUsage, TurnResult
from harness_protocol.errors import StorageError
from harness_protocol.events import AnyEvent

TurnState = Literal["queued", "running", "waiting", "ended"]
Answer = bool | Literal["always"] | Answers
Entries = Mapping[int, Entry]
"""Some of a turn's entries, by their position in the turn."""
Bindings = Mapping[str, StoredBinding]
"""Some of a session's bindings, by runtime."""
COMPACTION = "compaction"
"""The `terms` of a compaction, which no message can join."""


class NewTurn(Record, frozen=True, kw_only=True):
    """A turn that is about to be stored.

    `idempotency`, `digest` and `terms` are hashes: of its idempotency key, of its message, and of
    what a message must have in common with it to join it. A turn that must be `alone` is refused
    if its session has another that has not ended.
    """

    id: str
    session: str
    is_submitted: bool = False
    idempotency: str | None = None
    digest: str = ""
    terms: str = ""
    alone: bool = False

    @property
    def first_claim(self) -> "Claim":
        """With this, a turn whose storing failed halfway can be released."""
        return Claim(self.session, self.id, number=0, fence=0)


class Claim(Record, frozen=True):
    """The right to write a turn. `number` gives the turn's place in its conversation.

    `fence` is the fencing token. It rises whenever the turn changes hands, and a write with an
    older one is refused. So a host that was taken for dead cannot overwrite its successor's work.
    """

    session: str
    id: str
    number: int
    fence: int


class Request(Record, frozen=True, kw_only=True):
    """An `approval`, or else `questions`, that a turn has put to a person.

    The model had seen the turn's entries before `position`. `can_run` says that the approval holds
    a call of a host tool with its true arguments, so that any worker can run it. `grants` are the
    consent that a yes gives if the call has to be made again, and `action` is the hash that the
    answer `always` allows. A request `is_deferred` once no handler is going to answer it.
    """

    id: str
    session: str | None
    turn_id: str
    approval: Approval | None = None
    questions: tuple[Question, ...] = ()
    position: int = 0
    can_run: bool = False
    grants: tuple[str, ...] = ()
    action: str | None = None
    is_deferred: bool = False
    answer: Answer | None = None


class Changes(Struct, kw_only=True):
    """What one commit adds to a turn. Writing the same changes twice does no harm.

    `events` follow the one with the sequence number `after`. `acted` records whether the turn may
    have acted. `progress` replaces what the next worker needs to know. `opened` are new requests,
    and `deferred` and `withdrawn` are the ids of earlier ones. `steers` says of each `Steer`, by
    its id, whether the turn took it. `allowed` adds to those of the `SessionState`.
    """

    entries: Entries = {}
    events: Sequence[AnyEvent] = ()
    after: int = 0
    bindings: Bindings = {}
    acted: bool | None = None
    progress: bytes | None = None
    opened: Sequence[Request] = ()
    deferred: Sequence[str] = ()
    withdrawn: Sequence[str] = ()
    steers: Mapping[int, bool] = {}
    allowed: Sequence[str] = ()


class Ending(Struct, kw_only=True):
    """How a turn ended. It is in the history of later turns only if it was `heard`.

    `usage` is by model. Any `omissions` replace the session's.
    """

    result: TurnResult
    heard: bool
    usage: Mapping[str, TokenUsage] = {}
    omissions: Sequence[Omission] = ()


class StoredTurn(Record, frozen=True, kw_only=True):
    """A turn as any process sees it.

    It `is_new` while its submit is under way, and `is_owned` while a host that is alive has a claim
    on it. `answered_requests` are those whose answer it has yet to take. `reason` is why the last
    worker that took it left it again.
    """

    id: str
    session: str
    state: TurnState
    is_new: bool
    is_submitted: bool
    is_owned: bool
    is_interrupted: bool
    has_begun: bool
    has_acted: bool
    fence: int
    last_seq: int
    open_requests: int
    answered_requests: int
    model: str | None
    runtime: str | None
    terms: str
    reason: str | None


class RecentTurn(Record, frozen=True):
    """A turn without its content. `digest` is that of its `NewTurn`, if it has kept its key.

    It `is_archived` if it was undone, or precedes a reset. It `was_heard` once a model has read it.
    """

    id: str
    digest: str
    has_ended: bool
    is_archived: bool
    was_heard: bool


class Steer(Record, frozen=True):
    """A message for a turn, from any process."""

    id: int
    turn_id: str
    text: str


class Saved(Struct, kw_only=True):
    """What a turn has left for whoever takes it next. A turn that was not submitted has no `spec`.

    `requests` are those that are open or have an answer to take. `steers` came while nobody had
    the turn.
    """

    turn: StoredTurn
    spec: bytes | None
    progress: bytes | None
    entries: list[Entry]
    requests: list[Request]
    steers: list[Steer]


class LogPage(Struct):
    """Some of a turn's events, with their sequence numbers. None follow a page that `is_last`."""

    events: list[tuple[int, AnyEvent]]
    is_last: bool


class Mail(Struct):
    """What waits for the turns that this host owns.

    `interrupted` has ids of turns. `requests` says of each request that is still to be taken
    whether it has its answer.
    """

    interrupted: list[str]
    steers: list[Steer]
    requests: dict[str, bool]


class Rewound(Record, frozen=True):
    """How many turns a rewind has undone, and the ids of those among them that have yet to end."""

    count: int
    unended: tuple[str, ...]


class DuplicateTurnError(Exception):
    """The session already has the turn `id` with that idempotency key, and the same message."""

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self.id = id


class KeyTakenError(ConflictError):
    """The session already has the turn `id` with that idempotency key, but another message."""

    id: str


class UndoneError(Exception):
    """A rewind has undone the turn, so it may not begin."""


class UnsureClaimError(StorageError):
    """Taking a turn has failed, but the `claim` may have been stored. Release it to be sure."""

    def __init__(self, message: str, claim: Claim) -> None:
        super().__init__(message)
        self.claim = claim


class ClaimLostError(StorageError):
    """The turn has ended or changed hands, so a write with this claim was refused."""
