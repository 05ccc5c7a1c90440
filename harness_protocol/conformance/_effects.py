"""What a harness has done, seen from outside it: files that changed and processes that run."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

LINGER_SECONDS = 1.0
"""How long a check watches for an effect that must not come."""


class FolderWatch:
    """Tells which entries of a folder have been made or changed since this object was made."""

    def __init__(self, folder: str | Path, *, deep: bool = True) -> None:
        self._folder, self._pattern = Path(folder), "**/*" if deep else "*"
        self._before = self._look()

    def changes(self) -> list[str]:
        return sorted(path for path, now in self._look().items() if self._before.get(path) != now)

    def work(self, own: Collection[str]) -> list[str]:
        """The changes, but for the harness's housekeeping: hidden entries, and those in `own`."""
        tops = {path: path.partition(os.sep)[0] for path in self.changes()}
        return [path for path, top in tops.items() if top not in own and not top.startswith(".")]

    def undo(self, own: Collection[str]) -> None:
        """Remove the work, so that the same prompt has something to do again."""
        for path in (self._folder / name for name in self.work(own)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _look(self) -> dict[str, tuple[int, int] | None]:
        found: dict[str, tuple[int, int] | None] = {}
        for path in self._folder.glob(self._pattern):
            with suppress(OSError):  # It may go while we look.
                # A folder's time also moves when a file in it is made and removed again.
                stat = None if path.is_dir() else path.lstat()
                name = str(path.relative_to(self._folder))
                found[name] = (stat.st_size, stat.st_mtime_ns) if stat else None
        return found


def files_holding(folder: Path, text: str) -> list[str]:
    """The paths, from the folder, of its files that hold the text."""
    found = []
    for path in folder.rglob("*"):
        with suppress(OSError):
            if path.is_file() and text.encode() in path.read_bytes():
                found.append(str(path.relative_to(folder)))
    return sorted(found)


def environment_of(pid: int) -> str:
    """A process's variables, or nothing if it has gone or hides them."""
    with suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes())
    return ""


def descendants(ancestor: int) -> dict[int, str]:
    """The command line of each living process under another, by its id. Only Linux tells them."""
    children: dict[int, list[tuple[int, str]]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
            words = (folder / "cmdline").read_bytes().replace(b"\0", b" ").strip()
            children.setdefault(parent, []).append((int(folder.name), os.fsdecode(words)))
    found = list(children.get(ancestor, ()))
    for pid, _ in found:
        found += children.get(pid, ())
    return {pid: command for pid, command in found if command}  # A zombie has no command line.
