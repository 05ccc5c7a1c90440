"""An attempt's skills, as a plugin that the CLI's Skill tool can load.

The plugin has a copy of each SKILL.md without its front matter, because that can grant tools,
register hooks and choose a model.
"""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from harness_protocol import find_skills, parse_skill
from harness_protocol.errors import InputError

PLUGIN = "skills"
SETTINGS = {"disableBundledSkills": True, "disableSkillShellExecution": True}
# Otherwise the CLI reads any file that a skill mentions as `@path`, with no call that we could
# check. It also writes its own list of skills into the thread, where later turns would see it.
ENV = {"CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"}

_PREFACE = (
    "# Skills\n\nWhen one of these skills fits the task, load it with the Skill tool before you"
    " start. No other skill is available."
)


class Skill(Struct, frozen=True, kw_only=True):
    """One skill. `entries` are the names of the other files and folders in its `folder`."""

    name: str
    description: str
    body: str
    folder: str
    entries: tuple[str, ...]


def read_skills(folders: Iterable[str]) -> tuple[Skill, ...]:
    """The skills in the folders, each with a name of its own. This blocks."""
    skills: dict[str, Skill] = {}
    for folder in find_skills(folders):
        try:
            text = (folder / "SKILL.md").read_text("utf-8-sig", "replace")
            entries = sorted(name for name in os.listdir(folder) if name != "SKILL.md")
        except OSError as error:
            raise InputError(f"cannot read the skill in {folder}: {error.strerror}") from None
        name, description, body = parse_skill(text, folder)
        name = wanted = re.sub(r"[^\w-]+", "-", name)[:60]
        count = 1
        while name in skills:
            name = f"{wanted}-{(count := count + 1)}"
        skills[name] = Skill(
            name=name,
            description=description,
            body=body,
            folder=os.path.realpath(folder),
            entries=tuple(entries),
        )
    return tuple(skills.values())


def describe_skills(skills: Sequence[Skill]) -> str:
    """The list of skills for the system prompt."""
    lines = (f"- {s.name}: {s.description} ({s.folder}/SKILL.md)" for s in skills)
    return "\n".join([_PREFACE, "", *lines]) if skills else ""


def write_plugin(plugin: Path, skills: Sequence[Skill]) -> None:
    """Replace the plugin in that folder. With no skills, this only removes it. This blocks."""
    shutil.rmtree(plugin, ignore_errors=True)
    for skill in skills:
        (copy := plugin / "skills" / skill.name).mkdir(parents=True)
        body = skill.body.replace("${CLAUDE_SKILL_DIR}", skill.folder)
        front = f'---\nname: "{skill.name}"\ndescription: A skill\n---\n'
        (copy / "SKILL.md").write_text(front + body, "utf-8", "replace")
        for name in skill.entries:  # The CLI tells the model that the skill's files are here.
            (copy / name).symlink_to(Path(skill.folder, name))
    if skills:
        (manifest := plugin / ".claude-plugin" / "plugin.json").parent.mkdir()
        manifest.write_text(f'{{"name": "{PLUGIN}"}}')
