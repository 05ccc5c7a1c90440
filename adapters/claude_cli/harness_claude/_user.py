"""Reading what the user has set up for the CLI: their settings file, variables and login.

The CLI is not allowed to load that file itself, because its `allow` rules, hooks and plugins would
widen a turn's access. We read it, and pass on the parts that choose an account or restrict.
"""

import codecs
import os
import re
import shlex
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness_claude import _variables as variables
from harness_claude._wire import Json
from harness_protocol.errors import ConfigError

T = TypeVar("T")

_LARGEST_SCRIPT = 1 << 16
_SCRIPT_SUFFIXES = (".sh", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl")
_PROJECT_DIR = re.compile(r"\$(CLAUDE_PROJECT_DIR|PWD)\b|\$\{(CLAUDE_PROJECT_DIR|PWD)\}")
_SET_BY_SHELLS = ("_", "PWD", "OLDPWD", "SHLVL")


class _Identity(Struct, frozen=True, rename="camel"):
    account_uuid: str | None = None
    organization_uuid: str | None = None


class _State(Struct, rename="camel"):
    """The parts of `.claude.json` that matter. The CLI rewrites the rest all the time."""

    oauth_account: _Identity | None = None
    primary_api_key: str | None = None
    env: Json = {}


class _Tokens(Struct, frozen=True, rename="camel"):
    access_token: str | None = None


class _Credentials(Struct, rename="camel"):
    claude_ai_oauth: _Tokens | None = None


class _Env(Struct):
    env: Json = {}


class UserSetup(Struct, frozen=True, kw_only=True):
    """What the CLI would find if the user ran it alone.

    `settings` is the content of their settings `file`, and `env` holds the variables that it sets.
    `login` changes whenever they log in, log out or switch accounts, and is empty without a login.
    """

    home: Path
    settings: Json = {}
    env: dict[str, str] = {}
    exported: dict[str, str] = {}
    login: tuple[object, ...] = ()

    def __repr__(self) -> str:
        return f"UserSetup({self.home})"

    @property
    def file(self) -> Path:
        return self.home / "settings.json"

    def read_as(self, shape: type[T]) -> T:
        """The settings that `shape` declares. Raises `ConfigError` if one has another type."""
        try:
            return msgspec.convert(self.settings, shape)
        except msgspec.ValidationError as error:
            raise bad_settings(self.file, error) from None

    def needed_by(self, commands: Iterable[str]) -> dict[str, str]:
        """The exported variables that the commands, or their scripts, mention. This blocks."""
        texts = [text for c in commands for text in (c, *map(_script_text, scripts_of(c)))]
        words = set(re.findall(r"\w+", " ".join(texts))).difference(_SET_BY_SHELLS)
        return {n: v for n, v in self.exported.items() if n in words and variables.is_plain(n)}

    def with_settings(self) -> "UserSetup":
        """This setup with its file read. This blocks. Raises `ConfigError` if that is unusable."""
        found = replace(self, settings=_read_settings(self.file))
        env = self.env | _variables_in(found.read_as(_Env).env)
        for name, value in env.items():
            if not name or "=" in name or "\0" in name + value:
                raise bad_settings(self.file, f"`env` has {name!r}, which cannot be a variable")
        return replace(found, env=env)


def read_user_setup(harness_env: Mapping[str, str]) -> UserSetup:
    """All but the settings file. This blocks."""
    exported = dict(os.environ)
    # The child starts in the workspace, where a relative path would name another file.
    for name in filter(exported.get, variables.FILES):
        exported[name] = os.path.abspath(exported[name])
    seen = exported | dict(harness_env)
    moved = seen.get(variables.CONFIG_DIR)
    base = Path(moved or seen.get("HOME") or os.path.expanduser("~")).absolute()
    home = base if moved else base / ".claude"
    state = _read_cli_file(base / ".claude.json", _State)
    tokens = _read_cli_file(home / ".credentials.json", _Credentials).claude_ai_oauth
    login = tuple(filter(None, (tokens, state.oauth_account, state.primary_api_key)))
    return UserSetup(home=home, env=_variables_in(state.env), exported=exported, login=login)


def bad_settings(file: Path, why: object) -> ConfigError:
    return ConfigError(f"the Claude CLI's settings in {file} cannot be used: {why}")


def without_settings(error: ConfigError) -> str:
    return f"{error.message}; this route has a server of its own, and runs without them"


def scripts_of(command: str) -> list[str]:
    """The files that a shell command names by an absolute path."""
    return [word for word in _words(command) if os.path.isabs(word) and os.path.isfile(word)]


def paths_in(command: str) -> list[str]:
    """The words of a shell command that may name a script. It runs in the workspace."""
    words = _words(_PROJECT_DIR.sub(".", command))
    return [word for word in words if "/" in word or word.endswith(_SCRIPT_SUFFIXES)]


def _words(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return [os.path.expanduser(os.path.expandvars(word)) for word in lexer]
    except ValueError:
        return []


def _script_text(path: str) -> str:
    with suppress(OSError, UnicodeError):
        if os.path.getsize(path) <= _LARGEST_SCRIPT:
            return Path(path).read_text("utf-8")
    return ""


def _read_settings(file: Path) -> Json:
    try:
        text = _read(file).removeprefix(codecs.BOM_UTF8)
        return msgspec.json.decode(text.strip() or b"{}", type=Json)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise bad_settings(file, error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise bad_settings(file, error) from None


def _read_cli_file(file: Path, shape: type[T]) -> T:
    """A file that the CLI writes. If it is damaged, that is for the CLI to report or repair."""
    try:
        return msgspec.json.decode(_read(file), type=shape)
    except (OSError, ValueError, RecursionError):
        return shape()


def _read(file: Path) -> bytes:
    if stat.S_ISFIFO(file.stat().st_mode):
        raise ValueError("it is a pipe, and reading it could wait for ever")
    return file.read_bytes()


def _variables_in(env: Json) -> dict[str, str]:
    return {n: v if isinstance(v, str) else msgspec.json.encode(v).decode() for n, v in env.items()}
