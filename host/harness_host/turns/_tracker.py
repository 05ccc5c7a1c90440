"""Following and stopping stored turns, wherever they run."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import TYPE_CHECKING

import anyio

from harness_host._background import Background
from harness_host.store._interface import OnLease, SessionStore
from harness_host.store._turn_records import (
    Changes,
    Claim,
    ClaimLostError,
    LogPage,
    StoredTurn,
    UnsureClaimError,
)
from harness_host.store._turn_states import is_being_ended, must_end
from harness_host.turns._shared_reads import Finder, SharedCalls
from harness_host.turns._wakeups import POLL_SECONDS, Alarm, Wakeups
from harness_protocol import Secrets, Tasks, TurnResult, Waits
from harness_protocol.deadlines import CALL_STOP_SECONDS, HOST_STOP_SECONDS
from harness_protocol.errors import StorageError

if TYPE_CHECKING:
    from harness_host.turns._saved import SavedTurn

PERSON = "a person's answer"
NO_WORKER = "a worker, and none is running; start one with `harness-host worker` or `host.work()`"
_LONGEST_RETRY_SECONDS = 5


class Tracker:
    """Works on turns through the store alone. A turn that is not stored comes back as None.

    Nobody watches over the processes that run turns. Instead, whoever looks at a turn and finds
    that it may not go on stores its end. `require_open` raises once the host has closed.

    Callers share their queries, so the store's work does not grow with the number of readers.
    """

    def __init__(
        self,
        store: SessionStore,
        *,
        wakeups: Wakeups,
        secrets: Secrets,
        tasks: Tasks,
        background: Background,
        require_open: Callable[[], None],
        runs_turns: Callable[[], bool],
    ) -> None:
        self._store, self._turns, self._wakeups = store, store.turns, wakeups
        self._tasks, self._background, self._require_open = tasks, background, require_open
        self._secrets = Secrets(secrets)  # The keys, without other sessions' secret answers.
        self._disowned: deque[Claim] = deque()
        self._finder = Finder(lambda ids: self._turns.find(ids))
        self._endings: SharedCalls[None] = SharedCalls(tasks, runs_turns)
        self._results: SharedCalls[TurnResult | None] = SharedCalls(tasks, runs_turns)
        self._pages: SharedCalls[LogPage | None] = SharedCalls(tasks, runs_turns)
        self._seen: dict[Alarm, StoredTurn] = {}
        self._is_polling = False
        self._reading = 0  # The waiters that are not asleep.
        # Told the session of each turn that we end without running it, as the next may be ready.
        self.on_end: Callable[[str], None] = lambda session: None

    async def let_readers_finish(self) -> None:
        """Before the host closes, let those who wait for its last turns see their ends."""
        self._wakeups.wake_all()
        with anyio.move_on_after(CALL_STOP_SECONDS):
            while (
                self._reading
                or self._pages.is_handing_out
                or self._results.is_handing_out
                or any(alarm.is_set for alarm in self._seen)
            ):
                await anyio.sleep(0.002)

    async def find(self, id: str) -> StoredTurn | None:
        """A turn as it is stored. Unlike `look`, this never ends it."""
        self._require_open()
        return await self._finder.find(id)

    async def look(self, id: str) -> StoredTurn | None:
        turn = await self.find(id)
        if turn is None or turn.state == "ended" or turn.is_owned or not must_end(turn):
            return turn

        async def end() -> None:
            if saved := await self.take(id):
                await self.hand_back(saved)

        await self._endings.call(id, lambda: self._background.run(end))
        return await self._finder.find(id)

    async def end_abandoned(self, session: str) -> None:
        """End those of a session's turns that may not go on, or wait for whoever is doing so."""
        for turn in await self._turns.unended(session):
            may_end = not turn.is_owned and (turn.has_begun or not turn.is_submitted)
            fresh = await self.look(turn.id) if may_end else turn
            if fresh and is_being_ended(fresh):
                with anyio.move_on_after(HOST_STOP_SECONDS):
                    await self.wait(turn.id, lambda turn: not is_being_ended(turn))

    async def wait(self, id: str, until: Callable[[StoredTurn], bool]) -> StoredTurn | None:
        """Wait until the turn meets a condition, or has ended."""
        self._require_open()
        with self._wakeups.alarm(id) as alarm, self._counting(1):
            try:
                while (turn := await self.look(id)) and not (turn.state == "ended" or until(turn)):
                    self._seen[alarm] = turn
                    if not self._is_polling:
                        self._is_polling = True
                        Context().run(self._tasks.spawn, self._poll)
                    # A turn whose tool waits here must not keep the awaited one from running.
                    with self._counting(-1), Waits.current().stepping_aside():
                        await alarm.wait()
            finally:
                self._seen.pop(alarm, None)
        return turn

    async def wait_result(self, id: str) -> TurnResult | None:
        async def wait_result() -> TurnResult | None:
            await self.wait(id, lambda turn: False)
            with self._counting(1):
                return await self._turns.result(id)

        self._require_open()
        return await self._results.call(id, wait_result)

    async def read(self, id: str, after: int) -> LogPage | None:
        """Wait for the events after a sequence number, or for the turn's end.

        Other readers may get the same page, so it must not be changed.
        """

        async def read() -> LogPage | None:
            while turn := await self.wait(id, lambda turn: turn.last_seq > after):
                with self._counting(1):
                    page = await self._turns.log(turn.id, after)
                if page is None or page.events or page.is_last:
                    return page
            return None

        self._require_open()
        return await self._pages.call(id, read, after)

    async def interrupt(self, id: str) -> None:
        """Stop a turn, and wait for its end."""
        if (turn := await self.look(id)) and turn.state != "ended":
            await self._store.inbox.interrupt(id)
            await self.wait(id, lambda turn: False)

    async def interrupt_submitted(self, session: str) -> None:
        """Stop a session's submitted turns. The wait for those that are running has a bound."""
        turns = [turn for turn in await self._turns.unended(session) if turn.is_submitted]
        for turn in reversed(turns):  # Or a worker would start each as the one before it ends.
            await self._store.inbox.interrupt(turn.id)
        for turn in turns:
            with anyio.move_on_after(HOST_STOP_SECONDS):
                await self.wait(turn.id, lambda turn: False)

    async def steer(self, id: str, text: str) -> bool:
        self._require_open()
        text = self._secrets.redact(text)
        with self._wakeups.alarm(id) as alarm:
            if (
                not await self.look(id)
                or (steer := await self._store.inbox.steer(id, text)) is None
            ):
                return False
            while (is_taken := await self._store.inbox.was_steered(steer)) is None:
                await alarm.wait(POLL_SECONDS)
                self._require_open()
        return is_taken

    async def current(self, session: str) -> StoredTurn | None:
        """The session's turn that has begun and not ended."""
        for unended in await self._turns.unended(session):
            if (
                unended.has_begun
                and (turn := await self.look(unended.id))
                and turn.state != "ended"
            ):
                return turn
        return None

    async def submitted_ahead(self, session: str, line: Collection[str]) -> StoredTurn | None:
        """The submitted turn that must end before any of the turns in this host's `line` may run.

        With no worker, a turn that has not begun holds up nobody, since that wait might never end.
        """
        is_ahead = await self._store.hosts.has_worker()
        for turn in await self._turns.unended(session):
            is_ahead = is_ahead and turn.id not in line
            fresh = turn.is_submitted and (is_ahead or turn.has_begun) and await self.look(turn.id)
            if fresh and fresh.state != "ended":
                return fresh
        return None

    async def waits_for(self, turn: StoredTurn) -> str | None:
        """What keeps a turn from running, in words."""
        if turn.state != "queued":
            return PERSON if turn.state == "waiting" else None
        if turn.is_submitted and not await self._store.hosts.has_worker():
            return NO_WORKER
        if turn.reason:
            return f"another worker, because the last one {turn.reason}"
        first = await self._turns.unended(turn.session, limit=1)
        if first and first[0].id != turn.id:
            return f"turn {first[0].id}, which is ahead of it in its session"
        return "a free worker" if turn.is_submitted else "its session"

    async def take(
        self, id: str, *, if_ready: bool = False, on_lease: OnLease | None = None
    ) -> "SavedTurn | None":
        """Claim a turn and load it. If the caller were cancelled, the claim could get lost."""
        from harness_host.turns._saved import SavedTurn

        try:
            taken = await self._turns.take(id, if_ready=if_ready, on_lease=on_lease)
        except UnsureClaimError as error:
            self.disown(error.claim)
            raise
        if taken is None:
            return None
        claim, saved = taken
        try:
            return await SavedTurn.load(self._turns, claim, saved)
        except ClaimLostError:
            return None
        except BaseException:
            self.disown(claim)
            raise

    async def hand_back(self, saved: "SavedTurn", reason: str | None = None) -> None:
        """End a turn that we have taken, if it must end, and else leave it to the workers."""
        try:
            with suppress(ClaimLostError):
                if saved.must_end:
                    await saved.end(self._turns)
                    self.on_end(saved.stored.session)
                else:
                    await self._turns.release(saved.claim, Changes(), reason)
        except BaseException:
            self.disown(saved.claim)
            raise

    def disown(self, claim: Claim) -> None:
        """Give up a claim as soon as the store allows, so that the turn does not seem to run on."""
        self._disowned.append(claim)
        if len(self._disowned) == 1:
            with suppress(RuntimeError):  # asyncio is exiting, and has cancelled our task group.
                self._tasks.spawn(self._release_disowned)

    async def _release_disowned(self) -> None:
        pause = POLL_SECONDS / 2
        while self._disowned:
            try:
                with suppress(ClaimLostError):
                    await self._turns.release(self._disowned[0], Changes())
                self._disowned.popleft()
            except StorageError:
                await anyio.sleep(pause := min(2 * pause, _LONGEST_RETRY_SECONDS))

    @contextmanager
    def _counting(self, change: int) -> Iterator[None]:
        self._reading += change
        try:
            yield
        finally:
            self._reading -= change

    async def _poll(self) -> None:
        """Look at all the awaited turns with one query. A process that dies wakes nobody."""
        try:
            while self._seen:
                await anyio.sleep(POLL_SECONDS)
                seen, found = dict(self._seen), {}
                with suppress(StorageError):  # Each waiter then looks for itself, and is told.
                    found = await self._turns.find({turn.id for turn in seen.values()})
                for alarm, turn in seen.items():
                    if found.get(turn.id) != turn:
                        alarm.set()
        finally:
            self._is_polling = False
