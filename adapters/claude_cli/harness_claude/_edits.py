"""What a call of `Edit` or `Write` is about to do. This reads the file, so it blocks."""

import difflib
import os
import re
from pathlib import Path

from harness_claude._wire import Json
from harness_protocol import FileChange

EDITING_TOOLS = ("Edit", "Write")
_LARGEST_DIFFED_FILE = 1 << 20


def planned_changes(arguments: Json) -> tuple[FileChange, ...]:
    """The change, or none if it overwrites a file that we cannot show."""
    path = str(arguments.get("file_path", ""))
    before = _current_text(path)
    is_unreadable = before is None and os.path.lexists(path)
    if "content" in arguments:
        return () if is_unreadable else (FileChange.between(path, before, arguments["content"]),)
    old, new = arguments.get("old_string", ""), arguments.get("new_string", "")
    if not old:  # That is how it makes a file.
        return () if is_unreadable else (FileChange.between(path, before, new),)
    after = _edited(before or "", old, new, everywhere=bool(arguments.get("replace_all")))
    # The CLI also finds text that differs a little from what the model wrote, as in its quotes.
    return (
        FileChange(path, old, new) if after is None else FileChange.between(path, before, after),
    )


def unified_diff(path: str, arguments: Json) -> str:
    before = _current_text(path) or ""
    old, new = arguments.get("old_string", ""), arguments.get("new_string", "")
    if "content" in arguments:
        after = arguments["content"]
    elif old and (
        edited := _edited(before, old, new, everywhere=bool(arguments.get("replace_all")))
    ):
        after = edited
    else:
        before, after = old, new
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), path, path, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def _edited(before: str, old: str, new: str, *, everywhere: bool) -> str | None:
    """The file as the CLI leaves it, or None if it lacks the old text."""
    newline = "\r\n" if 2 * before.count("\r\n") > before.count("\n") else "\n"
    old, new = (re.sub(r"\r?\n", newline, text) for text in (old, new))
    if old not in before:
        return None
    if not new and not old.endswith("\n") and old + newline in before:
        old += newline
    return before.replace(old, new, -1 if everywhere else 1)


def _current_text(path: str) -> str | None:
    file = Path(path)
    try:
        if file.is_file() and file.stat().st_size <= _LARGEST_DIFFED_FILE:
            return file.read_bytes().decode(errors="replace")
    except (OSError, ValueError):
        pass  # The diff then shows only what the arguments tell.
    return None
