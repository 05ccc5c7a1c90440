"""Resolves the config's paths and command lines, relative to the config file's folder."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness_host.config._places import Place, mistake


def resolve_path(path: str, folder: Path) -> str:
    return os.path.abspath(folder / os.path.expanduser(path))


def resolve_env(env: Mapping[str, str]) -> dict[str, str]:
    """Expand a leading `~/`, as a shell's assignment would."""
    return {k: os.path.expanduser(v) if v.startswith("~/") else v for k, v in env.items()}


def split_command(line: str, folder: Path, place: Place) -> list[str]:
    """Split as a shell would, unless the whole line is the path of a file."""
    if os.path.isfile(resolve_path(line, folder)):
        return [line]
    try:
        return shlex.split(line)
    except ValueError:
        raise mistake(place, "a quote is not closed; or write the command as a list") from None


def resolve_command(words: Sequence[str], folder: Path) -> tuple[str, ...]:
    """Make the paths in a command absolute, so that its working directory cannot change them."""
    return tuple(
        resolve_path(word, folder) if _is_path(word, folder, program=index == 0) else word
        for index, word in enumerate(words)
    )


def _is_path(word: str, folder: Path, *, program: bool) -> bool:
    if os.path.isabs(word):
        return False
    if program:
        return "/" in word
    if word.startswith(("./", "../", "~/")):
        return True
    return ("." in word or "/" in word) and os.path.isfile(folder / word)
