"""A turn's skills, as a list in its instructions.

Codex's own roots of skills belong to the whole child, which other sessions share. Its models load
a skill by reading the file, and can do just that with one from our list.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from harness_protocol import find_skills, run_in_thread
from harness_protocol.errors import InputError

_INTRODUCTION = (
    "# Skills for this turn\n\n"
    "A skill is a folder of instructions for one kind of task. If the user names one of these, or "
    "the task fits its description, read its SKILL.md with a shell command before you begin, and "
    "follow it. Paths in that file are relative to its folder."
)
_HEAD_CHARACTERS, _FIELD_CHARACTERS = 16_384, 1024
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---", re.DOTALL | re.MULTILINE)


async def list_skills(folders: Sequence[str]) -> list[str]:
    """One line for each skill in the folders."""
    if not folders:
        return []
    return await run_in_thread(lambda: [_describe(skill) for skill in find_skills(folders)])


def with_skills(instructions: str, lines: Sequence[str]) -> str:
    if not lines:
        return instructions
    return "\n\n".join(filter(None, (instructions, _INTRODUCTION, "\n".join(lines))))


def _describe(skill: Path) -> str:
    path = skill / "SKILL.md"
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            found = _FRONT_MATTER.match(file.read(_HEAD_CHARACTERS))
    except OSError as error:
        raise InputError(f"cannot read the skill {path}: {error.strerror}") from None
    front = found[1] if found else ""
    facts = {
        "name": _field(front, "name") or skill.name,
        "description": _field(front, "description"),
        "file": str(path),
    }
    return f"- {json.dumps(facts, ensure_ascii=False)}".encode(errors="replace").decode()


def _field(front_matter: str, name: str) -> str:
    """A YAML scalar as one line. It may be quoted, or go on in indented lines."""
    found = re.search(rf"^{name}:(?:[ \t]*[|>][+-]?$)?(.*(?:\n(?:[ \t].*)?$)*)", front_matter, re.M)
    text = " ".join(found[1].split()) if found else ""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return text[:_FIELD_CHARACTERS]
