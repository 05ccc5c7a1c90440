"""The settings and the shared services that the host gives to a harness."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from harness_protocol._contract.playback import ChildNote, Playback
from harness_protocol._data.record import Record
from harness_protocol._kit.secrets import Secrets
from harness_protocol._kit.tasks import Tasks
from harness_protocol._kit.watchdog import Watchdog
from harness_protocol.deadlines import NATIVE_STOP_SECONDS

Seconds = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=1)]

Tap = Callable[[str, int, Literal["host", "harness"], bytes], None]
"""Sees each line on a child's wire: harness id, child number, sender, line."""


class HarnessSettings(Record, frozen=True, kw_only=True):
    """One entry of the config's `harnesses`. An empty `command` means the harness's default.

    `config` holds settings in the program's own terms, which are passed on to it. With a
    `launcher`, such as `ssh box`, the adapter runs on the far side of that command, and each
    side gives up on a link that has been silent for `silenceSeconds`.
    """

    kind: str | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    providers: tuple[str, ...] = ()
    priority: int = 0
    auto: bool = True
    min_version: str | None = None
    asks_first: bool = False
    probe_seconds: Seconds = 30
    request_timeout_seconds: Seconds = 30
    idle_seconds: Seconds = 300
    max_children: Count = 16
    max_threads: Count = 512
    config: dict[str, Any] = {}
    launcher: tuple[str, ...] = ()
    silence_seconds: Seconds = 8

    def __repr__(self) -> str:
        return f"HarnessSettings(kind={self.kind!r}, command={self.command!r})"  # `env` is secret.


class HarnessContext(Struct, frozen=True, kw_only=True):
    """The host's services that a harness may use, as given to `Harness.open`.

    `state_dir` is a directory for this harness alone, and may not exist yet. `host_state_dir` holds
    every session of the host, so the agent's tools should be kept out of it. So should they out of
    the `private_files`, such as the config, which hold keys or conversations and may not exist.
    A folder among them is the state directory of the other side of a launcher.
    `stop_seconds` is how long the host lets a harness take to stop an attempt.

    `tap` and `note` are set while the host records. With a `playback`, the host replays a
    recording, and the harness must reach nothing but that.

    A host that can lose its lease on its turns has a `watchdog`. A `Connection` uses it by itself,
    and any other `Child` that can act for a turn must be given it.
    """

    state_dir: Path
    tasks: Tasks
    secrets: Secrets = field(default_factory=Secrets)
    tap: Tap | None = None
    host_state_dir: Path | None = None
    stop_seconds: float = NATIVE_STOP_SECONDS
    private_files: tuple[Path, ...] = ()
    note: Callable[[ChildNote], None] | None = None
    playback: Playback | None = None
    watchdog: Watchdog | None = None

    @property
    def state_dirs(self) -> tuple[Path, ...]:
        """The folders that hold sessions. File tools stay out of them, even with no sandbox."""
        others = filter(os.path.isdir, self.private_files)
        return tuple(filter(None, (self.host_state_dir, *others)))
