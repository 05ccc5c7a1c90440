"""Finding the skills in an attempt's folders of skills, and reading what they say of themselves."""

import re
from collections.abc import Iterable
from pathlib import Path

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_MOST_CHARACTERS = 1024  # As for a description in the Agent Skills specification.


def find_skills(folders: Iterable[str]) -> list[Path]:
    """The folder of each skill, which holds its `SKILL.md`. This reads the disk, so it blocks.

    A given folder is either one skill, or has skills directly inside it.
    """
    found: list[Path] = []
    for folder in map(Path, folders):
        if (folder / "SKILL.md").is_file():
            found.append(folder)
        else:
            found += sorted(file.parent for file in folder.glob("*/SKILL.md") if file.is_file())
    return list(dict.fromkeys(found))


def parse_skill(text: str, folder: Path) -> tuple[str, str, str]:
    """The name, the description and the body of the `SKILL.md` in a folder.

    By default the name is the folder's, and the description is the first line of the body.
    """
    head = _FRONT_MATTER.match(text)
    fields, body = (head[1], text[head.end() :]) if head else ("", text)
    name = _field("name", fields) or folder.name
    description = _field("description", fields) or body.strip().partition("\n")[0]
    return name[:_MOST_CHARACTERS], description[:_MOST_CHARACTERS], body


def _field(name: str, front_matter: str) -> str:
    """A text field, on one line. Many skills' front matter is not valid YAML, so none is asked."""
    found = re.search(
        rf"(?m)^{name}:[ \t]*(?:[>|][-+\d]*[ \t]*$)?(.*(?:\n+[ \t].*)*)", front_matter
    )
    text = " ".join(found[1].split()) if found else ""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace("''" if text[0] == "'" else '\\"', text[0])
    return text
