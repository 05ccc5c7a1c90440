"""Telling when a file has changed."""

import os


def file_version(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """The file's device, inode, size and time of change. Empty if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return ()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns
