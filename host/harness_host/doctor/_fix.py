"""Writing a repaired config back to its file."""

import json
import os
import re
import shutil
import tempfile
from difflib import unified_diff
from itertools import count
from pathlib import Path
from typing import Any

from harness_host._api.host import Host
from harness_host.config._document import read_text
from harness_host.doctor._repair import repair
from harness_protocol import Record, Secrets
from harness_protocol.errors import ConfigError

_STRING_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(/[/*])""", re.DOTALL)


class Fix(Record, frozen=True, kw_only=True):
    """What was done to the config file. The `diff` leaves out changes of layout, and secrets."""

    path: str
    backup: str
    diff: str
    comments_lost: bool


def fix_config(host: Host) -> Fix | None:
    """Repair the host's config file, or return None if it needs no repair. Raises `ConfigError`."""
    config = host.config
    written = repair(config, host._registry.providers, host._selector)
    if config.path is None or _dump(written) == _dump(config.written):
        return None
    target = config.path.resolve()  # Rewrite a symlink's target, so that the link stays a link.
    had_comments = any(_STRING_OR_COMMENT.findall(read_text(target)))
    try:
        backup = _replace(target, _dump(written))
    except OSError as error:
        problem = f"cannot rewrite {target} ({error.strerror})"
        raise ConfigError(f"{problem}; make it and its folder writable") from None
    diff = _diff(config.written, written, old_name=str(backup), new_name=str(target))
    return Fix(path=str(target), backup=str(backup), diff=diff, comments_lost=had_comments)


def _dump(written: Any) -> str:
    return json.dumps(written, indent=2, ensure_ascii=False) + "\n"


def _replace(target: Path, text: str) -> Path:
    """Back up the file and replace it atomically, keeping its mode. Returns the backup's path."""
    target.open("r+b").close()  # A rename would go ahead even if the file is read-only.
    names = (f"{target}.bak{f'.{number}' if number else ''}" for number in count())
    backup = Path(next(name for name in names if not os.path.lexists(name)))
    _write_atomically(backup, target.read_bytes(), like=target)
    _write_atomically(target, text.encode(errors="backslashreplace"), like=target)
    return backup


def _write_atomically(path: Path, content: bytes, *, like: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        draft = Path(private, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(like, draft)
        draft.replace(path)


def _diff(old: Any, new: Any, *, old_name: str, new_name: str) -> str:
    secrets = Secrets()
    _collect_secrets(old, secrets)
    before, after = (_dump(secrets.redact_json(side)).splitlines(True) for side in (old, new))
    return "".join(unified_diff(before, after, old_name, new_name))


def _collect_secrets(value: Any, secrets: Secrets) -> None:
    if isinstance(value, dict):
        secrets.add_named({key: item for key, item in value.items() if isinstance(item, str)})
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _collect_secrets(item, secrets)
