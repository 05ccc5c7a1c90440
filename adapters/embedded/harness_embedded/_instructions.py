"""The model's instructions: the caller's, the workspace's `AGENTS.md`, and the list of skills."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from harness_embedded._disk import as_text, read_start
from harness_embedded._folders import Folders, Refused
from harness_protocol import Attempt, parse_skill

MAX_PROJECT_CHARS = 64_000
_MOST_BYTES = 4 * (MAX_PROJECT_CHARS + 2)  # Enough to pass the limit in any encoding.
# A link in a cloned repository must not pass off a file such as `.env` as instructions.
_DOCUMENT_NAME = re.compile(r"(?i).*\.(md|mdc|markdown)|\.\w*rules")
_SKILLS = (
    "These skills have instructions for particular tasks. When a task fits one, read its file "
    "first. The paths in that file are relative to its folder."
)

Warn = Callable[[str], None]


def instructions(attempt: Attempt, from_files: str) -> str:
    """The whole text for the model. `from_files` is what `read_instructions` gave."""
    parts = [attempt.instructions or "You are a helpful assistant.", _place(attempt), from_files]
    if attempt.output_schema is not None:
        schema = msgspec.json.encode(attempt.output_schema).decode()
        parts.append(f"Your final answer must be only JSON that matches this schema: {schema}")
    return "\n\n".join(filter(None, parts))


def read_instructions(attempt: Attempt, folders: Folders, warn: Warn) -> str:
    """The part that comes from files. This blocks. One that cannot be used is only a warning."""
    parts = []
    if attempt.project_instructions:
        # At some three characters to a token, the file may fill a third of a small window.
        limit = min(MAX_PROJECT_CHARS, attempt.plan.context_tokens)
        parts.append(_project(folders, limit, warn))
    if skills := list(_skills(folders, warn)):
        parts.append("\n".join((_SKILLS, *skills)))
    return "\n\n".join(filter(None, parts))


def _place(attempt: Attempt) -> str:
    text = f"The workspace is {attempt.workspace}, and your access to it is {attempt.access}."
    if attempt.writable:
        text += f" You may also write in {', '.join(attempt.writable)}."
    return text


def _project(folders: Folders, limit: int, warn: Warn) -> str:
    file = folders.workspace / "AGENTS.md"
    if not (os.path.lexists(file) and (text := _read(file, folders, warn))):
        return ""
    if len(text) > limit:
        warn(f"{file} is too long, so the model is given only its first {limit:,} characters")
        text = f"{text[:limit]}\n[The file goes on. Read it if you need the rest.]"
    return f"The project's instructions, from AGENTS.md in the workspace:\n\n{text.strip()}"


def _skills(folders: Folders, warn: Warn) -> Iterator[str]:
    for folder in folders.skills:
        if (text := _read(folder / "SKILL.md", folders, warn)) is None:
            continue
        name, description, _ = parse_skill(text, folder)
        yield f"- {name}: {description} (file: {folder / 'SKILL.md'})"


def _read(file: Path, folders: Folders, warn: Warn) -> str | None:
    """The start of a document's text, or None after a warning."""
    try:
        path = folders.resolve(file)
        folders.refuse_key_file(file, path)
        if not _DOCUMENT_NAME.fullmatch(path.name):
            raise Refused(f"{file} is a link to a file that is not Markdown.")
        if (text := as_text(read_start(path, _MOST_BYTES))) is None:
            raise ValueError(f"{file} is not a text file.")
    except (Refused, OSError, ValueError) as error:
        warn(f"the model is not given {file.name}: {str(error).removesuffix('.')}")
        return None
    return re.sub(r"\r\n?", "\n", text) if text.strip() else ""
