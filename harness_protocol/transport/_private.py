"""The places that a sandbox must hide: the host's state, and the files that hold keys."""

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


def key_files(own: Iterable[Path]) -> list[Path]:
    """The real paths of the host's `own` files and of agent programs' logins, where they exist."""
    home, found = os.path.expanduser("~"), list(map(str, own))
    for variable, default, names in _LOGINS:
        folders = filter(None, (os.environ.get(variable), os.path.join(home, default)))
        found += (os.path.join(folder, name) for folder in folders for name in names)
    real = dict.fromkeys(map(os.path.realpath, found))
    return [Path(path) for path in real if os.path.isfile(path) or os.path.isdir(path)]


def state_roots(state_dir: Path) -> Iterator[Path]:
    """The state directory, and the places to which symbolic links have moved parts of it."""
    yield state_dir
    with suppress(OSError), os.scandir(state_dir) as entries:
        links = [os.path.realpath(entry) for entry in entries if entry.is_symlink()]
        yield from (Path(link + suffix) for link in links for suffix in _SQLITE_SUFFIXES)
