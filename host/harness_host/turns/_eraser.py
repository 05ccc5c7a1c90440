"""Resetting and deleting sessions, and seeing to it that their text is erased in the end."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from harness_host._background import Background
from harness_host._chat_history import blank_out, history_path
from harness_host._harnesses import Harnesses
from harness_host.store import Erasure
from harness_host.store._interface import SessionStore
from harness_host.turns._lines import Lines, Ticket
from harness_host.turns._tracker import Tracker
from harness_protocol import Secrets, Tasks, run_in_thread
from harness_protocol.errors import BusyError, HostError, StorageError

_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 300
_LEASE_WAIT_SECONDS = 0.1  # Long enough for someone who only looks whether the session is busy.
_PRUNED_AT_ONCE = 100
DELTA_LIFE = timedelta(hours=1)  # From the end of their turn.
_TRIM_SECONDS = 600

log = logging.getLogger("harness_host")


class Eraser:
    """Carries out resets and deletes. What it cannot finish at once, it tries again later.

    The store records what is left to do, in the same transaction as the reset or delete, so any
    later host can finish it. Harnesses are asked to erase only under the session's lease. Without
    it, a turn of another process could write the text again, or lose its new thread.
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
    ) -> None:
        self._store, self._harnesses, self._lines = store, harnesses, lines
        self._secrets, self._tasks, self._background = secrets, tasks, background
        self._state_dir, self._tracker = state_dir, tracker
        self._trimmed_at = -math.inf
        self._has_resumed = self._will_retry = False
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.retries = True

    def resume(self) -> None:
        """Take up what earlier hosts left undone. Later calls drop old deltas now and then."""
        if not self._has_resumed:
            self._has_resumed = True
            self.sweep_soon()
        if anyio.current_time() > self._trimmed_at + _TRIM_SECONDS:
            self._trimmed_at = anyio.current_time()
            with suppress(RuntimeError):  # As in `sweep_soon`.
                self._tasks.spawn(self._drop_old_deltas)

    async def prune(self, before: datetime) -> int:
        """Delete the sessions that have been idle since before that time, and count them."""
        count, after = 0, (before, "")
        while page := await self._store.sessions(limit=_PRUNED_AT_ONCE, after=after):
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
        done: list[Erasure] = []

        async def attempt(erasure: Erasure) -> None:
            try:
                await self._harnesses.reset(erasure.runtime, session, erasure.binding)
                done.append(erasure)
            except Exception as error:
                reason = error.message if isinstance(error, HostError) else repr(error)
                warn(_not_erased(session, f"{erasure.runtime} failed: {reason}"))

        recorded = await self._store.erasures(session)
        due = [each for each in recorded if self._is_due(each) and runtime in (None, each.runtime)]
        async with anyio.create_task_group() as group:
            for erasure in due:
                group.start_soon(attempt, erasure)
        if done:
            await self._store.clear_erasures(done)
        if len(done) < len(due):
            self._retry_later()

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
        history = history_path(self._state_dir)
        try:
            if history.exists():
                entries = await self._store.transcript(session, archived=True)
                messages = [entry.text for entry in entries if entry.role == "user"]
                await run_in_thread(blank_out, history, messages)
        except (OSError, StorageError) as error:
            self._warn(f"{history} may still hold lines of session {session} ({error}); remove it")

    async def _erase_now(self, session: str) -> None:
        await self._erase_unless_busy(session)
        with suppress(StorageError):  # If the store is failing, that has just been reported.
            for erasure in await self._store.erasures(session):
                if erasure.binding and erasure.runtime not in self._harnesses.ids:
                    self._warn_of(session, f"this host has no runtime {erasure.runtime}")

    async def _erase_unless_busy(self, session: str) -> None:
        deadline = anyio.current_time() + _LEASE_WAIT_SECONDS

        async def on_wait() -> None:
            if anyio.current_time() > deadline:
                raise BusyError("another process is using it")

        try:
            lease = await self._store.leases.acquire(session, on_wait)
            try:
                await self.erase(session, self._warn)
            finally:
                lease.release()
        except HostError as error:
            self._warn_of(session, error.message)
            self._retry_later()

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

    async def _sweep(self) -> None:
        try:
            left = await self._store.leftovers()
        except StorageError:  # Whoever uses the store is told of that.
            self._retry_later()
            return
        sessions = {erasure.session for erasure in left.erasures if self._is_due(erasure)}
        if not (sessions or left.deleted):
            self._retry_seconds = _FIRST_RETRY_SECONDS
            return
        async with anyio.create_task_group() as group:
            for session in sessions:
                group.start_soon(self._erase_unless_in_line, session)
        for deleted in left.deleted or [None]:
            await self._wipe(deleted, partial(log.warning, "deleted text is not erased yet: %s"))

    async def _erase_unless_in_line(self, session: str) -> None:
        if self._lines.of(session):
            self._retry_later()
            return
        ticket = self._lines.join(session)
        try:
            await self._erase_unless_busy(session)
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
