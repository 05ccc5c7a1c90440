"""The file of lines that were typed in `chat`, which outlives the sessions they were typed in.

A delete finds a session's lines by its transcript. Where machines share the store, the transcript
can be gone before this machine hears of the delete. So each session then also has *notes* here: a
file with the hash of each of its lines.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path


def history_path(state_dir: Path) -> Path:
    return state_dir / "chat-history"


def notes_path(state_dir: Path, session: str) -> Path:
    return state_dir / "chat-notes" / _hash(session)


def lines_of(messages: Iterable[str]) -> set[str]:
    return {line.strip() for message in messages for line in message.split("\n")} - {""}


def note_lines(state_dir: Path, session: str, lines: Iterable[str]) -> None:
    """Record that these lines of the history belong to a session."""
    (notes := notes_path(state_dir, session)).parent.mkdir(mode=0o700, exist_ok=True)
    with open(os.open(notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:
        file.write("".join(f"{_hash(line)}\n" for line in lines))


def blank_out(history: Path, messages: Iterable[str]) -> None:
    """Erase each line of the file that is a line of one of the messages."""
    _blank(history, lines_of(messages).__contains__)


def blank_out_noted(state_dir: Path, session: str, kept: Iterable[str]) -> None:
    """Erase the lines that are noted for a session, except those of the messages it has `kept`."""
    notes = notes_path(state_dir, session)
    noted = set(notes.read_text(errors="replace").split())
    unwanted = noted.difference(map(_hash, lines_of(kept)))
    with suppress(FileNotFoundError):
        _blank(history_path(state_dir), lambda line: _hash(line) in unwanted)
    _blank(notes, unwanted.__contains__)
    if not notes.read_bytes().strip():
        notes.unlink()


def _blank(path: Path, is_unwanted: Callable[[str], bool]) -> None:
    """Overwrite lines with spaces. Nothing moves, so a chat can append meanwhile, with no lock."""
    with path.open("r+b", buffering=0) as file:
        position = 0
        for line in file.readall().split(b"\n"):
            if is_unwanted(line.decode(errors="surrogateescape").strip()):
                file.seek(position)
                file.write(b" " * len(line))
            position += len(line) + 1


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
