"""A turn's diff for people: the list of the files that changed, and the patch in colour."""

import codecs
import re
from dataclasses import dataclass

from harness_host.cli._print import paint, print_line, visible

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}

_FILES_SHOWN = 20


@dataclass
class _Change:
    """What happened to one file."""

    existed: bool
    exists: bool = True
    is_binary: bool = False
    added: int = 0
    removed: int = 0

    @property
    def verb(self) -> str:
        return "deleted" if not self.exists else "modified" if self.existed else "added"

    @property
    def counts(self) -> str:
        if self.is_binary:
            return "binary"
        return f"+{self.added:,} -{self.removed:,}" if self.added or self.removed else ""


def print_changes(diff: str | None, *, err: bool) -> None:
    """List the files of a git patch, if it has any."""
    if not (changes := list(_changes(diff or "").items())):
        return
    files = "1 file" if len(changes) == 1 else f"{len(changes):,} files"
    print_line(paint(f"Changed {files}", bold=True), err=err)
    for path, change in changes[:_FILES_SHOWN]:
        # A name can hold a newline, after which it could pose as the line of another file.
        name = visible(path).replace("\t", r"\t")
        tail = paint(f"  {change.counts}", dim=True) if change.counts else ""
        print_line(paint(f"  {change.verb:9}", dim=True), name, tail, err=err)
    if len(changes) > _FILES_SHOWN:
        print_line(paint(f"  and {len(changes) - _FILES_SHOWN:,} more", dim=True), err=err)


def print_patch(diff: str) -> None:
    """Print a patch for a terminal, with all that it would obey or hide spelt out."""
    for line in diff.removesuffix("\n").split("\n"):
        style = {"bold": line.startswith("diff "), "fg": DIFF_COLOURS.get(line[:1])}
        print_line(paint(visible(line), **style))


def _changes(diff: str) -> dict[str, _Change]:
    """By path. A file is in the patch twice if it became a link, or if its turn was parked."""
    changes: dict[str, _Change] = {}
    # Each line of a file's content has a prefix, so none can pass for a header.
    for section in re.split(r"(?m)^diff --git ", diff)[1:]:
        head, _, hunks = section.partition("\n@@")
        path = _path(head.partition("\n")[0])
        change = changes.setdefault(path, _Change(existed="\nnew file mode " not in head))
        change.exists = "\ndeleted file mode " not in head
        change.is_binary |= "\nBinary files " in head
        change.added += hunks.count("\n+")
        change.removed += hunks.count("\n-")
    return {path: change for path, change in changes.items() if change.existed or change.exists}


def _path(names: str) -> str:
    """The path in `a/PATH b/PATH`. It can hold spaces, so only its length tells where it ends."""
    name = names[: len(names) // 2]
    if name.startswith('"'):  # Git writes an unusual name as a C string of its bytes.
        as_latin1 = codecs.decode(name[1:-1].encode(), "unicode_escape")
        name = as_latin1.encode("latin-1").decode(errors="backslashreplace")
    return name.removeprefix("a/")
