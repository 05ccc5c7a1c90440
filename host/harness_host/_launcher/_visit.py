"""What an attempt needs done on the far side: its paths found, its files put, its diff made."""

from collections.abc import Callable
from contextlib import suppress

import anyio

from harness_host._launcher import messages as wire
from harness_host._launcher._connection import LauncherConnection
from harness_host.config._agents import Paths
from harness_protocol.errors import HostError
from harness_protocol.stdio.messages import AttemptParams, Empty

_REPLY_SECONDS = 10  # Besides the time that git may take.


class Visit:
    """One attempt's use of a link. It is also the far side's `Folder` for the attempt's files."""

    def __init__(self, link: LauncherConnection, attempt_id: str) -> None:
        self.link, self.id = link, attempt_id

    async def locate(self, paths: Paths) -> wire.Located:
        """Resolve and check paths over there. Raises `InputError` for a folder that is missing."""
        return await self.link.ask("launcher/locate", wire.Locate(paths), wire.Located)

    async def put(self, name: str, data: bytes) -> str:
        file = wire.Attach(self.id, name, data)
        return (await self.link.ask("launcher/attach", file, wire.Attached)).folder

    async def empty(self) -> None:
        self.link.tell("launcher/detach", AttemptParams(self.id))


class FarChanges:
    """The `Changes` of a workspace on the far side, where git runs and the snapshot is kept."""

    def __init__(self, visit: Visit, workspace: str) -> None:
        self._link, self._id, self._workspace = visit.link, visit.id, workspace
        self._was_asked = self._has_snapshot = False

    async def watch(self) -> None:
        if not self._has_snapshot:
            self._was_asked = True
            snapshot = wire.Snapshot(self._id, self._workspace)
            with suppress(HostError):  # The attempt fails with its link, and `finish` warns.
                await self._link.ask("launcher/snapshot", snapshot, Empty)
                self._has_snapshot = True

    def forget(self) -> None:
        if self._was_asked:
            self._link.tell("launcher/diff", wire.Diff(self._id, was_stopped=True))

    async def finish(
        self, *, was_stopped: bool, git_seconds: float, give_up: Callable[[object], None]
    ) -> wire.Patch:
        if not self._was_asked:
            return wire.Patch("")
        try:
            with anyio.fail_after(git_seconds + _REPLY_SECONDS):
                request = wire.Diff(self._id, was_stopped)
                return await self._link.ask("launcher/diff", request, wire.Patch)
        except TimeoutError:
            give_up(f"{self._link.name} was too slow to bring it")
        except HostError:
            give_up(f"{self._link.name} has ended")
        return wire.Patch(None)
