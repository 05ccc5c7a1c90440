"""Telling which files are the host's own, so that the file tools never open one.

They hold every session's conversation. Worse, the tools run in the host's process, and closing any
descriptor of a file drops all of that process's POSIX locks on it, which SQLite relies on.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")


def is_host_state(path: Path, state_dir: Path, workspace: Path) -> bool:
    """Whether the path leads into the state directory. `path` and `workspace` must be resolved.

    A workspace that lies inside the state directory is not part of it.
    """
    state_dir = Path(os.path.realpath(state_dir))
    roots = list(_roots(state_dir))
    for place in (path, *path.parents):
        if any(_is_same(place, root) for root in roots):
            return True
        if place == workspace and any(_is_same(above, state_dir) for above in place.parents):
            break
    if not path.is_file() or (found := path.stat()).st_nlink == 1:
        return False
    return any(os.path.samestat(found, other) for other in _files(state_dir, workspace))


def _roots(state_dir: Path) -> Iterator[Path]:
    """The state directory, and the places to which symbolic links have moved parts of it."""
    yield state_dir
    with suppress(OSError), os.scandir(state_dir) as entries:
        links = [os.path.realpath(entry) for entry in entries if entry.is_symlink()]
        yield from (Path(link + suffix) for link in links for suffix in _SQLITE_SUFFIXES)


def _is_same(one: Path, other: Path) -> bool:
    # A file can have two paths, through a bind mount or on a disk that ignores case.
    with suppress(OSError):
        return one == other or one.samefile(other)
    return False


def _files(state_dir: Path, workspace: Path) -> Iterator[os.stat_result]:
    for folder, folders, names in os.walk(state_dir):
        folders[:] = (name for name in folders if Path(folder, name) != workspace)
        for name in names:
            with suppress(OSError):
                yield os.stat(os.path.join(folder, name))
