"""Files that hold conversations."""

import os
from pathlib import Path
from typing import IO, Literal


def open_private(path: str | os.PathLike[str], mode: Literal["ab", "wb"]) -> IO[bytes]:
    """Open a file unbuffered. If it is new, only its owner can read it."""
    Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return open(path, mode, buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))
