"""A turn's `env`, as settings of its thread.

Codex gives a command's variables to the program that builds the sandbox too, so a `PATH` or an
`LD_PRELOAD` would run code outside it. Codex and the login shell also overwrite some, such as
`LANG` and `PATH`. So each variable travels under another name, and bash exports it last of all,
inside the sandbox. The harmless ones are also set directly, for any other shell.
"""

import os
import pwd
import re
import sys
from collections.abc import Mapping

from harness_codex._settings import Settings
from harness_codex._wire import Json
from harness_protocol.errors import SelectionError

SCRIPT = os.path.join(os.path.dirname(os.path.realpath(__file__)), "_turn_env.bash")

_POLICY = "shell_environment_policy"
_PREFIX = "HARNESS_HOST_ENV_"
# What the C library, Codex's sandbox helper and the programs that it starts take orders from.
_OF_THE_LAUNCHER = re.compile(
    r"PATH|HOME|TMPDIR|LOCPATH|NLSPATH|(LD|GCONV|GLIBC|MALLOC|RIPGREP|CODEX)_.*"
)


def env_config(
    env: Mapping[str, str], temp: str | None, own: Settings, *, is_confined: bool
) -> Json:
    """Raises `SelectionError` for a variable that cannot be kept from the sandbox's launcher.

    `temp` is the commands' temp directory, if it is not Codex's.
    """
    if not (env or temp):
        return {}
    ours = {"TMPDIR": temp} if temp else {}
    variables = {name: env[name] for name in env if not _OF_THE_LAUNCHER.fullmatch(name)}
    if os.path.basename(shell := _login_shell()) == "bash":
        variables |= {_PREFIX + name: value for name, value in (ours | dict(env)).items()}
        # Bash expands BASH_ENV once, so the path itself must not be in it.
        variables |= {"BASH_ENV": "$HARNESS_HOST_SCRIPT", "HARNESS_HOST_SCRIPT": SCRIPT}
    elif is_confined and sys.platform == "linux" and (names := env.keys() - variables.keys()):
        raise SelectionError(
            f"Codex would build its sandbox with env's {', '.join(sorted(names))}, since the login "
            f"shell is {shell} and not bash; leave that out, or change the user's shell"
        )
    else:
        variables = ours | dict(env)
    config = {f"{_POLICY}.set.{name}": value for name, value in variables.items()}
    return config | _let_through([*variables], own)


def _let_through(names: list[str], own: Settings) -> Json:
    """Extend the user's list of the only variables to keep, in whichever form it has."""
    policy = own.table(_POLICY)
    if listed := policy.get("include_only"):
        return {f"{_POLICY}.include_only": [*listed, *names]}
    if "include" in own.table(f"{_POLICY}.filters").values():
        return {f"{_POLICY}.filters.{name.upper()}": "include" for name in names}
    return {}


def _login_shell() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_shell
    except KeyError:  # Codex then takes bash.
        return "bash"
