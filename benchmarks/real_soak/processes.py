"""Finding the soak's own descendants. No other process is ever signalled."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PR_SET_CHILD_SUBREAPER = 36
# It ends by itself if the supervisor dies.
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(10**6))"


class Child(NamedTuple):
    guardian: psutil.Process
    program: psutil.Process


def find_children(command: str, cwd: Path | None) -> list[Child]:
    """This process's children that run `command`, and if `cwd` is given, run it there."""
    found = []
    for guardian in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if command in guardian.cmdline() and (cwd is None or guardian.cwd() == str(cwd)):
                found += [Child(guardian, program) for program in _program_under(guardian)]
    return found


def _program_under(parent: psutil.Process) -> list[psutil.Process]:
    """The oldest child, since any others are orphans. npm's launcher is passed over."""
    oldest = sorted(parent.children(), key=psutil.Process.create_time)[:1]
    if oldest and os.path.basename(oldest[0].exe()) in ("env", "node"):
        return _program_under(oldest[0])
    return oldest


def adopt_orphans() -> None:
    """Become the parent of whatever a dead worker leaves, so that no survivor can be missed."""
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot become a subreaper")


def end_survivors(spared: Collection[int], patience: float) -> list[str]:
    """Wait for this process's descendants to end. Kill and describe those that do not."""
    deadline, survivors = time.monotonic() + patience, {}
    while left := [p for p in psutil.Process().children(recursive=True) if p.pid not in spared]:
        if is_late := time.monotonic() > deadline:
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    if process.status() != psutil.STATUS_ZOMBIE:
                        survivors[process.pid] = " ".join(process.cmdline())[:200]
                        process.kill()
        psutil.wait_procs(left, timeout=0.1)  # This reaps the orphans.
        if is_late:
            break
    return [f"{pid}: {command}" for pid, command in survivors.items()]


@contextmanager
def busy_cores(count: int) -> Iterator[list[int]]:
    """Keep this many cores busy, and give the ids of the processes that do it."""
    command = [sys.executable, "-IS", "-c", _SPIN, str(os.getpid())]
    spinners = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield [spinner.pid for spinner in spinners]
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
