"""What a check found."""

from typing import Literal

from harness_protocol import Record

Status = Literal["ok", "note", "warning", "error"]


class Finding(Record, frozen=True):
    """The outcome of one of the doctor's checks.

    The status `error` means that a turn would fail. The message of an error or a warning ends with
    the remedy.
    """

    check: Literal[
        "config", "selection", "runtime", "launcher", "sandbox", "tools", "store", "engine", "turns"
    ]
    subject: str
    status: Status
    message: str
