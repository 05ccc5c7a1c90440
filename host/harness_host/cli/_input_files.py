"""Reading the files that the command's flags name."""

from pathlib import Path

from harness_protocol.errors import InputError


def read_limited(path: Path, limit: int) -> bytes:
    """All of a file or a pipe. Raises `InputError` past `limit` bytes, as it may have no end."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {limit >> 20} MiB")
    return data
