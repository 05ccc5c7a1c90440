"""Directs a fake that no `FakeCodex` started, from its flags and its script file."""

import argparse
import itertools
import os
import threading
from pathlib import Path

import msgspec

from harness_codex.testing._control import Launch, Report, Settings, TurnRequest
from harness_codex.testing._json_steps import OWN_STEPS
from harness_codex.testing._recording import read_recording
from harness_codex.testing._steps import TURN_FAULTS, Fault, Hold, Unscripted, ends_turn
from harness_protocol.script import Gate, Script, Step, Wait, partial, say
from harness_protocol.script_file import read_script


class CommandDirector:
    """The `Director` of the command. It raises at once if a file that it was given is unfit.

    Each turn takes the script's next steps, and the turn faults come before the last of them.
    """

    lifeline: int | None = None

    def __init__(self, options: argparse.Namespace) -> None:
        self._gates: list[Gate] = []
        self._turns = self._read(options.script) if options.script else None
        self._faults = [Fault(name) for name in options.fault if name in TURN_FAULTS]
        self.settings = Settings(
            options.release or None,
            frozenset(options.fault),
            not options.logged_out,
            read_recording(options.replay)[0] if options.replay else None,
            options.login_seconds,
        )
        self._log = _open_to_append(options.log, "log")
        self._progress = _open_to_append(options.progress, "progress file")
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self.threads: Path | None = options.threads and options.threads.absolute()
        if self.threads:
            try:
                self.threads.mkdir(0o700, parents=True, exist_ok=True)
            except OSError as error:
                problem = f"cannot keep threads in {self.threads}: {error.strerror}"
                raise ValueError(problem) from None

    def steps(self, turn: TurnRequest) -> list[Step]:
        if self._turns is None:
            steps = [Unscripted(), partial("You said: "), say(turn.prompt)]
        else:
            number = self._next_number()
            steps = self._turns[number] if number < len(self._turns) else []
            if not (steps and ends_turn(steps[-1])):
                steps = [*steps, Unscripted(), say("ok")]
        return Script[TurnRequest]([*steps[:-1], *self._faults, steps[-1]], ()).take(ends_turn)

    def hold(self, gate: int) -> None:
        self._gates[gate].hold(threading.Event())

    def report(self, report: Report) -> None:
        if self._log is None or isinstance(report, Launch):  # A launch holds the environment.
            return
        row = {"type": type(report).__name__.lower(), "pid": os.getpid()}
        os.write(self._log, msgspec.json.encode(row | msgspec.structs.asdict(report)) + b"\n")

    def _read(self, path: Path) -> list[list[Step]]:
        """The steps of each turn."""
        steps = read_script(path, OWN_STEPS)
        for index, step in enumerate(steps):
            if isinstance(step, Wait):
                steps[index] = Hold(len(self._gates))
                self._gates.append(step.gate)
            try:
                msgspec.json.encode(steps[index])
            except UnicodeEncodeError:
                place = f"the script {path}, step {index + 1} ($[{index}])"
                raise ValueError(f"{place}: Codex cannot send a lone surrogate") from None
        script = Script[TurnRequest](steps, ())
        return list(iter(lambda: script.take(ends_turn), []))

    def _next_number(self) -> int:
        with self._lock:
            if self._progress is None:
                return next(self._numbers)
            # An append is atomic, so where it ends gives each turn of any process its own number.
            os.write(self._progress, b".")
            return os.lseek(self._progress, 0, os.SEEK_CUR) - 1


def _open_to_append(path: Path | None, what: str) -> int | None:
    try:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600) if path else None
    except OSError as error:
        raise ValueError(f"cannot write the {what} {path}: {error.strerror}") from None
