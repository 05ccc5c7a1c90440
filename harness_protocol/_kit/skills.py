"""Finding the skills in an attempt's folders of skills."""

from collections.abc import Iterable
from pathlib import Path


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
