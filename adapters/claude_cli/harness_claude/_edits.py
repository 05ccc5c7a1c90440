"""What a call of `Edit` or `Write` is about to do. This reads the file, so it blocks."""

import difflib
import os
import re
from pathlib import Path

from msgspec import UNSET, UnsetType

from harness_claude._wire import Json
from harness_protocol import FileChange

EDITING_TOOLS = ("Edit", "Write")
_LARGEST_DIFFED_FILE = 1 << 20


def planned_changes(arguments: Json) -> tuple[FileChange, ...] | UnsetType:
    """The call's `changes`, which are unset if it overwrites a file that we cannot show."""
    path = str(arguments.get("file_path", ""))
    before = _current_text(path)
    if (after := _text_after(before or "", arguments)) is None:
        # The CLI also finds text that differs a little from what the model wrote, as in its quotes.
        return FileChange.to_show([FileChange(path, *_old_and_new(arguments))])
    if before is None and os.path.lexists(path):
        return UNSET
    return FileChange.to_show([FileChange.between(path, before, after)])


def unified_diff(path: str, arguments: Json) -> str:
    before = _current_text(path) or ""
    if (after := _text_after(before, arguments)) is None:
        before, after = _old_and_new(arguments)
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), path, path, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def _old_and_new(arguments: Json) -> tuple[str, str]:
    return arguments.get("old_string", ""), arguments.get("new_string", "")


def _text_after(before: str, arguments: Json) -> str | None:
    """The file as the CLI leaves it, or None if it lacks the old text."""
    if "content" in arguments:
        return str(arguments["content"])
    old, new = _old_and_new(arguments)
    if not old:  # That is how `Edit` makes a file.
        return new
    newline = "\r\n" if 2 * before.count("\r\n") > before.count("\n") else "\n"
    old, new = (re.sub(r"\r?\n", newline, text) for text in (old, new))
    if old not in before:
        return None
    if not new and not old.endswith("\n") and old + newline in before:
        old += newline
    return before.replace(old, new, -1 if arguments.get("replace_all") else 1)


def _current_text(path: str) -> str | None:
    file = Path(path)
    try:
        if file.is_file() and file.stat().st_size <= _LARGEST_DIFFED_FILE:
            return file.read_bytes().decode(errors="replace")
    except (OSError, ValueError):
        pass  # The diff then shows only what the arguments tell.
    return None
