"""The folder that each thread has in the state directory, and how a session's folders are erased.

The CLI writes a conversation's text to many files, and its releases add more. So we keep no list of
them. We point its home, its temporary files and its logs into one folder, and remove that whole.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from harness_claude._wire import Json
from harness_protocol.errors import StorageError

CACHE_VARIABLE = "XDG_CACHE_HOME"


class ThreadFolder:
    """Where one thread is kept. `session` is None for a one-off turn. The methods block."""

    def __init__(self, state_dir: Path, session: str | None, thread: str) -> None:
        self.session, self.thread = session, str(uuid.UUID(thread))
        self._state_dir = state_dir
        self.path = _threads_of(state_dir, session) / self.thread
        self.home = self.path / "home"
        self.receipt = self.path / "receipt.json"
        self.shell_setup = self.path / "shell.sh"
        self.temp = self.path / "sandbox-temp"
        self.plugin = self.path / "skills"
        self.servers = self.path / "network" / "servers"
        self._home_mark = self.home / ".made-by-host"  # The CLI makes a deleted home anew.
        # Beside the folder, because the agent may read what is in it.
        self.settings = self.path.with_suffix(".json")

    @property
    def env(self) -> dict[str, str]:
        """The variables that make the CLI write only here."""
        return {
            "CLAUDE_CONFIG_DIR": str(self.home),
            "CLAUDE_CODE_TMPDIR": str(self.path / "tmp"),
            CACHE_VARIABLE: str(self.path / "cache"),  # It logs the errors of host tools there.
        }

    def make(self, shell_setup: str = "") -> None:
        """Create the folder, with the script that the CLI runs before each command."""
        with as_storage_error(f"create {self.path}"):
            for folder in (*reversed(self.home.parents[:6]), self.home, self.temp):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self.shell_setup.write_bytes(os.fsencode(shell_setup))
            self._home_mark.touch()

    def write_servers(self, lines: str) -> None:
        """Replace the list of servers, which a command may be reading."""
        with as_storage_error(f"write {self.servers}"):
            self.servers.parent.mkdir(exist_ok=True)
            (draft := self.servers.with_suffix(f".{uuid.uuid4().hex}")).write_text(lines)
            draft.replace(self.servers)

    def is_intact(self) -> bool:
        return self.shell_setup.exists() and self._home_mark.exists()

    def write_settings(self, settings: Json) -> None:
        with as_storage_error(f"write {self.settings}"):
            self.settings.write_bytes(msgspec.json.encode(settings))

    def take_from_shared_home(self) -> None:
        """Move the thread here, if an earlier release left it in the home that all threads had."""
        with as_storage_error(f"move a thread to {self.path}"):
            for path in _in_shared_home(self._state_dir, self.thread):
                self.make()
                project = self.home / "projects" / path.parent.name
                project.mkdir(parents=True, exist_ok=True)
                path.rename(project / path.name)

    def tidy(self) -> None:
        """Remove the folder if nobody will resume it. Call this once its child has exited.

        The CLI writes its log with a delay. If another process has erased the session meanwhile,
        that brings the folder back, but without the file that we put in it.
        """
        if self.session is None or not self.shell_setup.exists():
            with suppress(OSError):
                self.settings.unlink()
            shutil.rmtree(self.path, ignore_errors=True)


def erase_session(state_dir: Path, session: str, shared_thread: str | None) -> None:
    """Remove every thread of a session, and one that is still in the shared home. This blocks."""
    folder = _threads_of(state_dir, session)
    with as_storage_error(f"erase {folder}"):
        for path in (folder, *(_in_shared_home(state_dir, shared_thread) if shared_thread else ())):
            # Another process may be removing the same files, so go on until none is left.
            while _exists(path):
                with suppress(FileNotFoundError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, this raises if it cannot tell."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _threads_of(state_dir: Path, session: str | None) -> Path:
    name = "one-off" if session is None else hashlib.sha256(session.encode()).hexdigest()[:32]
    return state_dir.absolute() / "threads" / name


def _in_shared_home(state_dir: Path, thread: str) -> list[Path]:
    return list(state_dir.glob(f"home/projects/*/{uuid.UUID(thread)}*"))


@contextmanager
def as_storage_error(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {action}: {error.strerror or error}") from None
