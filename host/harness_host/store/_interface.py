"""What the host needs of a store, whatever database is behind it.

Any method may raise `StorageError`. A method is one transaction, unless its work has no bound: then
it goes in short steps, and other sessions' turns come between them. A `key` names a session.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Protocol

from harness_host.store._records import (
    Erasure,
    History,
    Leftovers,
    ListedSession,
    Omission,
    SearchHit,
    SessionInfo,
    SessionState,
    Setup,
    TranscriptEntry,
)
from harness_host.store._turn_records import (
    Answer,
    Changes,
    Claim,
    Ending,
    Entries,
    LogPage,
    Mail,
    NewTurn,
    RecentTurn,
    Request,
    Rewound,
    Saved,
    StoredTurn,
)
from harness_protocol import Binding, Media, TokenUsage, TurnResult

# The topics of `Hosts.listen`. The id of a turn that has changed is a topic too.
WORK = "work"
"""There may be a turn for a worker to take."""
MAIL = "mail"
"""Some turn has an interrupt, a steer or an answer."""
ERASE = "erase"
"""A reset or a delete has left erasures, perhaps for another node."""


class Lease(Protocol):
    @property
    def session(self) -> SessionState | None:
        """The session as it was when the lease was taken, if reading that spared a round trip."""

    def release(self) -> None: ...


OnLease = Callable[[Lease], None]


class Leases(Protocol):
    """Gives a session to one process at a time."""

    async def acquire(self, key: str, on_wait: Callable[[], Awaitable[None]]) -> Lease:
        """Take a session's lease. At each failed try, `on_wait` is awaited, and may raise."""

    async def is_held(self, key: str) -> bool: ...

    async def is_held_here(self, key: str) -> bool:
        """Whether a host of our own node has the lease."""


class Hosts(Protocol):
    """The hosts that share the store."""

    @property
    def losses(self) -> int:
        """How often this host has lost its lease, and with it every claim and session that it had.

        This looks at the clock, so it is right even in the first instant after a freeze.
        """

    @property
    def is_in_touch(self) -> bool:
        """Whether this host's lease is being renewed on time. A silent outage shows here first."""

    async def listen(self, hear: Callable[[str], None]) -> None:
        """Until cancelled, call `hear` with a topic after a commit of any host that bears on it.

        That is only a hint, which can get lost. Whoever waits must also look now and then.
        """

    def working(self) -> AbstractContextManager[None]:
        """Count this host as a worker until the block ends."""

    async def has_worker(self) -> bool: ...

    async def worker_nodes(self) -> set[str]:
        """The nodes that have a live worker. Empty if the store has no `node`."""

    async def preferred_node(self, key: str) -> str | None:
        """The node of a session's last turn, which has its thread, if that has a live worker."""


class Turns(Protocol):
    """The turns of all sessions, with their event logs.

    A method that takes a `Claim` raises `ClaimLostError` if that is out of date, and then changes
    nothing. A claim is only for the host that was given it. If the turn's session has been deleted,
    such a method stores nothing, and raises nothing. One that adds a large turn can fail halfway,
    and its caller must then release the `first_claim`.
    """

    async def add(self, turn: NewTurn, entries: Entries) -> Claim:
        """Store a turn that has not begun. This needs no lease, as no model is shown the turn yet.

        Raises `DuplicateTurnError` if its idempotency key is taken, or `InputError` if that was for
        another message. Raises `BusyError` if the turn must be alone, and is not.
        """

    async def submit(
        self, turn: NewTurn, claim: Claim | None, entries: Entries, spec: bytes
    ) -> None:
        """Leave a turn to the workers. With no claim, this first does what `add` does.

        `spec` is a JSON object. If it has an `env`, `end` erases it as it does a secret answer.
        """

    async def begin(
        self,
        turn: NewTurn,
        claim: Claim | None,
        changes: Changes,
        *,
        channel: str | None,
        model: str,
        runtime: str,
        attempt: str | None = None,
    ) -> tuple[Claim, SessionState] | None:
        """Make a turn its session's latest. With no claim, this first does what `add` does.

        The caller holds the session's lease, so any other turn that is stored as running loses its
        owner. Returns the claim, whose number may have changed, and the session as it was before.
        Returns None if the turn has gone with its session, and raises `UndoneError` after a rewind.

        With the id of an `attempt`, this also stores what `bound_ahead` gives for that session.
        """

    async def write(self, claim: Claim, changes: Changes) -> None:
        """Store changes. A large entry or event appears only once all of it is stored.

        If the session has been reset or deleted since the turn began, bindings become erasures.
        """

    async def end(self, claim: Claim, changes: Changes, ending: Ending) -> bool:
        """Store a turn's last changes and its result in one commit, and withdraw its requests.

        Returns False if the session has been reset or deleted since the turn began.
        """

    async def release(self, claim: Claim, changes: Changes, reason: str | None = None) -> None:
        """Store changes, and give up a turn that has not ended."""

    async def take(
        self, id: str, *, if_ready: bool = False, on_lease: OnLease | None = None
    ) -> tuple[Claim, Saved | None] | None:
        """Claim a turn. None if it has ended, has a live owner, or with `if_ready` is not `ready`.

        What `saved` would give may come along, if that spares a round trip. So may the session's
        lease, if it is free: `on_lease` is then given it, and the caller must release it. Raises
        `UnsureClaimError` if the store cannot tell whether the claim was committed.
        """

    async def saved(self, claim: Claim) -> Saved: ...

    async def find(self, ids: Collection[str]) -> dict[str, StoredTurn]:
        """Those of the turns that are stored."""

    async def unended(
        self, key: str | None = None, *, limit: int | None = None
    ) -> list[StoredTurn]:
        """The turns of one session, or of all, that have not ended, in the order of storing."""

    async def recent(self, key: str, limit: int) -> list[RecentTurn]:
        """A session's last turns, archived or not, oldest first. Compactions are among them."""

    async def check_duplicate(self, turn: NewTurn) -> None:
        """Raise as `add` would for the turn's idempotency key."""

    async def ready(
        self, limit: int, skip: Collection[str], session: str | None = None
    ) -> list[StoredTurn]:
        """The oldest turns that are next in their sessions, have no owner, and are not parked.

        With the key of a `session`, only that one is looked at.
        """

    async def log(self, id: str, after: int) -> LogPage | None:
        """The turn's next events after a sequence number. None if it is not stored."""

    async def result(self, id: str) -> TurnResult | None:
        """The whole result. None if the turn has not ended, or is not stored."""

    async def drop_deltas(self, ended_before: datetime) -> None: ...


class Inbox(Protocol):
    """What any process may send to a turn: interrupts, steers and answers."""

    async def interrupt(self, id: str) -> None:
        """Mark a turn, so that whoever has it or takes it ends it."""

    async def steer(self, id: str, text: str) -> int | None:
        """Leave a message for a turn. Returns the id for `was_steered`.

        Returns None if the turn has ended, or is a compaction.
        """

    async def was_steered(self, steer: int) -> bool | None:
        """Whether the turn took a message. None while its owner has not said.

        A message for a submitted turn that has no owner counts as taken, as the next owner gets it.
        """

    async def requests(self, key: str | None, prefix: str = "") -> list[Request]:
        """The open requests of the sessions with a prefix, or of one of them, oldest first."""

    async def count_open(self) -> int:
        """How many open `requests` all sessions have."""

    async def request(self, id: str, prefix: str = "") -> Request | bool:
        """An open request of a session with the prefix. Otherwise, whether one has had this id."""

    async def answer(self, id: str, answer: Answer) -> bool:
        """Store an answer. False if the request is not open."""

    async def take_answers(
        self, claim: Claim, ids: Sequence[str], changes: Changes
    ) -> dict[str, Answer]:
        """Close requests, store changes, and return the answers that the requests had.

        A secret answer is off the disk by the time this returns, or else among the `leftovers`.
        """

    async def mail(self) -> Mail: ...


class SessionStore(Protocol):
    """The sessions that a host shares with others."""

    @property
    def leases(self) -> Leases: ...
    @property
    def hosts(self) -> Hosts: ...
    @property
    def turns(self) -> Turns: ...
    @property
    def inbox(self) -> Inbox: ...

    @property
    def location(self) -> str:
        """Where the store is, for messages."""

    @property
    def node(self) -> str | None:
        """The id of our state directory if machines can share the store, and otherwise None.

        Native threads are files of one node. So a host is given only the bindings, the branch
        points and the erasures of its own.
        """

    @property
    def is_locked(self) -> bool:
        """Whether another program's lock, or a server that is away, has just kept a write out."""

    def insisting(self, hurried: Callable[[], bool]) -> AbstractContextManager[None]:
        """Shield a block of writes. It waits less for a lock once `hurried` returns True.

        If the host loses its lease meanwhile, the block does not go on under a new one.
        """

    async def identity(self) -> str:
        """What tells this store from every other. It is the same for all hosts that share it."""

    async def check_writable(self) -> None: ...

    async def session_state(self, key: str) -> SessionState: ...

    async def sessions(
        self,
        *,
        prefix: str = "",
        limit: int | None = None,
        after: tuple[datetime, str] | None = None,
    ) -> list[SessionInfo]:
        """Sessions, the one used last first. `after` is the `updated_at` and the key of one."""

    async def transcript(self, key: str, *, archived: bool) -> list[TranscriptEntry]:
        """A session's entries, oldest first. `archived` adds those that were undone or reset.

        A turn that was not submitted, and whose process died, is reported as interrupted.
        """

    async def search(
        self, words: str, *, session: str | None, limit: int, prefix: str = ""
    ) -> list[SearchHit]:
        """The entries that hold all the words, in the sessions with a prefix, newest first."""

    async def history(
        self,
        turn: int,
        *,
        after: int,
        tokens: int,
        summaries_of: str | None,
        omissions: Sequence[Omission] = (),
        data_of: str | None = None,
        own: int = 0,
    ) -> History:
        """The newest entries between two turns that fit in `tokens`, less the `omissions`.

        The turns are given by their numbers. The first `own` entries of `turn` itself count too.
        Only the entries of the runtime `data_of` keep their `provider_data`.
        """

    async def earlier_files(self, turn: int, most_bytes: int) -> tuple[Media, ...]:
        """The `files_of` the history's messages before a turn, newest first, while they fit."""

    async def first_failure(self, turn: int, kind: str) -> int | None:
        """The first turn to fail with this kind, between the last completed turn and `turn`."""

    async def usage(self, *, prefix: str, since: datetime | None) -> dict[str, TokenUsage]:
        """What the turns that have ended used, by model."""

    async def session_usage(self, key: str) -> dict[str, TokenUsage]:
        """The same for one session."""

    async def fork(self, key: str, new_key: str, at: str | None) -> None:
        """Make a session of copies of the turns that have ended, up to the one with the id `at`.

        It appears whole or not at all. Raises `InputError` if there is no such session or turn, if
        that turn was undone or has not ended, or if the new key is taken.
        """

    async def rewind(self, key: str, id: str, *, only_last: bool = False) -> Rewound:
        """Undo a turn and the later ones, and mark those that have not ended as interrupted.

        If any had begun, every binding becomes unsure, as does each that they store later. Raises
        `InputError` if the turn is not in the session's present conversation, or with `only_last`
        if another turn follows it.
        """

    async def set_model(self, key: str, model: str | None) -> None:
        """Store the model for a session's later turns, or with None forget it."""

    async def setup(self, key: str) -> Setup | None:
        """A session's setup, or None if there is no such session."""

    async def set_setup(self, key: str, setup: Setup) -> None:
        """Replace a session's setup. This stores the session, even if it has no turn yet."""

    async def sessions_in(
        self, workspace: str | None, *, limit: int, after: tuple[datetime, str] | None = None
    ) -> list[ListedSession]:
        """Like `sessions`, but those whose setup has this workspace, or with None any."""

    async def opening(self, key: str) -> str:
        """The start of the text of the conversation's first entry. No attachment is read."""

    async def reset(self, key: str, runtimes: Iterable[str] = ()) -> dict[str, Binding] | None:
        """Start afresh. Returns the dropped bindings, or None if there is no such session.

        This records an erasure for each binding, for each thread that was left behind, and for
        each of `runtimes` that has no binding.
        """

    async def hide(
        self, key: str, runtimes: Iterable[str] = (), *, idle_since: datetime | None = None
    ) -> int | None:
        """The quick half of a delete. Returns the session's id for `wipe`, if there was one.

        With `idle_since`, a session stays if it was used since, or has a turn that may go on.
        """

    async def wipe(self, session: int) -> bool:
        """Take a deleted session's text off the disk. False if a reader keeps some of it there."""

    async def empty_log(self) -> bool:
        """Empty the database's own log, which keeps deleted rows. False if it is being read."""

    async def erasures(self, key: str) -> tuple[Erasure, ...]: ...

    async def clear_erasures(self, done: Iterable[Erasure]) -> None: ...

    async def leftovers(self, *, elsewhere: bool = False) -> Leftovers:
        """What is left to erase. That of other nodes is listed only if `elsewhere` is true."""

    async def aclose(self) -> None: ...
