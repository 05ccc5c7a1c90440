"""The mark on a store whose sessions have moved to PostgreSQL.

Such a store can still be read. It takes no write and runs no turn, since a queued turn would then
run twice, and two conversations would share one native thread.
"""

import os
from pathlib import Path

import msgspec

from harness_protocol import Record
from harness_protocol.errors import StorageError

_MARK = "sessions.copied"


class Mark(Record, frozen=True):
    """Where the store was copied to. `skipped` counts sessions, and is None until the copy ends."""

    target: str
    skipped: int | None = None


def mark_path(state_dir: Path) -> Path:
    return state_dir / _MARK


def read_mark(state_dir: Path) -> Mark | None:
    try:
        return msgspec.json.decode(mark_path(state_dir).read_bytes(), type=Mark)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError):  # That it is there is what counts.
        return Mark("PostgreSQL")


def retire(state_dir: Path, mark: Mark) -> None:
    """Put the mark on disk. It appears whole, and survives a loss of power."""
    draft = state_dir / f"{_MARK}.new"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(msgspec.json.encode(mark))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(mark_path(state_dir))
    folder = os.open(state_dir, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def refuse_if_retired(state_dir: Path) -> None:
    # Each commit asks, so the first look must be cheap.
    if os.access(f"{state_dir}/{_MARK}", os.F_OK) and (mark := read_mark(state_dir)):
        raise StorageError(
            f"the store in {state_dir} is read-only, since `harness-host store copy` has copied it "
            f"to {mark.target}; set store.url to go on there, or remove {mark_path(state_dir)} to "
            "use this store again"
        )
