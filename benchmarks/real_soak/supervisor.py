"""Runs the plan in one worker after another, and gathers the evidence in the ledger."""

import math
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from benchmarks.real_soak import marks, records
from benchmarks.real_soak.checks import HANG_SECONDS
from benchmarks.real_soak.ledger import Ledger, Life
from benchmarks.real_soak.model import SoakModel
from benchmarks.real_soak.plan import Act
from benchmarks.real_soak.processes import adopt_orphans, end_survivors
from benchmarks.real_soak.words import PATTERN, words_in
from harness_host.testing import ScriptedModel
from tests import programs

COMMANDS: dict[str, Callable[[], list[str]]] = {
    "codex-floor": lambda: programs.codex("0.125.0"),
    "codex": lambda: programs.codex("newest"),
    "claude-cli": programs.claude,
}
# For the guardians of a killed host to end their trees, on cores that may be very busy.
ORPHAN_SECONDS = 10


class Shift(NamedTuple):
    """One worker's work. If it `is_killed`, that happens in the middle of its last wave."""

    loop: str
    waves: int
    is_killed: bool


# Each loop has one shift that is long enough to show growth in memory and descriptors.
SHIFTS = (
    Shift("asyncio", 1, True),
    Shift("trio", 1, True),
    Shift("asyncio", 4, True),
    Shift("trio", 3, False),
)
WAVES = sum(shift.waves for shift in SHIFTS)


def bare_environment(folder: Path) -> dict[str, str]:
    return {"HOME": str(folder / "home"), "PATH": programs.PATH, "LANG": "C.UTF-8"}


def host_config(
    model: ScriptedModel, runtimes: Iterable[str], commands: dict[str, list[str]]
) -> dict[str, object]:
    """A provider for each runtime. No harness has any setting but its command."""
    providers = {
        f"for-{runtime}": model.config(runtime)["models"]["providers"]["local"]
        for runtime in runtimes
    }
    harnesses = {
        runtime: {"command": command}
        for runtime, command in commands.items()
        if runtime != "codex-floor"  # The worker registers this one itself.
    }
    return {"models": {"providers": providers}, "harnesses": harnesses}


class WorkerLost(Exception):
    """The worker hung, or ended without being told to."""


class WorkerProcess:
    """A running worker, with a bare environment. Its records go into the ledger."""

    def __init__(self, setup: records.Setup, ledger: Ledger) -> None:
        self._ledger, folder = ledger, Path(setup.folder)
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(HANG_SECONDS)
        self._lines = self._socket.makefile("rb")
        with far_end, (folder / "worker.log").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.real_soak.worker"],
                stdin=far_end,
                stdout=far_end,
                stderr=log,
                cwd=programs.ROOT,
                env=bare_environment(folder),
            )
        self._socket.sendall(msgspec.json.encode(setup) + b"\n")

    def give(self, order: records.Order, *, acts: float = math.inf) -> None:
        """Give an order, and wait until it is carried out or this many `acts` are done."""
        try:
            self._socket.sendall(msgspec.json.encode(order) + b"\n")
            while acts > 0 and not isinstance(record := self._take_record(), records.Rest):
                if record is None:
                    raise WorkerLost("the worker ended by itself; see worker.log")
                acts -= isinstance(record, records.Done)
        except OSError as error:
            raise WorkerLost(f"the worker stopped reporting: {error}") from None

    def kill(self) -> None:
        """Kill the worker with SIGKILL, and take in what it had already reported."""
        self.process.kill()
        self.process.wait()
        with self._socket, self._lines:
            try:
                while self._take_record():
                    pass
            except OSError:  # A socket that has timed out cannot be read again.
                pass

    def _take_record(self) -> records.AnyRecord | None:
        if not (line := self._lines.readline()).endswith(b"\n"):
            return None
        self._ledger.add(record := msgspec.json.decode(line, type=records.AnyRecord))
        return record


class Supervisor:
    """Runs one soak in `folder`. `spared` are the ids of children that are not the host's."""

    def __init__(
        self, ledger: Ledger, folder: Path, commands: dict[str, list[str]], spared: Sequence[int]
    ) -> None:
        self._ledger, self._folder, self._commands, self._spared = ledger, folder, commands, spared
        self._model = SoakModel(ledger)
        self._keys = [stories[0].act.key for stories in ledger.sessions]
        self._waves = 0

    def run(self) -> None:
        adopt_orphans()
        (self._folder / "home").mkdir()
        for key in self._keys:
            marks.make_workspace(self._folder, key)
        with self._model:
            for shift in SHIFTS:
                if not self._live(shift.loop, lambda worker, s=shift: self._work(worker, s)):
                    break
            # A new host reads the transcripts, so they come from the disk.
            self._live("asyncio", self._read_transcripts)
        for act, tick, at in marks.read_marks(self._folder):
            self._ledger.stories[act].marks.append((tick, at))
        self._search_state()

    def _live(self, loop: str, work: Callable[[WorkerProcess], None]) -> bool:
        """Start a worker, have it do `work`, and see its processes end. False if it was lost."""
        self._ledger.lives.append(life := Life(loop))
        runtimes = {stories[0].act.runtime for stories in self._ledger.sessions}
        config = host_config(self._model, runtimes, self._commands)
        setup = records.Setup(loop, str(self._folder), config, self._commands)
        worker = WorkerProcess(setup, self._ledger)
        try:
            work(worker)
        except WorkerLost as error:
            self._ledger.mishaps.append(str(error))
            return False
        finally:
            worker.kill()
            life.survivors += end_survivors(self._spared, ORPHAN_SECONDS)
            self._ledger.cut_short(time.time())
        return True

    def _work(self, worker: WorkerProcess, shift: Shift) -> None:
        for _ in range(shift.waves - shift.is_killed):
            worker.give(self._next_wave())
        if shift.is_killed:
            wave = self._next_wave()
            worker.give(wave, acts=sum(map(len, wave.sessions)) * 0.6)
            self._ledger.lives[-1].killed_at = time.time()
        else:
            self._close(worker)

    def _read_transcripts(self, worker: WorkerProcess) -> None:
        worker.give(records.Read(self._keys))
        self._close(worker)

    def _close(self, worker: WorkerProcess) -> None:
        worker.give(records.Close())
        life = self._ledger.lives[-1]
        life.rests.pop()  # A closed host's size would hide what it had grown by.
        life.survivors += end_survivors([*self._spared, worker.process.pid], patience=0)

    def _next_wave(self) -> records.Wave:
        """Each session's next share of its acts, with any that a killed worker left undone."""
        self._waves += 1
        print(f"wave {self._waves} of {WAVES}", file=sys.stderr)
        sessions: list[list[Act]] = []
        for stories in self._ledger.sessions:
            sessions.append(acts := [])
            # The offset keeps sessions with few acts from all skipping the same waves.
            due = (len(stories) * self._waves + stories[0].act.session % WAVES) // WAVES
            for story in stories[:due]:
                if story.began is None:
                    acts.append(story.act)
                elif story.act.clears and not story.done:
                    # Its caller cannot know whether it took effect, and so would ask again.
                    acts.append(replace(story.act, kind="delete" if story.act.deletes else "reset"))
        return records.Wave(sessions)

    def _search_state(self) -> None:
        for folder, _, names in os.walk(self._folder / "state"):
            for path in (Path(folder, name) for name in names):
                if path.is_file() and not path.is_symlink():
                    texts = {found[0] for found in re.finditer(PATTERN.encode(), path.read_bytes())}
                    for word in words_in(b" ".join(texts).decode()):
                        files = self._ledger.left_on_disk.setdefault(word.act, set())
                        files.add(str(path.relative_to(self._folder)))
