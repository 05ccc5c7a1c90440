"""The user's own Codex files, as far as we must know them before Codex has started."""

import base64
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from harness_protocol import HarnessSettings

SYSTEM_FOLDER = Path("/etc/codex")


def variable(name: str, settings: HarnessSettings) -> str | None:
    """A variable of the harness's `env`, else of the host's environment."""
    return settings.env.get(name, os.environ.get(name)) or None


def users_home(settings: HarnessSettings) -> Path:
    if home := variable("CODEX_HOME", settings):
        return Path(home).absolute()
    return Path(variable("HOME", settings) or Path.home(), ".codex")


def content(path: str | os.PathLike[str]) -> bytes | None:
    """None unless it is a regular file that we may read. Opening a pipe could block."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read()
    return None


def read_config(home: Path) -> dict[str, Any]:
    """A home's `config.toml`, which the caller must not change. Codex reports a broken one."""
    return _parsed(data) if (data := content(home / "config.toml")) else {}


@lru_cache(4)
def _parsed(data: bytes) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(data.decode())
    except ValueError:
        return {}


def login_identity(home: Path) -> object:
    """Who is logged in. It stays the same when Codex refreshes the login's tokens."""
    if (data := content(home / "auth.json")) is None:
        return None
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        login = msgspec.json.decode(data)
        tokens = login["tokens"]
        claims = base64.urlsafe_b64decode(tokens["id_token"].split(".")[1] + "==")
        user = msgspec.json.decode(claims)
        who = user.get("sub"), user.get("email"), tokens.get("account_id")
        return login.get("auth_mode"), login.get("OPENAI_API_KEY"), who
    return data
