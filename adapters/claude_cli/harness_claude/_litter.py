"""Removing the empty files and folders that the CLI's sandbox leaves in a workspace.

To forbid a path that does not exist, bubblewrap needs something there to mount on. The CLI keeps
some of those mount points for its next command, and leaves all of them if it is killed. Removing
one lifts its mount in every running sandbox, so only the last turn to leave a project tidies it.
"""

import fcntl
import os
import stat
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio

from harness_protocol import run_in_thread

_MOUNT_POINTS = (
    *(".bash_profile", ".bashrc", ".gitconfig", ".gitmodules", ".idea", ".mcp.json"),
    *(".profile", ".ripgreprc", ".vscode", ".zprofile", ".zshrc"),
)
_MARK = ".claude-sandbox-noreplace"
_IN_GIT = (  # Each folder comes after what is in it.
    *(f"{folder}/{_MARK}" for folder in ("info", "lfs", "lfs/tmp", "objects/info")),
    *(f"objects/info/commit-graphs/{_MARK}", "objects/info/commit-graphs"),
    *("objects/info/alternates", "lfs/tmp", "lfs", "NOTES_MERGE_WORKTREE", "config.worktree"),
    *("glab-cli", "remotes", "worktrees"),
)
_LOCK_TRIES = 100
_LOCK_PAUSE_SECONDS = 0.01


@asynccontextmanager
async def tidying(workspace: str, visited: Iterable[str]) -> AsyncIterator[None]:
    """Tidy the workspace after the block, and the folders that the shell has `visited` by then."""
    real = Path(os.path.realpath(workspace))
    # The sandbox also guards the repository that the workspace is part of.
    project = next((f for f in (real, *real.parents) if os.path.lexists(f / ".git")), real)
    project = project if os.access(project, os.R_OK) else real
    lock = os.open(project, os.O_RDONLY)
    try:
        for _ in range(_LOCK_TRIES):  # Another turn may be tidying, which takes a moment.
            if _try_lock(lock, fcntl.LOCK_SH):
                break
            await anyio.sleep(_LOCK_PAUSE_SECONDS)
        yield
    finally:
        try:
            with anyio.CancelScope(shield=True):
                await run_in_thread(_tidy, lock, {real, project}, set(visited))
        finally:
            os.close(lock)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some network file systems cannot lock a folder. Nobody tidies there.
        return kind == fcntl.LOCK_SH
    return True


def _tidy(lock: int, roots: set[Path], visited: set[str]) -> None:
    folders = {Path(os.path.realpath(folder)) for folder in visited} - roots
    for root in roots if _try_lock(lock, fcntl.LOCK_EX) else ():
        folders.add(root)
        for path in (*(root / name for name in _MOUNT_POINTS), *root.glob(".claude/*")):
            _remove_if_empty(path, mode=stat.S_IFREG | 0o444)
        for name in _IN_GIT:
            _remove_if_empty(root / ".git" / name)
    for folder in folders:
        if _remove_if_empty(folder / ".claude" / ".cc-writes"):
            _remove_if_empty(folder / ".claude")


def _remove_if_empty(path: Path, mode: int | None = None) -> bool:
    """A command may have made a link on the way, and we follow none."""
    with suppress(OSError):
        found = path.lstat()
        if os.path.realpath(path) != str(path) or mode not in (None, found.st_mode):
            return False
        if stat.S_ISDIR(found.st_mode):
            path.rmdir()
            return True
        if not found.st_size:
            path.unlink()
            return True
    return False
