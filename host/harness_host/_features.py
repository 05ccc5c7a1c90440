"""What a turn asks of its runtime: a sandbox, variables, skills, a budget and the like."""

import os
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from harness_host.config import Agent
from harness_protocol import Access
from harness_protocol.errors import InputError

FOLDER_LISTS = ("writable", "skills")
_SWITCHES = ("project_instructions", "os_sandbox", "network")
_BUDGETS = ("max_tokens", "max_tool_calls")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NOT_IN_A_VALUE = re.compile("[\0\ud800-\udfff]")
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # The rest stand for raw bytes.
_MOST_ENV_BYTES = 100_000  # Linux starts no program that has a variable or an argument of 128 KiB.


class Features(Struct, frozen=True, kw_only=True):
    """The options that every runtime spells alike, and that a runtime may be unable to honour.

    Each is a field of `TurnSpec`, of `Agent`, of `Contract` and of `Attempt`, by the same name.
    """

    project_instructions: bool = True
    os_sandbox: bool = False
    network: bool | None = None
    writable: tuple[str, ...] = ()
    env: dict[str, str] = {}
    skills: tuple[str, ...] = ()
    max_tokens: int | None = None
    max_tool_calls: int | None = None

    @property
    def asked(self) -> list[str]:
        """The names of those that differ from their defaults."""
        return [name for name in FEATURES if getattr(self, name) != getattr(_DEFAULTS, name)]


_DEFAULTS = Features()
FEATURES = Features.__struct_fields__


def check_features(options: Mapping[str, Any]) -> None:
    """Raise `InputError` for a value of the wrong form. `options` holds no None."""
    for name in _SWITCHES:
        if not isinstance(options.get(name, True), bool):
            raise InputError(f"{name} is {options[name]!r}; give True or False")
    for name in _BUDGETS:
        if type(limit := options.get(name, 0)) is not int or not 0 <= limit < 2**53:
            raise InputError(f"{name} is {limit!r}; give a whole number, 0 or more")
    for name in FOLDER_LISTS:
        paths = options.get(name, ())
        if not isinstance(paths, list | tuple) or not all(
            isinstance(path, str | os.PathLike) and path for path in paths
        ):
            raise InputError(f"{name} must be a list of folders' paths, none of them empty")
    _check_env(options.get("env", {}))


def resolve_features(options: Mapping[str, Any], agent: Agent, access: Access) -> Features:
    """Fill the gaps in checked options from the agent. The folders are left as given."""
    values = {
        name: getattr(agent, name) if options[name] is None else options[name] for name in FEATURES
    }
    if agent.env:
        values["env"] = {**agent.env, **values["env"]}
        _check_env(values["env"])
    values["env"] = dict(values["env"])
    for name in FOLDER_LISTS:
        values[name] = tuple(map(os.fspath, values[name]))
    if options["writable"] and access == "read-only":
        raise InputError("writable folders need access workspace-write, but access is read-only")
    if access == "read-only":  # That outranks the agent's folders.
        values["writable"] = ()
    return Features(**{name: value for name, value in values.items() if value is not None})


def find_workspace(given: object, *, check: bool = True) -> str:
    """The workspace's absolute path on this machine. With `check`, it must exist."""
    if not isinstance(given, str | os.PathLike | None):
        raise InputError(f"the workspace must be a path, not {type(given).__name__}")
    path = os.path.expanduser(given or os.curdir)
    if _NOT_IN_A_PATH.search(path) or (check and not os.path.isdir(path)):
        raise InputError(f"the workspace {path} is not a directory; create it, or give another")
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise InputError("the working directory no longer exists; give a workspace") from None


def find_folders(features: Features, *, check: bool = True) -> Features:
    """The features with the folders' real paths, which a sandbox needs. See `find_workspace`."""

    def find(given: str, option: str) -> str:
        path = os.path.expanduser(given)
        if _NOT_IN_A_VALUE.search(path) or (check and not os.path.isdir(path)):
            problem = f"{option} has {path!r}, which is not a directory"
            raise InputError(f"{problem}; create it, or mend it")
        return os.path.realpath(path)

    found = {
        name: tuple(dict.fromkeys(find(path, name) for path in getattr(features, name)))
        for name in FOLDER_LISTS
    }
    return replace(features, **found)


def _check_env(env: object) -> None:
    """The errors never quote a value, since it may be a secret."""
    if not isinstance(env, Mapping):
        raise InputError(f"env must map names to strings, not be a {type(env).__name__}")
    for name, value in env.items():
        if not (isinstance(name, str) and _VARIABLE_NAME.fullmatch(name)):
            shown = name.partition("=")[0] if isinstance(name, str) else name
            raise InputError(f"env has a bad name at {shown!r}; use only letters, digits and _")
        if not isinstance(value, str):
            raise InputError(f"env's {name} must be a string, not {type(value).__name__}")
        if _NOT_IN_A_VALUE.search(value):
            raise InputError(f"env's {name} has a NUL or a lone surrogate, which no variable can")
    if sum(len(f"{name}={value}".encode()) for name, value in env.items()) > _MOST_ENV_BYTES:
        raise InputError(f"env is over the limit of {_MOST_ENV_BYTES:,} bytes; use a file instead")
