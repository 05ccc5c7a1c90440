"""The files that an agent must not read: the host's state, and those that hold keys.

The state holds every session's conversation. Worse, the file tools run in the host's process, and
closing any descriptor of a file drops all of that process's POSIX locks on it, which SQLite needs.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")
# Each row has a variable that names a folder, that folder's default under the home, and the files
# or folders in it that can hold a key.
_LOGINS = (
    ("CODEX_HOME", ".codex", ("auth.json", "config.toml", ".env")),
    ("CLAUDE_CONFIG_DIR", ".claude", (".credentials.json", "settings.json")),
    ("CLAUDE_CONFIG_DIR", "", (".claude.json",)),
    ("ANTHROPIC_CONFIG_DIR", ".config/anthropic", ("configs", "credentials")),
    ("GEMINI_CLI_HOME", "", (".gemini/.env", ".gemini/oauth_creds.json", ".gemini/settings.json")),
    ("XDG_DATA_HOME", ".local/share", ("opencode/auth.json",)),
    ("XDG_CONFIG_HOME", ".config", ("opencode/opencode.json", "opencode/opencode.jsonc")),
    ("XDG_CONFIG_HOME", ".config", ("harness-host/config.json5",)),
    ("HOME", "", (".aws/credentials", ".config/gcloud/application_default_credentials.json")),
)


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def key_files(own: Iterable[Path]) -> list[Path]:
    """The real paths of the host's `own` files and of agent programs' logins, where they exist."""
    home, found = os.path.expanduser("~"), list(map(str, own))
    for variable, default, names in _LOGINS:
        folders = filter(None, (os.environ.get(variable), os.path.join(home, default)))
        found += (os.path.join(folder, name) for folder in folders for name in names)
    return [real_path(path) for path in found if os.path.isfile(path) or os.path.isdir(path)]


def state_roots(state_dir: Path) -> Iterator[Path]:
    """The state directory, and the places to which symbolic links have moved parts of it."""
    yield state_dir
    with suppress(OSError), os.scandir(state_dir) as entries:
        links = [os.path.realpath(entry) for entry in entries if entry.is_symlink()]
        yield from (Path(link + suffix) for link in links for suffix in _SQLITE_SUFFIXES)


def is_host_state(path: Path, state_dir: Path, workspace: Path) -> bool:
    """Whether the path leads into the state directory. All three paths must be resolved.

    A workspace that lies inside the state directory is not part of it.
    """
    roots = list(state_roots(state_dir))
    for place in (path, *path.parents):
        if any(_is_same(place, root) for root in roots):
            return True
        if place == workspace and any(_is_same(above, state_dir) for above in place.parents):
            break
    if not path.is_file() or (found := path.stat()).st_nlink == 1:
        return False
    return any(os.path.samestat(found, other) for other in _files(state_dir, workspace))


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether the resolved path is one of the others, by any name, or lies inside one."""
    return any(path.is_relative_to(other) or _is_same(path, other) for other in others)


def _is_same(one: Path, other: Path) -> bool:
    # A file can have two paths, through a bind mount or on a disk that ignores case.
    with suppress(OSError):
        return one == other or one.samefile(other)
    return False


def _files(state_dir: Path, workspace: Path) -> Iterator[os.stat_result]:
    for folder, folders, names in os.walk(state_dir):
        folders[:] = (name for name in folders if Path(folder, name) != workspace)
        for name in names:
            with suppress(OSError):
                yield os.stat(os.path.join(folder, name))
