"""What `os_sandbox` keeps from the agent's commands: the state directory, and files with keys."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from harness_codex._user_files import users_home, variable
from harness_protocol import Attempt, HarnessContext, HarnessSettings
from harness_protocol.errors import SelectionError, StorageError

_IN_CODEX_HOME = ("auth.json", "config.toml", ".env", ".credentials.json", "shell_snapshots")
_IN_HOME = (".claude.json", ".claude/.credentials.json")


def hidden_paths(
    attempt: Attempt, context: HarnessContext, settings: HarnessSettings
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
    codex_home, home = users_home(settings), variable("HOME", settings) or Path.home()
    keys = [*(codex_home / n for n in _IN_CODEX_HOME), *(Path(home, n) for n in _IN_HOME)]
    try:
        for folder in (state, own):  # Another turn could make and fill one while a command runs.
            folder.mkdir(0o700, parents=True, exist_ok=True)
        found = {own, *_around(state, needed), *map(_real, filter(os.path.exists, keys))}
    except OSError as error:
        raise StorageError(f"cannot use the state directory {state}: {error.strerror}") from None
    return sorted(path for path in found if found.isdisjoint(path.parents))


def _around(path: Path, needed: Collection[Path]) -> Iterator[Path]:
    """All of `path` but the needed folders. Codex cannot show a folder inside a hidden one."""
    if not any(folder.is_relative_to(path) for folder in needed):
        yield path
    elif path not in needed:
        for entry in path.iterdir():
            if not entry.is_symlink():
                yield from _around(entry, needed)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
