"""What a host and `harness-host adapter` add to Harness Protocol 1.

Both sides are of the same release, so only `launcher/hello` has to keep its form.
"""

from typing import Any

from harness_host.config._agents import Paths
from harness_protocol import Contract, HarnessSettings, Record
from harness_protocol._contract.playback import ChildNote
from harness_protocol.stdio import messages
from harness_protocol.stdio.messages import AttemptParams, Empty, Method


class Hello(Record, frozen=True):
    """Each side's release, and the name of its machine. It holds no secret."""

    version: str
    machine: str = ""
    silence_seconds: float = 0


class Configure(Record, frozen=True, kw_only=True):
    """The harness's settings as they were written, and those of the plugin that provides it.

    `owner` names the far side's state directory, so that two hosts never share one.
    """

    settings: HarnessSettings
    plugin: str
    plugin_config: dict[str, Any]
    owner: str
    is_recorded: bool
    logs_stderr: bool


class Runtime(Record, frozen=True):
    """What the harness says of itself now. Some learn that only once their program runs."""

    label: str
    version: str | None
    contract: Contract


class Located(Record, frozen=True):
    """A turn's paths on the far side, and whether its diff can be known there."""

    paths: Paths
    has_diff: bool


class Locate(Record, frozen=True):
    """A turn's paths as they were written."""

    paths: Paths


class Attach(AttemptParams, frozen=True):
    """A file for the attempt's agent to read."""

    name: str
    data: bytes


class Attached(Record, frozen=True):
    """The folder that holds an attempt's files until `launcher/detach`."""

    folder: str


class Snapshot(AttemptParams, frozen=True):
    """The workspace in which the attempt is about to act."""

    workspace: str


class Diff(AttemptParams, frozen=True):
    """Asks what has changed since the attempt's `launcher/snapshot`."""

    was_stopped: bool


class Patch(Record, frozen=True):
    """A turn's diff, or the reasons why it is not known."""

    diff: str | None
    warnings: tuple[str, ...] = ()


class Waiting(AttemptParams, frozen=True):
    """The state of an attempt's `Waits`, which the caps on the far side follow."""

    is_aside: bool
    can_give_way: bool


class Line(Record, frozen=True):
    """A line on the wire of a child on the far side, for the host's recording."""

    child: int
    is_sent: bool
    text: str
    attempt_id: str | None


class Noted(Record, frozen=True):
    """What else the recording needs to know of such a child."""

    note: ChildNote


METHODS = messages.METHODS | {
    "launcher/hello": Method("host", Hello, Hello),
    "launcher/configure": Method("host", Configure, Empty),
    "launcher/negotiate": Method("host", Empty, Empty),
    "launcher/locate": Method("host", Locate, Located),
    "launcher/attach": Method("host", Attach, Attached),
    "launcher/detach": Method("host", AttemptParams, Empty),
    "launcher/snapshot": Method("host", Snapshot, Empty),
    "launcher/diff": Method("host", Diff, Patch),
    "launcher/waiting": Method("host", Waiting, Empty),
    "launcher/close": Method("host", Empty, Empty),
    "launcher/runtime": Method("harness", Runtime),
    "launcher/giveWay": Method("harness", AttemptParams),
    "launcher/stoppedEarly": Method("harness", AttemptParams),
    "launcher/line": Method("harness", Line),
    "launcher/note": Method("harness", Noted),
}
