"""Finding the Codex program."""

import importlib.util
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from harness_protocol import HarnessSettings

_HOW_TO_INSTALL = "pip install 'harness-host[codex]', or npm install -g @openai/codex"


class Program(NamedTuple):
    """The command that starts Codex. `helpers` is a folder that Codex expects on its PATH."""

    command: tuple[str, ...]
    helpers: str | None = None


def find_program(settings: HarnessSettings) -> Program | None:
    """The config's command, else `codex` on PATH, else that of the `codex` extra."""
    name, *arguments = settings.command or ("codex",)
    if not arguments and os.path.basename(name) == "codex":
        arguments = ["app-server"]
    if found := shutil.which(name, path=settings.env.get("PATH")):
        return Program((found, *arguments))
    if name == "codex" and (extra := importlib.util.find_spec("codex_cli_bin")) and extra.origin:
        folder = os.path.dirname(extra.origin)
        command = (os.path.join(folder, "bin", "codex"), *arguments)
        return Program(command, os.path.join(folder, "codex-path"))
    return None


def package_files(program: Program) -> list[Path]:
    """The manifest of the package that the program is part of, then the binaries that it starts.

    npm's `codex` is only a launcher, which an upgrade may leave as it was.
    """
    for word in program.command[:2]:  # The first may be `node`.
        path = Path(os.path.realpath(word))
        package = path.parent.parent
        if path.name == "codex":
            return [package / "codex-package.json"]
        if path.name == "codex.js":
            places = ("vendor", "../codex-*/vendor", "node_modules/@openai/codex-*/vendor")
            binaries = (found for place in places for found in package.glob(f"{place}/*/*/codex"))
            return [package / "package.json", *binaries]
    return []


def packaged_version(program: Program) -> str | None:
    """The version that the program's package declares. Only a running Codex knows for certain."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(msgspec.json.decode(package_files(program)[0].read_bytes())["version"])
    return None


def why_missing(settings: HarnessSettings) -> str:
    if settings.command and settings.command[0] != "codex":
        return f"{settings.command[0]} is not an executable; correct harnesses.codex.command"
    return f"codex is not installed; {_HOW_TO_INSTALL}"


def how_to_log_in(settings: HarnessSettings) -> str:
    """Advice on logging in. It gives the program's path if a shell would not find its name."""
    program = find_program(settings)
    name = program.command[0] if program else "codex"
    if os.path.basename(name) != "codex" or name == shutil.which("codex"):
        name = "codex"
    return f"run `{name} login`, set OPENAI_API_KEY, or give the provider an apiKey"
