"""Telling whether a path leads to the host's state, or to another file that is private.

The state holds every session's conversation. Worse, the file tools run in the host's process, and
closing any descriptor of a file drops all of that process's POSIX locks on it, which SQLite needs.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from harness_protocol.transport import state_roots


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def is_host_state(path: Path, state_dir: Path, given: Collection[Path]) -> bool:
    """Whether the path leads into the state directory. All paths must be resolved.

    A folder that the turn was `given`, such as its workspace, is not part of the state around it.
    """
    roots = list(state_roots(state_dir))
    for place in (path, *path.parents):
        if any(_is_same(place, root) for root in roots):
            return True
        if place in given and any(_is_same(above, state_dir) for above in place.parents):
            break
    if not path.is_file() or (found := path.stat()).st_nlink == 1:
        return False
    return any(os.path.samestat(found, other) for other in _files(state_dir, given))


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether the resolved path is one of the others, by any name, or lies inside one."""
    return any(path.is_relative_to(other) or _is_same(path, other) for other in others)


def _is_same(one: Path, other: Path) -> bool:
    # A file can have two paths, through a bind mount or on a disk that ignores case.
    with suppress(OSError):
        return one == other or one.samefile(other)
    return False


def _files(state_dir: Path, given: Collection[Path]) -> Iterator[os.stat_result]:
    for folder, folders, names in os.walk(state_dir):
        folders[:] = (name for name in folders if Path(folder, name) not in given)
        for name in names:
            with suppress(OSError):
                yield os.stat(os.path.join(folder, name))
