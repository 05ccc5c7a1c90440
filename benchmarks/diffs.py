"""Measure what `result.diff` costs, by a whole turn in which an instant harness edits a file."""

import asyncio
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from workloads import median_ms

from harness_host import Host, Manifest, Plugin
from harness_protocol import AttemptResult, Contract, Harness, Support

# The numbers of tracked and of untracked files.
WORKSPACES = {
    "No repository": (0, 0),
    "200 tracked files": (200, 0),
    "50,000 tracked files": (50_000, 0),
    "200 tracked and 5,000 untracked files": (200, 5000),
}


class Editor(Harness):
    id, contract = "editor", Contract(access=("workspace-write",))

    def supports(self, route, *, pinned):
        return Support(pinned)

    async def run(self, attempt, host):
        Path(attempt.workspace, "edited").write_text(f"{attempt.id}\n")
        return AttemptResult()


def fill(folder, count):
    for number in range(count):
        (folder / str(number // 100)).mkdir(parents=True, exist_ok=True)
        (folder / str(number // 100) / str(number)).write_text(f"{folder.name} {number}\n")


async def turn_ms(root, tracked, untracked):
    (workspace := root / "workspace").mkdir()
    fill(workspace / "tracked", tracked)
    if tracked:
        await asyncio.sleep(1)  # Git reads a file again if it is as young as the index.
        git = partial(subprocess.run, cwd=workspace, check=True, capture_output=True)
        git(["git", "init"])
        git(["git", "add", "."])
    fill(workspace / "untracked", untracked)
    os.sync()

    async def turn(prompt):
        diff = (await host.session("edits").run(prompt)).diff
        assert "edited" in diff if tracked else diff is None

    plugin = Plugin("editor", Manifest(), lambda api: api.register_harness(Editor()))
    options = {"runtime": "editor", "workspace": workspace, "access": "workspace-write"}
    async with Host({}, state_dir=root / "state", plugins=[plugin], **options) as host:
        return await median_ms(turn, 11)


def main():
    print("| Workspace | A turn takes |\n|---|--:|")
    for name, counts in WORKSPACES.items():
        with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
            print(f"| {name} | {asyncio.run(turn_ms(Path(root), *counts)):,.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
