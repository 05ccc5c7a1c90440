"""The file of lines that were typed in `chat`, which outlives the sessions they were typed in."""

from collections.abc import Iterable
from pathlib import Path


def history_path(state_dir: Path) -> Path:
    return state_dir / "chat-history"


def blank_out(history: Path, messages: Iterable[str]) -> None:
    """Overwrite with spaces each line of the file that is a line of one of the messages.

    Nothing moves, so a chat can append to the file meanwhile, and deletes need no lock.
    """
    unwanted = {line.strip() for message in messages for line in message.split("\n")}
    with history.open("r+b", buffering=0) as file:
        position = 0
        for line in file.readall().split(b"\n"):
            if line.decode(errors="replace").strip() in unwanted:
                file.seek(position)
                file.write(b" " * len(line))
            position += len(line) + 1
