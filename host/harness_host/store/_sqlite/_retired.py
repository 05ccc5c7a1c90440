"""The mark on a store whose sessions have moved to PostgreSQL.

Such a store can still be read. It takes no write and runs no turn, since a queued turn would then
run twice, and two conversations would share one native thread.
"""

import os
from pathlib import Path

from harness_protocol.errors import StorageError

_MARK = "sessions.copied"


def mark_path(state_dir: Path) -> Path:
    return state_dir / _MARK


def retired_to(state_dir: Path) -> str | None:
    """The location of the database that the store was copied to, if it was."""
    try:
        return mark_path(state_dir).read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None


def retire(state_dir: Path, location: str) -> None:
    """Put the mark on disk. It appears whole, and survives a loss of power."""
    draft = state_dir / f"{_MARK}.new"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        print(location, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(mark_path(state_dir))
    folder = os.open(state_dir, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def refuse_if_retired(state_dir: Path) -> None:
    if os.access(f"{state_dir}/{_MARK}", os.F_OK):  # Each commit asks, so this must be cheap.
        raise StorageError(
            f"the store in {state_dir} is read-only, since `harness-host store copy` has copied it "
            f"to {retired_to(state_dir)}; set store.url to go on there, or remove "
            f"{mark_path(state_dir)} to use this store again"
        )
