"""Changes to files, as the diffs and locations of a tool call."""

import os
from collections.abc import Iterable, Iterator, Sequence

from harness_host._acp._blocks import inline, said
from harness_protocol import FileChange, ToolKind
from harness_protocol import _acp as acp


def absolute(path: str, cwd: str) -> str:
    return os.path.normpath(os.path.join(cwd, path))


def relative(path: str, cwd: str) -> str:
    """The path as a person knows it, which is whole only if it is outside the project."""
    return absolute(path, cwd).removeprefix(os.path.join(os.path.normpath(cwd), ""))


def diffs(changes: Iterable[FileChange], cwd: str) -> Iterator[acp.ToolContent]:
    """A diff for each change. ACP has none for a deletion or a move, so words go before those."""
    told = set()
    for change in changes:
        if change.path not in told and (words := _in_words(change, cwd)):
            told.add(change.path)
            yield said(words)
        if change.old_text != change.new_text:
            yield acp.ToolContent(
                "diff",
                path=absolute(change.moved_to or change.path, cwd),
                old_text=change.old_text,
                new_text=change.new_text or "",
                # This is how codex-acp marks a deletion.
                meta={"kind": "delete"} if change.new_text is None else None,
            )


def locations(
    changes: Iterable[FileChange], paths: Iterable[str], cwd: str
) -> tuple[acp.Location, ...]:
    """Each file once, at its first change."""
    lines: dict[str, int | None] = {}
    for change in changes:
        lines.setdefault(absolute(change.moved_to or change.path, cwd), change.line)
    for path in paths:
        lines.setdefault(absolute(path, cwd), None)
    return tuple(acp.Location(path, line) for path, line in lines.items())


def kind_of(changes: Sequence[FileChange]) -> ToolKind:
    if all(change.new_text is None for change in changes):
        return "delete"
    return "move" if all(c.moved_to and c.old_text == c.new_text for c in changes) else "edit"


def _in_words(change: FileChange, cwd: str) -> str:
    path = inline(relative(change.path, cwd))
    if change.new_text is None:
        return f"Delete {path}"
    return f"Move {path} to {inline(relative(change.moved_to, cwd))}" if change.moved_to else ""
