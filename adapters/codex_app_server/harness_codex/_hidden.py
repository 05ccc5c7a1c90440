"""What `os_sandbox` keeps from the agent's commands: the state directory, and files with keys."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from harness_codex._user_files import users_home, variable
from harness_protocol import Attempt, HarnessContext, HarnessSettings
from harness_protocol.errors import SelectionError, StorageError

_OF_CODEX = ("auth.json", "config.toml", ".env", ".credentials.json", "shell_snapshots")
_OF_CLAUDE = (".credentials.json", ".claude.json", "settings.json")


def hidden_paths(
    attempt: Attempt, context: HarnessContext, settings: HarnessSettings, *, modern: bool
) -> list[Path]:
    """The real paths to hide, without the folders in them that the attempt needs."""
    own = _real(context.state_dir)
    needed = [*map(_real, (attempt.workspace, *attempt.writable, *attempt.readable))]
    state = _real(context.host_state_dir or own)
    for folder in needed:
        if folder == state or folder.is_relative_to(own):
            raise SelectionError(
                f"os_sandbox hides the state directory, so the agent cannot use {folder}; "
                "choose a folder outside it"
            )
    keys = [*context.private_files, *_logins(settings, needed, modern=modern)]
    try:
        for folder in (state, own):  # Another turn could make and fill one while a command runs.
            folder.mkdir(0o700, parents=True, exist_ok=True)
        found = {own, *_around(state, needed), *map(_real, filter(os.path.exists, keys))}
    except OSError as error:
        raise StorageError(f"cannot use the state directory {state}: {error.strerror}") from None
    # A record may go to a device, such as /dev/null, which commands need.
    kept = (path for path in found if path.is_dir() or path.is_file())
    return sorted(path for path in kept if found.isdisjoint(path.parents))


def _logins(settings: HarnessSettings, needed: Collection[Path], *, modern: bool) -> Iterator[Path]:
    """The files with keys. An older Codex can hide only one file, so it is given their folders."""
    home = Path(variable("HOME", settings) or Path.home())
    claude = Path(variable("CLAUDE_CONFIG_DIR", settings) or home / ".claude")
    yield home / ".claude.json"
    folders = {users_home(settings): _OF_CODEX, home / ".codex": _OF_CODEX, claude: _OF_CLAUDE}
    for folder, names in folders.items():
        if not (modern or _holds_any(_real(folder), needed)):
            yield folder
        yield from (folder / name for name in names)  # Each may be a link that leads elsewhere.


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
