"""Codex's two forms of a patch, as changes to files.

An item has a unified diff for each file. A hook comes before the item, and has only the patch as
the model wrote it.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import UnsetType

from harness_codex._wire import Change
from harness_protocol import FileChange

# Codex's diffs also end a line at a carriage return that stands alone.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_HUNK = re.compile(r"@@ -\d+(?:,\d+)? \+(\d+)")
_MOVED = re.compile(r"\n\nMoved to: .*\Z")
_SECTION = re.compile(r"^\*\*\* (Add|Delete|Update) File: (.+)\n", re.MULTILINE)
_MOVE = re.compile(r"\*\*\* Move to: (.+)\n")


def item_changes(changes: Sequence[Change]) -> tuple[FileChange, ...] | UnsetType:
    return FileChange.to_show(each for change in changes for each in _of_file(change))


def written_changes(patch: str, cwd: str) -> tuple[FileChange, ...] | UnsetType:
    """The changes in a model's patch, which does not tell what a deleted file holds."""
    _, *parts = _SECTION.split(patch)
    changes: list[FileChange] = []
    for action, name, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        path = os.path.join(cwd, name.strip())
        if action == "Delete":
            changes.append(FileChange(path, "", None))
        elif action == "Add":
            changes.append(FileChange(path, None, _texts(_LINE.findall(body))[1]))
        else:
            moved_to = os.path.join(cwd, move[1].strip()) if (move := _MOVE.match(body)) else None
            # A model may leave the space off an empty line that stays.
            changes += _hunks(path, moved_to, re.sub(r"(?m)^\n", " \n", body))
    return FileChange.to_show(changes)


def _of_file(change: Change) -> list[FileChange]:
    # For a file that comes or goes, Codex gives its content and not a diff.
    if change.kind.type == "add":
        return [FileChange(change.path, None, change.diff)]
    if change.kind.type == "delete":
        return [FileChange(change.path, change.diff, None)]
    moved_to = change.kind.move_path
    return _hunks(change.path, moved_to, _MOVED.sub("", change.diff) if moved_to else change.diff)


def _hunks(path: str, moved_to: str | None, diff: str) -> list[FileChange]:
    found = [FileChange(path, *_texts(lines), moved_to, at) for at, lines in _split(diff)]
    changes = [each for each in found if each.old_text != each.new_text]
    return changes or [FileChange(path, "", "", moved_to)]


def _split(diff: str) -> Iterator[tuple[int | None, list[str]]]:
    """Each hunk's lines, with the number of the first if the diff gives it."""
    at, lines = None, list[str]()
    for line in _LINE.findall(diff):
        if line.startswith("@@"):
            yield at, lines
            at, lines = max(int(header[1]), 1) if (header := _HUNK.match(line)) else None, []
        elif line.startswith("\\") and lines:  # "No newline at end of file"
            lines[-1] = lines[-1].removesuffix("\n")
        else:
            lines.append(line)
    yield at, lines


def _texts(lines: Iterable[str]) -> tuple[str, str]:
    old, new = [], []
    for line in lines:
        if line[0] in " -":
            old.append(line[1:])
        if line[0] in " +":
            new.append(line[1:])
    return "".join(old), "".join(new)
