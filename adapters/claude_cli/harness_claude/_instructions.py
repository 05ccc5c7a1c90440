"""Reading a workspace's CLAUDE.md, for the system prompt.

The CLI could load it, with `--add-dir`. But it then writes the text into the thread, where it stays
after the file has changed, and in later turns that ask for no project instructions.
"""

import os
import re
from pathlib import Path

_FILES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_FALLBACK = "AGENTS.md"  # The CLI alone also reads this in a project that has no CLAUDE.md.
_TEXT_SUFFIXES = (".md", ".markdown", ".mdx", ".txt")
_MOST_BYTES = 256 << 10
_DEEPEST_IMPORT = 5
_CODE = re.compile(r"^ *(`{3,}|~{3,}).*?^ *\1|`[^`\n]+`", re.DOTALL | re.MULTILINE)
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |[^\s\0#])+)")
_PREFACE = (
    "# Project instructions\n\nThese files of the workspace hold its instructions. Follow them."
    " A file whose front matter lists `paths` applies only to the files that match."
)


class ProjectInstructions:
    """The instructions of one workspace. Making it blocks. `notices` tell of what was left out.

    An agent can write these files, and we read them with the host's rights. So a link or an
    `@import` is followed only to a text file in the workspace, and never to a key or a database.
    The workspace may contain the folder of every runtime's `threads`, which does not count.
    """

    def __init__(self, workspace: str, threads: Path) -> None:
        self._root, self._threads = Path(os.path.realpath(workspace)), threads
        self._texts: dict[Path, str] = {}
        self._room = _MOST_BYTES
        self.notices: list[str] = []
        for file in (*(self._present(*_FILES) or self._present(_FALLBACK)), *self._rules()):
            self._add(file, depth=0)

    @property
    def text(self) -> str:
        parts = [f"Contents of {file}:\n\n{text}" for file, text in self._texts.items() if text]
        return "\n\n".join([_PREFACE, *parts]) if parts else ""

    def _present(self, *names: str) -> list[Path]:
        return [self._root / name for name in names if os.path.lexists(f"{self._root}/{name}")]

    def _rules(self) -> list[Path]:
        if not os.path.isdir(top := self._root / ".claude/rules"):
            return []
        if not Path(os.path.realpath(top)).is_relative_to(self._root):
            self._leave_out(top, "it leads out of the workspace")
            return []
        files = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
        return sorted(file for file in files if file.suffix == ".md")

    def _add(self, file: Path, depth: int) -> None:
        real = Path(os.path.realpath(file))
        if real in self._texts or not os.path.isfile(real) or self._room < 0:
            return
        threads = os.path.realpath(self._threads)
        is_inside = real.is_relative_to(self._root) and not real.is_relative_to(threads)
        if not (is_inside and real.suffix.lower() in _TEXT_SUFFIXES):
            self._leave_out(file, "it is not a Markdown or .txt file inside the workspace")
            return
        try:
            with real.open("rb") as opened:
                data = opened.read(self._room + 1)
        except OSError as error:
            self._leave_out(file, f"it cannot be read ({error.strerror})")
            return
        text = self._texts[real] = data[: self._room].decode("utf-8-sig", "replace").strip()
        self._room -= len(data)
        if self._room < 0:
            self.notices.append(
                f"the project's instructions are cut off at {_MOST_BYTES >> 10} KiB, in {file}"
            )
        for name in _IMPORT.findall(_CODE.sub("", text)) if depth < _DEEPEST_IMPORT else ():
            path = os.path.expanduser(name.replace("\\ ", " ").rstrip(".,;:)"))
            self._add(real.parent / path, depth + 1)

    def _leave_out(self, file: Path, why: str) -> None:
        self.notices.append(f"{file} is left out of the project's instructions, because {why}")
