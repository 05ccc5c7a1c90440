"""What a tool call does, in terms that are the same for every runtime."""

import io
from collections.abc import Iterable
from typing import Literal

from msgspec import UNSET, UnsetType

from harness_protocol._data.record import Record

ToolKind = Literal["read", "edit", "delete", "move", "search", "execute", "think", "fetch", "other"]

_CONTEXT_LINES = 3
_MOST_CHARACTERS = 4 << 20


class FileChange(Record, frozen=True):
    """A change to a file: `new_text` takes the place of `old_text`.

    The texts may be only the part of the file around the change, which starts at `line` if that
    is known. So one call can have several changes to a file. A new file has no `old_text`, and a
    deleted one no `new_text`. A relative path starts from the workspace.
    """

    path: str
    old_text: str | None
    new_text: str | None
    moved_to: str | None = None
    line: int | None = None

    @staticmethod
    def between(path: str, before: str | None, after: str | None) -> "FileChange":
        """The change from one content to another, cut to the lines around what differs."""
        if before is None or after is None:
            return FileChange(path, before, after)
        old, new = (list(io.StringIO(text, newline="")) for text in (before, after))
        start = _lines_in_common(old, new)
        end = _lines_in_common(old[start:][::-1], new[start:][::-1])
        start, end = max(start - _CONTEXT_LINES, 0), max(end - _CONTEXT_LINES, 0)
        before, after = ("".join(lines[start : len(lines) - end]) for lines in (old, new))
        return FileChange(path, before, after, line=start + 1)

    @staticmethod
    def to_show(changes: Iterable["FileChange"]) -> "tuple[FileChange, ...] | UnsetType":
        """The value for a field `changes`, which is unset if there are none or they are too large.

        They repeat what the call's arguments say, and both must fit in one line of a protocol. All
        are then left out, so that nobody approves a call after seeing only a part of it.
        """
        changes = tuple(changes)
        size = sum(len(each.old_text or "") + len(each.new_text or "") for each in changes)
        return changes if changes and size <= _MOST_CHARACTERS else UNSET


def _lines_in_common(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(old), len(new)))
