"""The private home that Codex gets on a route with its own key, and the lists of its threads."""

import hashlib
import os
from pathlib import Path

from harness_protocol.errors import StorageError


def home_path(state_dir: Path) -> Path:
    return state_dir.absolute() / "home"


def make_home(state_dir: Path, config: str) -> Path:
    """Make the home if need be, with this text as its `config.toml`."""
    home = home_path(state_dir)
    try:
        for folder in (*reversed(home.parents[:3]), home):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (path := home / "config.toml").exists():
            # Another process may be starting Codex here, which must never see half of the file.
            draft = home / f"config.{os.urandom(16).hex()}"
            draft.write_text(config, "utf-8")
            draft.replace(path)
    except OSError as error:
        raise StorageError(f"cannot make Codex's home {home}: {error.strerror}") from None
    return home


def thread_list(state_dir: Path, session: str) -> Path:
    """The file that lists all of a session's threads. Its binding names only the latest."""
    return state_dir / "threads" / hashlib.sha256(session.encode()).hexdigest()


def list_thread(state_dir: Path, session: str, thread_id: str) -> None:
    path = thread_list(state_dir, session)
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"\n{thread_id}\n")  # A full disk may have left the last line unfinished.
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
