"""A turn's skills, as a list in its instructions.

Codex's own roots of skills belong to the whole child, which other sessions share. Its models load
a skill by reading the file, and can do just that with one from our list.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from harness_protocol import find_skills, parse_skill, run_in_thread
from harness_protocol.errors import InputError

_INTRODUCTION = (
    "# Skills for this turn\n\n"
    "A skill is a folder of instructions for one kind of task. If the user names one of these, or "
    "the task fits its description, read its SKILL.md with a shell command before you begin, and "
    "follow it. Paths in that file are relative to its folder."
)
_HEAD_CHARACTERS = 16_384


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
            name, description, _ = parse_skill(file.read(_HEAD_CHARACTERS), skill)
    except OSError as error:
        raise InputError(f"cannot read the skill {path}: {error.strerror}") from None
    facts = {"name": name, "description": description, "file": str(path)}
    return f"- {json.dumps(facts, ensure_ascii=False)}".encode(errors="replace").decode()
