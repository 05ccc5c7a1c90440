"""Reading the file that `--record` writes. It comes from a stranger, so all of it is checked."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Struct, field

from harness_host.telemetry._notes import AttemptBegan, Note
from harness_protocol.errors import InputError
from harness_protocol.transport import Head

# A runtime's id becomes the name of a folder.
_RUNTIME = re.compile(r"\w[\w .@:+-]{0,99}")


class Row(Struct, kw_only=True, eq=False):
    """One line of a child's wire, at `line` of the file. The fields from `head` on are not stored.

    `partner` is a request's reply, or a reply's request. `live` is what the adapter has sent in the
    place of a host's row. `is_answered` says that this got its reply out of the recorded order.
    """

    harness: str
    child: int
    sender: Literal["host", "harness"]
    message: Any
    text: str | None
    attempt: str | None
    line: int
    head: Head = Head()
    index: int = 0
    partner: "Row | None" = None
    live: Head | None = None
    is_answered: bool = False


class Noted(NamedTuple):
    """A note, and the line of the file that holds it."""

    note: Note
    line: int


Step = Row | Noted


class _Stored(Struct, kw_only=True):
    harness: str
    child: int
    sender: Literal["host", "harness"] = field(name="from")
    message: Any = UNSET
    text: str | None = None
    attempt: str | None = None
    before: tuple[Note, ...] = ()
    after: tuple[Note, ...] = ()


_decode = msgspec.json.Decoder(_Stored).decode


def read_steps(path: Path) -> list[Step]:
    """The rows and notes, in the order in which they happened. Raises `InputError`."""
    try:
        lines = path.read_bytes().split(b"\n")
    except OSError as error:
        raise InputError(f"cannot replay {path}: {error.strerror}") from None
    steps: list[Step] = []
    for number, line in enumerate(lines, 1):
        try:
            steps += _steps_in(line, number) if line.strip() else ()
        except (ValueError, RecursionError) as error:
            problem = f"this is not a line that --record writes ({error})"
            raise InputError(f"{path}:{number}: {problem}") from None
    if not steps:
        raise InputError(f"{path}:1: the recording is empty; record the turn again")
    return steps


def _steps_in(line: bytes, number: int) -> list[Step]:
    stored = _decode(line)
    if stored.message is UNSET and stored.text is None:
        raise ValueError("it has neither `message` nor `text`")
    notes = (*stored.before, *stored.after)
    for name in (stored.harness, *(n.harness for n in notes if isinstance(n, AttemptBegan))):
        if not _RUNTIME.fullmatch(name):
            raise ValueError(f"{name!r:.100} is not the id of a runtime")
    row = Row(
        harness=stored.harness,
        child=stored.child,
        sender=stored.sender,
        message=None if stored.message is UNSET else stored.message,
        text=stored.text,
        attempt=stored.attempt,
        line=number,
    )
    return [
        *(Noted(note, number) for note in stored.before),
        *([] if row.text == "" else [row]),
        *(Noted(note, number) for note in stored.after),
    ]


def attempts_in(steps: list[Step]) -> list[tuple[AttemptBegan, int]]:
    """Each attempt, with its line."""
    noted = (step for step in steps if isinstance(step, Noted))
    return [(note, line) for note, line in noted if isinstance(note, AttemptBegan)]
