"""What a check found."""

from typing import Literal

from harness_protocol import Record

Status = Literal["ok", "note", "warning", "error"]


class Finding(Record, frozen=True):
    """An `error` would fail a turn. Its message, and a warning's, ends with the remedy."""

    check: Literal["config", "selection", "runtime", "tools", "store"]
    subject: str
    status: Status
    message: str
