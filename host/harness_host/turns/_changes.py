"""Finding out what a turn has changed in a git workspace."""

import os
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from harness_protocol import run_in_thread

if TYPE_CHECKING:
    from harness_host._launcher import FarChanges
    from harness_host.turns._git import Snapshot

Spawn = Callable[[Callable[[], Awaitable[None]]], object]

GIT_SECONDS = 10.0
GIT_SECONDS_AFTER_A_STOP = 2.0


class Changes:
    """Compares a workspace before a turn first acts with the same one after the turn.

    A turn that never acts costs no call of git. If git fails, the turn goes on and `warn` says why.
    """

    def __init__(self, state_dirs: Sequence[Path], warn: Callable[[str], None]) -> None:
        self._state_dirs, self._warn = state_dirs, warn
        self._workspace, self._is_known = "", False
        self._before: Snapshot | None = None
        self._taking: anyio.Lock | None = None
        self._far: FarChanges | None = None

    def follow(self, workspace: str) -> None:
        """The turn is about to run in this workspace."""
        self._workspace, self._is_known = workspace, has_diff(workspace)

    def follow_far(self, changes: "FarChanges") -> None:
        """The turn is about to run on the far side of a launcher."""
        self._far = changes

    async def forget(self) -> None:
        """Drop what is being followed. A turn moves on only from an attempt that has not acted."""
        before, far = self._before, self._far
        self._is_known, self._before, self._far = False, None, None
        if far is not None:
            far.forget()
        if before is not None:
            with anyio.CancelScope(shield=True):
                await run_in_thread(before.close)

    async def watch(self) -> None:
        """Call this before anything of the turn acts. Only the first call does any work."""
        if self._far is not None:
            await self._far.watch()
        if not self._is_known:
            return
        self._taking = self._taking or anyio.Lock()
        async with self._taking:
            if self._is_known and self._before is None:
                from harness_host.turns._git import GitError, Snapshot, within

                try:
                    with within(GIT_SECONDS):
                        self._before = await Snapshot.take(self._workspace, self._state_dirs)
                except GitError as error:
                    self._give_up(error)

    async def finish(self, *, was_stopped: bool, spawn: Spawn | None = None) -> str | None:
        """The patch, which is empty if nothing changed. None if that is not known.

        With `spawn`, this does not wait for the snapshot to be removed.
        """
        seconds = GIT_SECONDS_AFTER_A_STOP if was_stopped else GIT_SECONDS
        if (far := self._far) is not None:
            self._far = None
            patch = await far.finish(
                was_stopped=was_stopped, git_seconds=seconds, give_up=self._give_up
            )
            for warning in patch.warnings:
                self._warn(warning)
            return patch.diff
        if (before := self._before) is None:
            return "" if self._is_known else None
        from harness_host.turns._git import GitError, within

        self._is_known, self._before = False, None
        try:
            with within(seconds):
                return await before.diff()
        except GitError as error:
            self._give_up(error)
            return None
        finally:
            if spawn is None:
                await run_in_thread(before.close)
            else:
                spawn(partial(run_in_thread, before.close))

    def _give_up(self, cause: object) -> None:
        self._is_known = False
        self._warn(f"the turn's diff is not known, because {cause}")


def has_diff(workspace: str) -> bool:
    """Whether this machine can tell what a turn changes in the workspace."""
    return _is_in_repository(workspace) and shutil.which("git") is not None


def _is_in_repository(workspace: str) -> bool:
    """A sandbox may leave an empty `.git` in a folder, to keep a command from making one."""
    folder = os.path.realpath(workspace)
    while True:
        if os.access(git := f"{folder}/.git", os.F_OK):
            with suppress(OSError):
                if os.path.getsize(f"{git}/HEAD" if os.path.isdir(git) else git):
                    return True
        if (above := os.path.dirname(folder)) == folder:
            return False
        folder = above
