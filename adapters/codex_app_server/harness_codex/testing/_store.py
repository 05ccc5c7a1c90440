"""What Codex keeps in its home: the entries of each thread, and the login."""

import fcntl
import json
import os
import re
import tempfile
from io import FileIO
from pathlib import Path

from harness_codex.testing._steps import Json
from harness_codex.testing._wire import Refusal

_LOGIN = "login.json"


class FileStore:
    """Keeps each thread in a file of JSON lines, which other processes may share."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[str, FileIO] = {}

    def path(self, thread_id: str) -> Path:
        return self._folder / f"{thread_id}.jsonl"

    def ids(self) -> list[str]:
        return [path.stem for path in self._folder.glob("*.jsonl") if self.has(path.stem)]

    def has(self, thread_id: str) -> bool:
        # The id comes from the client, and must not lead out of the folder.
        return bool(re.fullmatch(r"[0-9a-f-]{36}", thread_id)) and self.path(thread_id).exists()

    def read(self, thread_id: str) -> list[Json]:
        try:
            with self.path(thread_id).open("rb") as file:
                changed = os.fstat(file.fileno()).st_mtime_ns  # For entries that have no time.
                # A line with no end is still being written by another process.
                return [{"at": changed, **json.loads(x)} for x in file if x.endswith(b"\n")]
        except FileNotFoundError:
            return []
        except (ValueError, TypeError):
            raise Refusal(f"failed to read rollout {self.path(thread_id)}", -32603) from None

    def append(self, thread_id: str, entry: Json) -> None:
        line = json.dumps(entry).encode() + b"\n"
        if file := self._open.get(thread_id):
            file.write(line)
            return
        with FileIO(self.path(thread_id), "a") as file:
            file.write(line)

    def hold(self, thread_id: str, *, alone: bool) -> None:
        """Become a writer of the thread. With `alone`, raises `Refusal` if it already has one."""
        file = FileIO(self.path(thread_id), "a")
        try:
            if alone:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise held(thread_id) from None
        self._open[thread_id] = file

    def release(self, thread_id: str) -> None:
        if file := self._open.pop(thread_id, None):
            file.close()

    def delete(self, thread_id: str) -> None:
        self.path(thread_id).unlink(missing_ok=True)

    def read_login(self) -> Json:
        """What `save_login` was last given, or `{}`."""
        try:
            return dict(json.loads((self._folder / _LOGIN).read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            raise SystemExit(f"{self._folder / _LOGIN} is damaged; delete it") from None

    def save_login(self, login: Json) -> None:
        with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as file:
            json.dump(login, file)
        os.replace(file.name, self._folder / _LOGIN)


class MemoryStore:
    """Keeps threads for as long as this process lives."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}

    def path(self, thread_id: str) -> Path:
        """A file that does not exist. Clients take a thread with no path for an ephemeral one."""
        return Path("/nonexistent/fake-codex", f"{thread_id}.jsonl")

    def ids(self) -> list[str]:
        return list(self._lines)

    def has(self, thread_id: str) -> bool:
        return thread_id in self._lines

    def read(self, thread_id: str) -> list[Json]:
        return [json.loads(line) for line in self._lines.get(thread_id, ())]

    def append(self, thread_id: str, entry: Json) -> None:
        self._lines.setdefault(thread_id, []).append(json.dumps(entry))

    def hold(self, thread_id: str, *, alone: bool) -> None:
        pass

    def release(self, thread_id: str) -> None:
        pass

    def delete(self, thread_id: str) -> None:
        self._lines.pop(thread_id, None)

    def read_login(self) -> Json:
        return {}

    def save_login(self, login: Json) -> None:
        pass


Store = FileStore | MemoryStore


def held(thread_id: str) -> Refusal:
    return Refusal(f"thread {thread_id} already has an active writer")


def gone(thread_id: str) -> Refusal:
    return Refusal(f"no rollout found for thread id {thread_id}")
