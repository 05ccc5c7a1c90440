"""The file system that a sandboxed command sees, as arguments of bubblewrap."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from harness_embedded._folders import Folders
from harness_embedded._private import real_path
from harness_protocol.transport import state_roots

Mode = Literal["read", "write", "scratch", "hidden", "dev", "proc"]

_ROOT = Path("/")


def mount_arguments(folders: Folders) -> list[str]:
    """The arguments for the next command. This reads the disk, so it blocks.

    Raises `ValueError` if one of the attempt's folders has been replaced by a link.
    """
    for folder in (*folders.writable, *folders.readable):
        if real_path(folder) != folder:
            raise ValueError(f"{folder} has become a symbolic link, so no sandbox can start.")
    if folders.state_dir:
        # Only what exists can be hidden, and another session may make it while the command runs.
        with suppress(OSError):
            folders.state_dir.mkdir(0o700, parents=True)
    mounts = _mounts(folders)
    # A folder that holds a mount can still be renamed, which would take a hidden file away from
    # the path at which the next sandbox hides it. A folder that is itself mounted cannot be.
    above = {folder for path in mounts for folder in path.parents} - mounts.keys()
    mounts |= {folder: "write" for folder in above if _mode_at(folder, mounts) == "write"}
    # Sorting puts each folder before those inside it, so the innermost mount wins.
    arguments = [word for path in sorted(mounts) for word in _mount(path, mounts[path])]
    for path, mode in mounts.items():
        if mode == "hidden" and path.is_dir():  # Only now, since a workspace may lie inside it.
            arguments += ("--remount-ro", str(path))
    return arguments


def _mounts(folders: Folders) -> dict[Path, Mode]:
    is_full = folders.access == "full"
    mounts: dict[Path, Mode] = {_ROOT: "write" if is_full else "read"}
    granted: Mode = "read" if folders.access == "read-only" else "write"
    if not is_full:
        # The temp directory has the attachments of other sessions' turns.
        for temp in _existing(map(real_path, ("/tmp", tempfile.gettempdir()))):
            if not any(map(temp.is_relative_to, folders.writable)):
                mounts[temp] = "scratch"
    mounts |= dict.fromkeys(_existing(folders.writable), granted)
    if folders.access == "workspace-write":
        mounts |= dict.fromkeys(_existing((*_repositories(folders), *folders.host_code)), "read")
    for folder in _existing(folders.readable):
        mounts[folder] = "write" if _mode_at(folder, mounts) == "write" else "read"
    mounts |= {Path("/dev"): "dev", Path("/proc"): "proc"}
    mounts |= dict.fromkeys(_existing([Path("/sys")]), "read")
    state = state_roots(folders.state_dir) if folders.state_dir else ()
    hidden = list(_existing((*state, *folders.key_files)))
    for path in hidden:
        mounts[path] = "hidden"
    # Only a given folder may lie inside a hidden one. What is inside that is judged on its own.
    return {
        path: mode
        for path, mode in mounts.items()
        if not any(
            folder in path.parents
            and not any(folder in own.parents and path.is_relative_to(own) for own in folders.given)
            for folder in hidden
        )
    }


def _repositories(folders: Folders) -> Iterator[Path]:
    """Git runs what its hooks and config name, outside any sandbox."""
    for root in folders.writable:
        # Mounting what a link leads to elsewhere could show the command something new.
        if any(map((git := real_path(root / ".git")).is_relative_to, folders.writable)):
            yield git


def _existing(paths: Iterable[Path]) -> Iterator[Path]:
    return filter(os.path.exists, paths)


def _mode_at(path: Path, mounts: dict[Path, Mode]) -> Mode:
    return next(mounts[place] for place in (path, *path.parents) if place in mounts)


def _mount(path: Path, mode: Mode) -> tuple[str, ...]:
    match mode:
        case "read" | "write":
            return "--bind" if mode == "write" else "--ro-bind", str(path), str(path)
        case "dev" | "proc":
            return f"--{mode}", str(path)
        case "hidden" if not path.is_dir():
            return "--ro-bind", os.devnull, str(path)  # Such a mount allows no device to be opened.
        case _:
            return "--tmpfs", str(path)
