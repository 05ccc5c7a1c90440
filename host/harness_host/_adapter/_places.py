"""The far side's part in a turn's paths, attached files and diff."""

from collections.abc import Sequence
from pathlib import Path

from harness_host._features import Features, find_folders, find_workspace
from harness_host._launcher import messages as wire
from harness_host.config._agents import Paths
from harness_host.config._paths import resolve_env
from harness_host.turns._attached import TemporaryFolder
from harness_host.turns._changes import Changes, has_diff


def locate(written: Paths) -> wire.Located:
    """Resolve and check paths as a host on this machine would. Raises `InputError`."""
    workspace = find_workspace(written.workspace)
    found = find_folders(Features(writable=written.writable, skills=written.skills))
    env = resolve_env(written.env)
    paths = Paths(workspace=workspace, writable=found.writable, skills=found.skills, env=env)
    return wire.Located(paths, has_diff(workspace))


class Places:
    """Holds each attempt's files and its snapshot of the workspace, until the host is done."""

    def __init__(self) -> None:
        self._folders: dict[str, TemporaryFolder] = {}
        self._changes: dict[str, tuple[Changes, list[str]]] = {}

    async def attach(self, file: wire.Attach) -> wire.Attached:
        folder = self._folders.setdefault(file.attempt_id, TemporaryFolder())
        return wire.Attached(await folder.put(file.name, file.data))

    async def detach(self, attempt_id: str) -> None:
        if folder := self._folders.pop(attempt_id, None):
            await folder.empty()

    async def snapshot(self, request: wire.Snapshot, state_dirs: Sequence[Path]) -> None:
        if request.attempt_id not in self._changes:
            warnings: list[str] = []
            new = Changes(state_dirs, warnings.append)
            new.follow(request.workspace)
            self._changes[request.attempt_id] = new, warnings
        await self._changes[request.attempt_id][0].watch()

    async def diff(self, request: wire.Diff) -> wire.Patch:
        if request.attempt_id not in self._changes:  # The turn was stopped before it could act.
            return wire.Patch("")
        changes, warnings = self._changes.pop(request.attempt_id)
        return wire.Patch(await changes.finish(was_stopped=request.was_stopped), tuple(warnings))

    async def aclose(self) -> None:
        for attempt_id in list(self._folders):
            await self.detach(attempt_id)
        while self._changes:
            await self._changes.popitem()[1][0].forget()
