"""Killing a thread's commands. This finds them only on Linux.

Codex kills them when asked, but says that it has before it does, and may be frozen. It names the
thread in each command's environment, so we can find them among our own descendants.
"""

import os
import signal
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import anyio

from harness_protocol import run_in_thread

_PROC = Path("/proc")


class CommandKiller:
    """Kills commands, and whatever they have started. Calls at one time share one search."""

    def __init__(self) -> None:
        self._due: set[str] = set()
        self._searching = anyio.Lock()
        self._had_commands: set[str] = set()

    async def kill(self, *thread_ids: str) -> bool:
        """Returns whether there was anything to kill."""
        self._due.update(thread_ids)
        async with self._searching:
            if not self._due.isdisjoint(thread_ids):
                due, self._due = self._due, set()
                self._had_commands |= await run_in_thread(_kill, due)
        has_killed = not self._had_commands.isdisjoint(thread_ids)
        self._had_commands.difference_update(thread_ids)
        return has_killed


def _kill(thread_ids: Collection[str]) -> set[str]:
    """Returns the threads that had a command."""
    marks = {f"CODEX_THREAD_ID={id}".encode(): id for id in thread_ids}
    killed: dict[int, str] = {}
    # A command may start another process just before it dies, so we look until none is new.
    while doomed := (found := _find(marks)).keys() - killed:
        for pid in doomed:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= found
    return set(killed.values())


def _find(marks: Mapping[bytes, str]) -> dict[int, str]:
    """The thread of each process that has one of these marks, or descends from one that has."""
    children: dict[int, list[int]] = {}
    for folder in _PROC.glob("[0-9]*"):
        with suppress(OSError):
            parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(folder.name))
    found: dict[int, str] = {}
    due = [os.getpid()]
    while due:
        parent = due.pop()
        for pid in children.pop(parent, ()):
            due.append(pid)
            with suppress(OSError):
                if parent in found:
                    found[pid] = found[parent]
                elif own := marks.keys() & _environment(pid):
                    found[pid] = marks[own.pop()]
    return found


def _environment(pid: int) -> list[bytes]:
    return (_PROC / f"{pid}/environ").read_bytes().split(b"\0")
