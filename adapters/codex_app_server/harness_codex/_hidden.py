"""What `os_sandbox` keeps from the agent's commands: the state directory, and files with keys."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from harness_codex._user_files import users_home
from harness_protocol import Attempt, HarnessContext, HarnessSettings
from harness_protocol.errors import SelectionError, StorageError
from harness_protocol.transport import key_files, state_roots

_OF_CODEX = ("auth.json", "config.toml", ".env", ".credentials.json", "shell_snapshots")


def hidden_paths(
    attempt: Attempt, context: HarnessContext, settings: HarnessSettings, *, modern: bool
) -> list[Path]:
    """The real paths to hide, without the folders in them that the attempt needs."""
    own = _real(context.state_dir)
    needed = [*map(_real, (attempt.workspace, *attempt.writable, *attempt.readable))]
    state = _real(context.host_state_dir or own)
    threads = own.parent if context.host_state_dir else own  # Every runtime's are in there.
    for folder in needed:
        if folder == state or folder.is_relative_to(threads):
            raise SelectionError(
                f"os_sandbox hides the state directory, so the agent cannot use {folder}; "
                "choose a folder outside it"
            )
    try:
        for folder in (state, own):  # Another turn could make and fill one while a command runs.
            folder.mkdir(0o700, parents=True, exist_ok=True)
        found = {path for root in state_roots(state) for path in _around(root, needed)}
    except OSError as error:
        raise StorageError(f"cannot use the state directory {state}: {error.strerror}") from None
    found |= {own, *_keys(context, settings, needed, modern=modern)}
    kept = (path for path in found if path.is_dir() or path.is_file())
    return sorted(path for path in kept if found.isdisjoint(path.parents))


def _keys(
    context: HarnessContext, settings: HarnessSettings, needed: Collection[Path], *, modern: bool
) -> list[Path]:
    """The files with keys. An older Codex can hide only one file, so it is given their folders."""
    home = users_home(settings)
    files = key_files([*context.private_files, *(home / name for name in _OF_CODEX)])
    if modern:
        return files
    folders = map(_real, (home, Path.home() / ".codex", Path.home() / ".claude"))
    return files + [folder for folder in folders if not _holds_any(folder, needed)]


def _around(path: Path, needed: Collection[Path]) -> Iterator[Path]:
    """All of `path` but the needed folders. Codex cannot show a folder inside a hidden one."""
    if not _holds_any(path, needed):
        yield path
    elif path not in needed:
        for entry in path.iterdir():
            if not entry.is_symlink():
                yield from _around(entry, needed)


def _holds_any(path: Path, folders: Collection[Path]) -> bool:
    return any(folder.is_relative_to(path) for folder in folders)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
