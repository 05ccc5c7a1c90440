"""Writing one turn to the store, in order.

Each commit is flushed to the disk, so a turn waits for as few as the promises allow.

Before its prompt goes out, the store must have:

- its message, or the agent could act on a message of which there is no record;
- its idempotency key, and for a submitted turn that it may have acted, or it could run twice;
- its binding, or another process would take its own copy of the thread to be up to date, and the
  next turn would send the thread this message again.

Before its caller has the result, the store must have that. All else is written behind, while the
model works.

A harness names its binding only when it is about to send the prompt. But if it `binds_again`, that
is the session's last one with a new revision, so we store it with the commit before. It is taken
back unless the harness soon names just that one. Such a turn therefore waits for two commits.
"""

import math
from collections.abc import Awaitable, Callable, Sequence, Sized
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from harness_host._background import Timers
from harness_host.selection._selector import Selection
from harness_host.store import SessionState
from harness_host.store._interface import SessionStore
from harness_host.store._lost_lease import lost_lease
from harness_host.store._turn_records import (
    Answer,
    Bindings,
    Changes,
    Claim,
    ClaimLostError,
    Ending,
    NewTurn,
    UndoneError,
)
from harness_host.store._turn_states import bound_ahead
from harness_host.turns._control import Stopper
from harness_host.turns._event_log import EventLog
from harness_host.turns._masking import masked
from harness_protocol import Entry, Secrets, Tasks
from harness_protocol.errors import StorageError
from harness_protocol.events import TurnEnded

T = TypeVar("T")

# An entry is written at once, but those that follow within this time share one commit.
_COMMIT_GAP_SECONDS = 0.02
# Events wait this long for an entry or for the turn's end, whose commit they can share.
_EVENT_GAP_SECONDS = 0.05
# A busy host's turns store their events less often: each turn adds to the gap, up to a number of
# turns. It adds more on a server, where writes cannot share a commit.
_GAP_SECONDS_PER_TURN, _GAP_SECONDS_PER_TURN_ON_A_SERVER, _MOST_COUNTED_TURNS = 0.001, 0.005, 100
_RETRY_SECONDS = 1
# A binding that was stored ahead stays no longer unless its harness names it. Until then a kill of
# the host leaves the turn as if it had come just before the prompt went out.
_BIND_SECONDS = 0.25
# Tool calls can come faster than they are stored. This limits what a kill of the host then loses.
_MOST_UNWRITTEN = 200


class TurnWriter:
    """Collects a turn's changes, and stores them with secrets masked. A one-off has no `turn`.

    Once the turn has a `claim`, changes are written in the background, and the methods that wait
    take along whatever is unwritten. If the claim or the host's lease is lost, the turn is stopped.

    Even a turn that is stopped stores what it has, so writes are shielded from cancellation. But
    once it is stopped, they wait only briefly for another program's lock or for a server that is
    away. A submitted turn has no caller to hear of that, so it goes on trying up to the time
    `patient_until`.
    """

    def __init__(
        self,
        turn: NewTurn | None,
        store: SessionStore,
        events: EventLog,
        secrets: Secrets,
        stopper: Stopper,
        tasks: Tasks,
        timers: Timers,
    ) -> None:
        self.turn, self._store, self._events = turn, store, events
        self._secrets, self._stopper, self._tasks, self._timers = secrets, stopper, tasks, timers
        self.claim: Claim | None = None
        self.attempt_to_bind: str | None = None  # The latest attempt, if it may be bound ahead.
        self.is_open = False  # The turn has a claim, and has not begun to end.
        self.is_done = False  # The store knows that we have let go of the turn.
        self.is_submitted = turn is not None and turn.is_submitted
        self.patient_until = math.inf if self.is_submitted else -math.inf
        self.has_acted = self.was_cleared = self._has_failed = False
        self._entries: dict[int, Entry] = {}
        self._changes = Changes()
        self._stored_as_denied: set[int] = set()
        self._ahead: Bindings = {}  # What the store has, and the next commit would take back.
        self._in_order = anyio.Lock(fast_acquire=True)  # Or an old entry could replace a newer one.
        self._is_writing_behind = False
        self._due_at, self._rested_at, self._burst_ends_at = math.inf, -math.inf, -math.inf
        self._losses = store.hosts.losses

    @property
    def stray_claim(self) -> Claim | None:
        """The claim that we may still have after the turn is over, because a write failed."""
        if self.turn is None or self.is_done:
            return None
        return self.claim or (self.turn.first_claim if self._has_failed else None)

    @property
    def has_lease(self) -> bool:
        """Whether the turn depends on a lease that can run out while this process lives."""
        return self.turn is not None and self._store.node is not None

    def require_lease(self) -> None:
        """Stop the turn and raise `ClaimLostError`, if the host has since lost its lease."""
        if self.turn is not None and self._store.hosts.losses != self._losses:
            self.is_done = True
            self._stopper.stop(error := lost_lease(self._store.location))
            raise error

    def pace_events(self, turns: Sized) -> None:
        """Store events in larger batches, the more `turns` the host has."""
        per_turn = _GAP_SECONDS_PER_TURN_ON_A_SERVER if self.has_lease else _GAP_SECONDS_PER_TURN

        def write_soon() -> None:
            gap = per_turn * min(len(turns), _MOST_COUNTED_TURNS)
            self._write_within(max(gap, _EVENT_GAP_SECONDS))

        if self.turn is not None:
            self._events.on_event = write_soon

    def open(self, claim: Claim) -> None:
        self.claim, self.is_open = claim, True

    def put_entry(self, position: int, entry: Entry) -> None:
        self._entries[position] = entry
        # The end of the turn usually follows its answer at once, and can share its commit.
        self._write_within(_COMMIT_GAP_SECONDS if entry.phase == "final" else 0)
        if len(self._entries) == _MOST_UNWRITTEN // 2 and not self._is_writing_behind:
            self._timers.set(self._start_writing, -math.inf)  # Or a burst would have to wait.

    def drop_entries(self) -> None:
        self._entries.clear()

    def put(self, *, within: float = 0, **changes: Any) -> None:
        """Add to the fields of the next `Changes`, which are to be written `within` that time."""
        if self.turn is not None:
            self._changes = _joined(self._changes, Changes(**changes))
            self._write_within(within)

    async def flush(self, **changes: Any) -> None:
        """Wait until these changes and all earlier ones are on disk. Raises `StorageError`."""
        if self.is_open:
            self.put(within=math.inf, **changes)
            await self._insist(self._write_changes)

    async def bind(self, bindings: Bindings) -> None:
        """Wait until these bindings are on disk. Raises `StorageError`."""
        if bindings != self._ahead:
            await self.flush(bindings=bindings)
        elif self.is_open:
            self.require_lease()
            self._changes.bindings = self._ahead = {}

    async def before_attempt(self, session: SessionState, runtime: str) -> None:
        """Like `before_acting`, for an attempt of a submitted turn that can act without asking."""
        assert self.claim is not None
        ahead = bound_ahead(session, runtime, self.claim.number, self.attempt_to_bind)
        self.put(within=math.inf, bindings=ahead)
        try:
            await self.before_acting()
        finally:
            self._take_back(ahead, session)
        self._ahead = ahead

    async def before_acting(self) -> None:
        """Store all that is recorded, and that the turn may have acted. Raises `StorageError`.

        In a burst of tool calls only the first waits, and the others are written behind, for as
        long as the store keeps up. But a call that is stored as not run always waits, since that
        record is about to become false. So does each call of a turn that can outlive its process.
        """
        may_go_on = (
            (now := anyio.current_time()) < self._burst_ends_at
            and len(self._entries) <= _MOST_UNWRITTEN
            and self._entries.keys().isdisjoint(self._stored_as_denied)
        )
        if self.is_submitted:
            self.has_acted = True
            await self.flush(acted=True)
        elif not may_go_on:
            await self.flush()
            now = anyio.current_time()
        self.require_lease()
        self._burst_ends_at = now + _COMMIT_GAP_SECONDS

    async def reserve(self) -> None:
        """Store the turn, but not its message yet. This takes its idempotency key."""
        assert self.turn is not None
        with self._store.insisting(self._is_hurried):
            self.require_lease()
            self.open(await self._store.turns.add(self.turn, {}))

    async def store_waiting(self) -> None:
        """Store the message of a turn that has not begun, unless that has been done."""

        async def add(changes: Changes) -> None:
            assert self.turn is not None
            self.open(await self._store.turns.add(self.turn, changes.entries))

        if self.turn is not None and self._entries:
            await self._insist(self._write_changes if self.claim else add)

    async def begin(self, chosen: Selection, entries: Sequence[Entry]) -> SessionState:
        """Store the turn as its session's latest, and return the session as it was before."""
        if (turn := self.turn) is None:
            return SessionState()
        channel, model, runtime = chosen.channel, chosen.model, chosen.runtime
        store = partial(
            self._store.turns.begin, turn, channel=channel, model=model, runtime=runtime
        )
        # A submitted turn has a later commit for its binding.
        attempt = None if self.is_submitted else self.attempt_to_bind

        async def begin(changes: Changes) -> SessionState:
            claim = self.claim
            while (begun := await store(claim, changes, attempt=attempt)) is None:
                if self.is_submitted:
                    raise ClaimLostError(f"the session of turn {turn.id} has been deleted")
                # Its session was deleted while it waited, so it begins a new conversation.
                message = {at: masked(entry, self._secrets) for at, entry in enumerate(entries)}
                claim, changes = None, replace(changes, entries=message)
            claim, session = begun
            self.open(claim)
            self._ahead = bound_ahead(session, runtime, claim.number, attempt)
            self._take_back(self._ahead, session)
            return session

        try:
            return await self._insist(begin)
        except UndoneError:  # The rewind has interrupted the turn, which had yet to hear of that.
            self._stopper.stop()
            await anyio.lowlevel.checkpoint()
            raise

    async def take_answers(self, ids: Sequence[str]) -> dict[str, Answer]:
        """Close requests, and return the answers that reached the store first."""
        if self.claim is None or not self.is_open:
            return {}
        return await self._insist(partial(self._store.inbox.take_answers, self.claim, ids))

    async def end(self, ending: Ending, last_event: TurnEnded, bindings: Bindings) -> None:
        """Store the result and the last event, with all that is still unwritten."""
        if self._close():
            await self._insist(self._ending(ending, last_event, bindings), is_last=True)

    async def end_late(self, ending: Ending, last_event: TurnEnded, bindings: Bindings) -> None:
        """Try again after `end` has failed. This can be cancelled."""
        await self._write(self._ending(ending, last_event, bindings), is_last=True)

    async def release(self, reason: str | None) -> None:
        """Store all that is unwritten, and leave the turn to a later worker."""
        if claim := self._close():
            release = partial(self._store.turns.release, claim, reason=reason)
            await self._insist(release, is_last=True)

    def mask_unwritten(self) -> None:
        """Mask secrets now in what will be written after the turn has let go of its own."""
        self._entries = {at: masked(entry, self._secrets) for at, entry in self._entries.items()}

    def _take_back(self, ahead: Bindings, session: SessionState) -> None:
        """Have the next commit put the session's bindings in place of those that went ahead."""
        if ahead:
            self.put(
                within=_BIND_SECONDS, bindings={each: session.bindings[each] for each in ahead}
            )

    def _close(self) -> Claim | None:
        """Stop writing in the background. Returns the claim, if there is one to write with."""
        was_open, self.is_open = self.is_open, False
        self._timers.clear(self._start_writing)
        return self.claim if was_open else None

    def _ending(
        self, ending: Ending, last_event: TurnEnded, bindings: Bindings
    ) -> Callable[[Changes], Awaitable[None]]:
        async def end(changes: Changes) -> None:
            assert self.claim is not None
            events = [event for event in changes.events if not isinstance(event, TurnEnded)]
            last = {**changes.bindings, **bindings}
            changes = replace(changes, events=[*events, last_event], bindings=last)
            self.was_cleared = not await self._store.turns.end(self.claim, changes, ending)

        return end

    def _is_hurried(self) -> bool:
        return self._stopper.stopped

    async def _write_changes(self, changes: Changes) -> None:
        if self.claim and self.is_open and changes != Changes(after=changes.after):
            await self._store.turns.write(self.claim, changes)

    async def _insist(self, write: Callable[[Changes], Awaitable[T]], is_last: bool = False) -> T:
        while True:
            try:
                with self._store.insisting(self._is_hurried):
                    return await self._write(write, is_last)
            except StorageError:
                self._has_failed = True
                is_patient = anyio.current_time() < self.patient_until
                waits = is_patient and (is_last or not self._stopper.stopped)
                if self.is_done or not (waits and self._store.is_locked):
                    if self.is_submitted:  # If it was stopped, that is why it ends, not the lock.
                        await anyio.lowlevel.checkpoint_if_cancelled()
                    raise

    async def _write(self, write: Callable[[Changes], Awaitable[T]], is_last: bool = False) -> T:
        """Give `write` all that is unwritten. If it fails, that stays unwritten."""
        async with self._in_order:
            self.require_lease()
            entries, changes, self._changes = dict(self._entries), self._changes, Changes()
            self._ahead = {}
            self._stored_as_denied |= {at for at in entries if entries[at].status == "denied"}
            events = self._events.unwritten(is_final=is_last)
            whole = replace(
                changes,
                entries={at: masked(entry, self._secrets) for at, entry in entries.items()},
                events=events,
                after=self._events.written,
            )
            was_open = self.is_open or self.claim is None
            try:
                outcome = await write(whole)
            except BaseException as error:
                self._changes = _joined(changes, self._changes)
                if isinstance(error, ClaimLostError):
                    self.is_done = True
                    self._stopper.stop(error)
                raise
            if not (was_open or is_last):  # The turn has begun to end, so nothing was written.
                self._changes = _joined(changes, self._changes)
                return outcome
            for position, entry in entries.items():
                if self._entries.get(position) is entry:
                    del self._entries[position]
            # The last events stay in memory, for a reader that comes as the host closes.
            self._events.mark_written(0 if is_last else len(events))
            self.is_done |= is_last
            return outcome

    def _write_within(self, seconds: float) -> None:
        # In a burst the next write is already due as soon as it may be.
        if not self.is_open or seconds == math.inf or self._due_at <= self._rested_at:
            return
        self._due_at = min(self._due_at, max(anyio.current_time() + seconds, self._rested_at))
        if not self._is_writing_behind:
            self._timers.set(self._start_writing, self._due_at)

    def _start_writing(self) -> None:
        self._is_writing_behind = True
        self._tasks.spawn(self._write_behind)

    async def _write_behind(self) -> None:
        self._due_at, rest = math.inf, _COMMIT_GAP_SECONDS
        try:
            if self.is_open and not self.is_done:
                await self._write(self._write_changes)
        except StorageError:  # If this lasts, `end` reports it.
            self._due_at, rest = -math.inf, _RETRY_SECONDS
        self._is_writing_behind, self._rested_at = False, anyio.current_time() + rest
        if self.is_open and not self.is_done and self._due_at < math.inf:
            self._timers.set(self._start_writing, max(self._due_at, self._rested_at))


def _joined(first: Changes, second: Changes) -> Changes:
    """Two sets of changes as one, apart from their entries and events."""
    return Changes(
        bindings={**first.bindings, **second.bindings},
        acted=first.acted if second.acted is None else second.acted,
        progress=second.progress or first.progress,
        opened=(*first.opened, *second.opened),
        deferred=(*first.deferred, *second.deferred),
        withdrawn=(*first.withdrawn, *second.withdrawn),
        steers={**first.steers, **second.steers},
        allowed=(*first.allowed, *second.allowed),
    )
