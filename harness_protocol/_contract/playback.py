"""What a host gives its harnesses to record their traffic, or to play a recording to them."""

from collections.abc import Callable
from typing import Any, Protocol

from harness_protocol._data.record import Record
from harness_protocol._data.result import ErrorInfo
from harness_protocol.errors import HostError


class ChildStarted(Record, frozen=True, tag="child_started"):
    """A child was started. `name` is what messages call it, and is used for nothing else."""

    child: int
    name: str


class ChildFailed(Record, frozen=True, tag="child_failed"):
    """A child exited, or was given up as stalled. Its wire does not show either."""

    child: int
    error: ErrorInfo


class SideRequest(Record, frozen=True, tag="side_request"):
    """A child asked the host for something by another way than its wire, such as a socket."""

    child: int
    id: int
    request: Any


class SideAnswer(Record, frozen=True, tag="side_answer"):
    """The host answered the `SideRequest` with this `id`."""

    child: int
    id: int


ChildNote = ChildStarted | ChildFailed | SideRequest | SideAnswer


class Listener(Protocol):
    """An adapter's end of a wire on which a recording takes the place of the child."""

    failure: HostError | None

    def feed(self, line: bytes) -> None:
        """Take a line that the recorded child sent."""

    async def serve_side(self, request: Any) -> None:
        """Serve a recorded `SideRequest`."""

    def fail(self, failure: HostError) -> None: ...


Playback = Callable[[str, Listener], Callable[[bytes], None]]
"""Connects a harness's listener to its next recorded child. Returns the way to send it a line."""
