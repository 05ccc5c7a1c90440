"""The private home that Codex gets on a route with its own credential, and whose threads it has."""

import hashlib
from pathlib import Path

from harness_protocol.errors import StorageError


def home_path(state_dir: Path) -> Path:
    return state_dir.absolute() / "home"


def make_home(state_dir: Path) -> Path:
    home = home_path(state_dir)
    try:
        for folder in (*reversed(home.parents[:3]), home):
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make Codex's home {home}: {error.strerror}") from None
    return home


def thread_list(state_dir: Path, session: str) -> Path:
    """The file that names a session's threads. Its binding names only the latest."""
    return state_dir / "threads" / hashlib.sha256(session.encode()).hexdigest()


def list_thread(state_dir: Path, session: str, thread_id: str) -> None:
    path = thread_list(state_dir, session)
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{thread_id}\n")
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
