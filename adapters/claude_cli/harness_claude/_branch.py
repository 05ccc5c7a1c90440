"""Starting a thread from a point of another one, for a fork or a rewind.

The CLI only appends to a thread's file, so the lines up to a turn's last message are the thread as
it was after that turn. The new thread gets a copy of those lines, and needs nothing of the old one.
"""

from contextlib import suppress
from pathlib import Path

from harness_claude._folder import ThreadFolder
from harness_claude._receipt import read_row

# The CLI keeps a large result in a file of the old thread, and only names it in the conversation.
_SAVED_RESULT = "{thread}/tool-results"


def copy_thread(old: ThreadFolder, tip: str, new: ThreadFolder, users_home: Path | None) -> bool:
    """Copy a thread up to the message `tip`. False if that would not be whole. This blocks."""
    with suppress(OSError, ValueError, RecursionError):
        for file in (users_home or old.home).glob(f"projects/*/{old.thread}.jsonl"):
            text = _lines_up_to(file, tip)
            if not text or _SAVED_RESULT.format(thread=old.thread).encode() in text:
                return False
            new.make()
            project = (users_home or new.home) / "projects" / file.parent.name
            project.mkdir(parents=True, exist_ok=True)
            (copy := project / f"{new.thread}.jsonl").touch(0o600)
            copy.write_bytes(text.replace(_session_field(old), _session_field(new)))
            return True
    return False


def _lines_up_to(file: Path, tip: str) -> bytes:
    kept = []
    with file.open("rb") as lines:
        for line in lines:
            kept.append(line)
            if tip.encode() in line and read_row(line).uuid == tip:
                return b"".join(kept)
    return b""


def _session_field(folder: ThreadFolder) -> bytes:
    return f'"sessionId":"{folder.thread}"'.encode()
