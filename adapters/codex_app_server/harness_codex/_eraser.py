"""Deciding when to erase threads from the private home. `_scrub.py` does the work."""

import fcntl
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import anyio

from harness_codex._home import thread_list
from harness_protocol import HarnessContext, HostError, delay_forks, keep_from_forks
from harness_protocol.errors import StorageError
from harness_protocol.transport import Child

QUIET_SECONDS = 2.0
LONGEST_QUIET_SECONDS = 120.0
CLOSING_SECONDS = 10.0
CLOSING_BYTES = 256 << 20
"""A larger database might never be rewritten in time, and would then delay every close."""

_SCRUB = os.path.join(os.path.dirname(__file__), "_scrub.py")

log = logging.getLogger("harness_codex")


class Eraser:
    """Erases sessions' threads at once, and has large databases rewritten when no turn is running.

    Every process shares a lock on the file `in-use` while it has turns, which stops a rewrite. The
    folder `rewrite` has a note for each database that needs one, so any process can do it.
    """

    def __init__(self, context: HarnessContext) -> None:
        self._state_dir, self._tasks = context.state_dir.absolute(), context.tasks
        self._waiting: set[str] = set()
        self._erasing = anyio.Lock()
        self._users = 0
        self._in_use: IO[bytes] | None = None
        self._quiet_seconds = QUIET_SECONDS
        self._next_rewrite = anyio.CancelScope()

    @contextmanager
    def using_home(self) -> Iterator[None]:
        """Keep every process from rewriting a large database until the block ends."""
        self._next_rewrite.cancel()
        self._in_use = self._in_use or self._share_lock()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and self._in_use:
                self._in_use.close()
                self._in_use = None
                if self._is_rewrite_due():
                    self._next_rewrite = anyio.CancelScope()
                    self._tasks.spawn(self._rewrite_when_quiet, self._next_rewrite)

    async def erase(self, session: str) -> None:
        """Erase a session's threads, or raise `StorageError`. Calls at one time share the work."""
        from harness_codex._handover import Handover

        Handover(self._state_dir).ask(session)
        listed = thread_list(self._state_dir, session)
        if not listed.exists():
            return
        self._waiting.add(listed.name)
        try:
            async with self._erasing:
                if listed.exists():
                    with self.using_home():
                        problem = await self._scrub("erase", listed.name, *self._waiting)
                    if listed.exists():
                        raise StorageError(
                            f"cannot erase the session's threads from {self._state_dir}: {problem}"
                        )
        finally:
            self._waiting.discard(listed.name)

    async def aclose(self) -> None:
        self._next_rewrite.cancel()
        if self._is_rewrite_due():
            with anyio.move_on_after(CLOSING_SECONDS):
                await self._rewrite(CLOSING_BYTES)

    @delay_forks()
    def _share_lock(self) -> IO[bytes] | None:
        with suppress(OSError):  # A home that does not exist yet has nothing to rewrite.
            descriptor = os.open(self._state_dir / "in-use", os.O_CREAT | os.O_RDONLY, 0o600)
            file = keep_from_forks(open(descriptor, "rb", buffering=0))  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_SH)  # A rewrite only tests the lock, so this is quick.
            return file
        return None

    def _is_rewrite_due(self) -> bool:
        with suppress(OSError):
            return bool(os.listdir(self._state_dir / "rewrite"))
        return False

    async def _rewrite_when_quiet(self, scope: anyio.CancelScope) -> None:
        with scope:
            await anyio.sleep(self._quiet_seconds)
            # If turns keep cutting the rewrite short, wait for a longer lull each time.
            self._quiet_seconds = min(2 * self._quiet_seconds, LONGEST_QUIET_SECONDS)
            await self._rewrite(math.inf)
            if not self._is_rewrite_due():
                self._quiet_seconds = QUIET_SECONDS

    async def _rewrite(self, max_bytes: float) -> None:
        if problem := await self._scrub("rewrite", f"{max_bytes}"):
            log.warning("cannot rewrite Codex's databases in %s yet: %s", self._state_dir, problem)

    async def _scrub(self, *arguments: str) -> str | None:
        """Run the script, and say what went wrong, if anything did. Cancelling kills it."""
        try:
            child = Child([sys.executable, "-IS", _SCRUB, f"{self._state_dir}", *arguments], env={})
        except HostError as error:
            return error.message
        with child.stdin, child.stdout:
            await child.watch()
        return (child.stderr_tail or f"exit status {child.status}") if child.status else None
