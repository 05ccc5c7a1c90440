"""Resetting and deleting sessions, and seeing to it that their text is erased in the end."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from harness_host._background import Background
from harness_host._harnesses import Harnesses
from harness_host.store import Erasure
from harness_host.store._interface import ERASE, SessionStore
from harness_host.turns._histories import Histories
from harness_host.turns._lines import Lines, Ticket
from harness_host.turns._tracker import Tracker
from harness_host.turns._wakeups import Wakeups
from harness_protocol import Secrets, Tasks, run_in_thread
from harness_protocol.errors import BusyError, HostError, StorageError

_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 300
_LEASE_WAIT_SECONDS = 0.1  # Long enough for someone who only looks whether the session is busy.
_PRUNED_AT_ONCE = 100
_ERASED_AT_ONCE = 100
_WATCH_SECONDS = 2.0  # How often we look for other machines' deletes, since a wake-up can get lost.
DELTA_LIFE = timedelta(hours=1)  # From the end of their turn.
_TRIM_SECONDS = 600

log = logging.getLogger("harness_host")


class Eraser:
    """Carries out resets and deletes. What it cannot finish at once, it tries again later.

    The store records what is left to do, in the same transaction as the reset or delete, so any
    later host can finish it. Harnesses are asked to erase only under the session's lease. Without
    it, a turn of another process could write the text again, or lose its new thread.

    Where machines share the store, each node erases its own files. Only that node's turns are in
    the way then, so it leaves the session's lease to the others, and takes a lock of its own.
    """

    def __init__(
        self,
        *,
        store: SessionStore,
        state_dir: Path,
        tracker: Tracker,
        harnesses: Harnesses,
        lines: Lines[Any],
        secrets: Secrets,
        tasks: Tasks,
        background: Background,
        wakeups: Wakeups,
    ) -> None:
        self._store, self._harnesses, self._lines = store, harnesses, lines
        self._secrets, self._tasks, self._background = secrets, tasks, background
        self._state_dir, self._tracker, self._wakeups = state_dir, tracker, wakeups
        self.histories = Histories(tasks)  # They hold text too, so they are ours to erase.
        self._failed: set[str] = set()  # The sessions that wait for the next retry.
        self._trimmed_at = -math.inf
        self._has_resumed = self._will_retry = False
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.retries = True

    def watch(self) -> None:
        """Until we close, erase here what the other machines of a shared store reset or delete."""
        self._tasks.spawn(self._watch)

    def resume(self) -> None:
        """Take up what earlier hosts left undone. Later calls drop old deltas now and then."""
        if not self._has_resumed:
            self._has_resumed = True
            self.sweep_soon()
        if anyio.current_time() > self._trimmed_at + _TRIM_SECONDS:
            self._trimmed_at = anyio.current_time()
            with suppress(RuntimeError):  # As in `sweep_soon`.
                self._tasks.spawn(self._drop_old_deltas)

    async def prune(self, before: datetime, prefix: str) -> int:
        """Delete the sessions that have been idle since before that time, and count them."""
        count, after = 0, (before, "")
        while page := await self._store.sessions(prefix=prefix, limit=_PRUNED_AT_ONCE, after=after):
            for session in page:
                turns = await self._store.turns.unended(session.key)
                is_idle = not any(turn.is_submitted or turn.is_owned for turn in turns)
                if is_idle and not self._lines.of(session.key):
                    count += await self._in_line(session.key, partial(self._delete, before))
            after = page[-1].updated_at, page[-1].key
        return count

    def sweep_soon(self) -> None:
        """Try, in the background, all that is left to do."""
        with suppress(RuntimeError):  # asyncio is exiting, and has cancelled our task group.
            self._background.spawn(self._sweep)

    async def clear(self, session: str, *, delete: bool) -> bool:
        """Reset or delete a session, after its turns in this process. False if it is not stored."""
        return await self._in_line(session, partial(self._delete, None) if delete else self._reset)

    async def _in_line(self, session: str, clear: Callable[[Ticket[Any]], Awaitable[bool]]) -> bool:
        # This has a task of its own, because the caller may be a tool of a turn that we stopped.
        return await self._background.run(partial(clear, self._lines.join(session)))

    async def erase(
        self, session: str, warn: Callable[[str], None], runtime: str | None = None
    ) -> None:
        """Have one runtime, or all, erase what they can. The caller holds the session's lease.

        `warn` is told of each failure.
        """
        if self._store.node is not None and session not in self._failed:
            runtime = None  # This node may have been down, and so have had no try at the others.
        with await self._lock_node(session):
            await self._erase(session, await self._store.erasures(session), warn, runtime)

    async def _erase(
        self,
        session: str,
        recorded: Sequence[Erasure],
        warn: Callable[[str], None],
        runtime: str | None = None,
    ) -> None:
        done: list[Erasure] = []

        async def attempt(erasure: Erasure) -> None:
            try:
                await self._harnesses.reset(erasure.runtime, session, erasure.binding)
                done.append(erasure)
            except Exception as error:
                reason = error.message if isinstance(error, HostError) else repr(error)
                warn(_not_erased(session, f"{erasure.runtime} failed: {reason}"))

        due = [each for each in recorded if self._is_due(each) and runtime in (None, each.runtime)]
        async with anyio.create_task_group() as group:
            for erasure in due:
                group.start_soon(attempt, erasure)
        if recorded and self._store.node is not None:
            from harness_host.turns._node_files import erase_node_files

            try:
                await erase_node_files(self._store, self._state_dir, session)
            except OSError as error:
                warn(_not_erased(session, f"cannot use {error.filename}: {error.strerror}"))
                done.clear()  # They are our only record that there is something to erase.
        if done:
            await self._store.clear_erasures(done)
        if len(done) < len(due):
            self._failed.add(session)
            self._retry_later()
        elif runtime is None:
            self._failed.discard(session)

    async def _reset(self, ticket: Ticket[Any]) -> bool:
        try:
            await self._tracker.interrupt_submitted(ticket.session)
            await ticket.wait_first()
            dropped = await self._store.reset(ticket.session, self._harnesses.ids)
            await self._erase_now(ticket.session)
        finally:
            self._lines.leave(ticket)
        return dropped is not None

    async def _delete(self, idle_since: datetime | None, ticket: Ticket[Any]) -> bool:
        try:
            if idle_since is None:
                await self._tracker.interrupt_submitted(ticket.session)
            await ticket.wait_first()
            await self._erase_typed_lines(ticket.session)
            deleted = await self._store.hide(
                ticket.session, self._harnesses.ids, idle_since=idle_since
            )
            await self._erase_now(ticket.session)
        finally:
            self._lines.leave(ticket)  # A new conversation need not wait for the wiping.
        await self._wipe(deleted, partial(self._warn_of, ticket.session))
        return deleted is not None

    async def _erase_typed_lines(self, session: str) -> None:
        """This comes first in a delete, since only the transcript tells which lines they are."""
        from harness_host._chat_history import blank_out, history_path
        from harness_host.turns._node_files import messages_of

        history = history_path(self._state_dir)
        try:
            if history.exists():
                await run_in_thread(blank_out, history, await messages_of(self._store, session))
        except (OSError, StorageError) as error:
            self._warn(f"{history} may still hold lines of session {session} ({error}); remove it")

    async def _erase_now(self, session: str) -> None:
        await self._erase_unless_busy(session)
        with suppress(StorageError):  # If the store is failing, that has just been reported.
            for erasure in await self._store.erasures(session):
                if erasure.binding and erasure.runtime not in self._harnesses.ids:
                    self._warn_of(session, f"this host has no runtime {erasure.runtime}")

    async def _erase_unless_busy(self, session: str, *, quiet: bool = False) -> None:
        """With `quiet`, the caller will come again, so a busy session or store is no news."""
        self.histories.forget(session)
        try:
            with await self._lock_node(session) as held:
                await self._erase(session, await self._erasures_if_idle(session, held), self._warn)
        except HostError as error:
            if not quiet:
                self._warn_of(session, error.message)
                self._retry_later()

    async def _lock_node(self, session: str) -> ExitStack:
        """Keep the node's other hosts from erasing a session. On SQLite its own lease does that."""
        held = ExitStack()
        if (node := self._store.node) is not None:
            name = f"\0erase\0{node}\0{session}"
            lock = await self._store.leases.acquire(name, anyio.lowlevel.checkpoint)
            held.callback(lock.release)
        return held

    async def _erasures_if_idle(self, session: str, held: ExitStack) -> Sequence[Erasure]:
        """The erasures that no turn can disturb during `held`. Raises `BusyError` if one could."""
        leases, deadline = self._store.leases, anyio.current_time() + _LEASE_WAIT_SECONDS

        async def on_wait() -> None:
            if anyio.current_time() > deadline:
                raise BusyError("another process is using it")

        if self._store.node is None:
            held.callback((await leases.acquire(session, on_wait)).release)
            return await self._store.erasures(session)
        # A turn that begins here after the second look finds these erasures, and waits for our
        # lock. The first look rules out one that gets a new thread and ends while we read them.
        while True:
            if not await leases.is_held_here(session):
                recorded = await self._store.erasures(session)
                if not await leases.is_held_here(session):
                    return recorded
            await on_wait()
            await anyio.sleep(_LEASE_WAIT_SECONDS)

    async def _wipe(self, deleted: int | None, warn: Callable[[str], None]) -> None:
        """Wipe a deleted session, or with None only the log, which names erased sessions."""
        try:
            if await (self._store.empty_log() if deleted is None else self._store.wipe(deleted)):
                return
            problem = f"a reader keeps the log of {self._store.location} from being emptied"
        except StorageError as error:
            problem = error.message
        if deleted is not None:
            warn(problem)
            self._retry_later()

    async def _drop_old_deltas(self) -> None:
        with suppress(StorageError):  # Whoever uses the store is told of that.
            await self._store.turns.drop_deltas(datetime.now(UTC) - DELTA_LIFE)

    async def _watch(self) -> None:
        await anyio.sleep(_WATCH_SECONDS)  # A quick command need not connect for this.
        with self._wakeups.alarm(ERASE) as alarm:
            while self.retries:
                with suppress(StorageError):  # Whoever uses the store is told of that.
                    sessions = self._due_sessions((await self._store.leftovers()).erasures)
                    if (new := sessions - self._failed) and self.retries:
                        await self._background.run(partial(self._erase_all, new, quiet=True))
                await alarm.wait(_WATCH_SECONDS)

    async def _sweep(self) -> None:
        try:
            left = await self._store.leftovers()
        except StorageError:  # Whoever uses the store is told of that.
            self._retry_later()
            return
        sessions = self._due_sessions(left.erasures)
        self._failed &= sessions
        if not (sessions or left.deleted):
            self._retry_seconds = _FIRST_RETRY_SECONDS
            return
        await self._erase_all(sessions)
        for deleted in left.deleted or [None]:
            await self._wipe(deleted, partial(log.warning, "deleted text is not erased yet: %s"))

    async def _erase_all(self, sessions: set[str], *, quiet: bool = False) -> None:
        async def work() -> None:
            while sessions:
                await self._erase_unless_in_line(sessions.pop(), quiet=quiet)

        async with anyio.create_task_group() as group:
            for _ in range(min(len(sessions), _ERASED_AT_ONCE)):
                group.start_soon(work)

    async def _erase_unless_in_line(self, session: str, *, quiet: bool) -> None:
        if self._lines.of(session):
            if not quiet:
                self._retry_later()
            return
        ticket = self._lines.join(session)
        try:
            await self._erase_unless_busy(session, quiet=quiet)
        finally:
            self._lines.leave(ticket)

    def _retry_later(self) -> None:
        async def wait() -> None:
            await anyio.sleep(self._retry_seconds)
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
            self._will_retry = False
            if self.retries:
                self.sweep_soon()

        if self.retries and not self._will_retry:
            self._will_retry = True
            self._tasks.spawn(wait)

    def _due_sessions(self, erasures: Iterable[Erasure]) -> set[str]:
        return {erasure.session for erasure in erasures if self._is_due(erasure)}

    def _is_due(self, erasure: Erasure) -> bool:
        return not erasure.postponed and erasure.runtime in self._harnesses.ids

    def _warn_of(self, session: str, problem: str) -> None:
        self._warn(_not_erased(session, problem))

    def _warn(self, message: str) -> None:
        log.warning("%s", self._secrets.redact(message))


def _not_erased(session: str, problem: str) -> str:
    return (
        f"the earlier conversation of session {session} is not erased yet ({problem}); "
        "`harness-host doctor` lists it until it is"
    )
