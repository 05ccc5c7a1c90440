"""A project's instructions, which are its AGENTS.md files.

Codex usually reads them itself, but in a sealed turn we do. Codex 0.125.0 would follow a link to a
hidden file, and 0.167.0 would leave an empty `.git` in each folder that the sandbox may write to.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from harness_codex._settings import Settings
from harness_codex._user_files import content

LIMIT = "project_doc_max_bytes"

_NAMES = ("AGENTS.override.md", "AGENTS.md")
_DEFAULT_BYTES = 32 << 10
_HEADING = "# The project's instructions, from its AGENTS.md"


def read_instructions(workspace: str, own: Settings) -> str:
    """The files from the project's root down to the workspace, as Codex would choose them."""
    limit = own.get(LIMIT)
    data = b"\n\n".join(_documents(workspace, own))
    text = data[: limit if isinstance(limit, int) else _DEFAULT_BYTES].decode(errors="replace")
    return f"{_HEADING}\n\n{text}" if text.strip() else ""


def _documents(workspace: str, own: Settings) -> Iterator[bytes]:
    markers = own.get("project_root_markers")
    names = (*_NAMES, *(own.get("project_doc_fallback_filenames") or ()))
    folders = _up_to_root(workspace, [".git"] if markers is None else markers)
    for folder in reversed(folders):
        paths = (os.path.join(folder, name) for name in names)
        path = next(filter(os.path.isfile, paths), None)
        if path and (not os.path.islink(path) or _may_follow(path, folders[-1], own)):
            yield content(path) or b""


def _up_to_root(workspace: str, markers: list[str]) -> list[str]:
    """The workspace and the folders above it, as far as the project reaches."""
    folders = [workspace]
    while not any(os.path.exists(os.path.join(folders[-1], marker)) for marker in markers):
        if (parent := os.path.dirname(folders[-1])) == folders[-1]:
            return [workspace]
        folders.append(parent)
    return folders


def _may_follow(link: str, root: str, own: Settings) -> bool:
    """Whether a link leads to another of the project's documents, which no profile can hide."""
    target = Path(os.path.realpath(link))
    is_document = target.suffix == ".md" and target.is_relative_to(os.path.realpath(root))
    return is_document and str(own.get("default_permissions") or ":").startswith(":")
