"""`FakeCodex`, which a test uses to script the fake app-server and see what it received."""

import os
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio
import msgspec

from harness_codex.testing import _control
from harness_codex.testing._control import Answer, Launch, Report, Request, Settings, TurnRequest
from harness_codex.testing._recording import read_recording
from harness_codex.testing._steps import (
    PROCESS_FAULTS,
    Hold,
    Json,
    Unscripted,
    check_fault,
    ends_turn,
)
from harness_protocol.script import Default, Gate, Script, Step, Wait, fail, polls, say

_Report = TypeVar("_Report", bound=Report)
_OK = say("ok")


class FakeCodex:
    """Stands in for `codex app-server`, for as long as its `with` block lasts.

    The host starts `command` as it would the real program, any number of times. All those processes
    share one script and one store of threads, and none outlives the block. Each turn takes the
    steps up to a turn's end. When none are left, `default` gives the turn: steps, or a function
    from the `TurnRequest` to steps. What that function raises is raised again when the block ends.

    `version` is what the handshake reports (None: nothing), and decides the behaviour where
    releases differ. `fault` names any of `PROCESS_FAULTS`. With `replay`, a file that
    `harness-host run --record` wrote takes the place of the script.
    """

    def __init__(
        self,
        *steps: Step,
        default: Default[TurnRequest] = _OK,
        version: str | None = _control.NEWEST,
        fault: str | Iterable[str] = (),
        logged_in: bool = True,
        replay: str | os.PathLike[str] | None = None,
    ) -> None:
        self.turns: list[TurnRequest] = []
        """The turns that took steps, in order."""
        self.version = version
        self.logged_in = logged_in
        self.set_faults(*([fault] if isinstance(fault, str) else fault))
        self._script = Script(steps, default)
        self._recordings: list[list[Json]] = []
        if replay is not None:
            self.replay(replay)
        self._gates: dict[int, Gate] = {}
        self._reports: list[Report] = []
        self._errors: list[Exception] = []
        self._lines: set[socket.socket] = set()
        self._closing = threading.Event()
        self._folder: Path | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory("-fake-codex")))
            (self._folder / _control.THREADS).mkdir()
            self._journal = stack.enter_context((self._folder / _control.JOURNAL).open("w+b"))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(str(self._folder / _control.SOCKET))
            self._listener.listen(1024)
            self._acceptor = threading.Thread(target=self._accept, daemon=True)
            self._acceptor.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._closing.set()
            with socket.socket(socket.AF_UNIX) as knock:
                knock.connect(self._listener.getsockname())
            self._acceptor.join()
            for line in list(self._lines):
                with suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
            self._read_journal()
        if self._errors:
            raise self._errors[0]

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", __package__, "--control", str(self._open_folder())]

    def config(self, *, model: str = "gpt-5.5", harness: Mapping[str, Any] | None = None) -> Json:
        """A config for `Host` that runs `openai/MODEL` here. `harness` adds to Codex's settings."""
        ref = f"openai/{model}"
        pin = {ref: {"agentRuntime": {"id": "codex"}}}
        return {
            "agents": {"defaults": {"model": ref, "models": pin}},
            "harnesses": {"codex": {"command": self.command, **(harness or {})}},
        }

    def script(self, *steps: Step, default: Default[TurnRequest] | None = None) -> None:
        """Add steps after those that are left, and replace the default if one is given."""
        self._script.extend(steps, default)

    def set_faults(self, *names: str) -> None:
        """Give these `PROCESS_FAULTS`, and no others, to the processes that start from now on."""
        for name in names:
            check_fault(name, PROCESS_FAULTS)
        self._faults = frozenset(names)

    def replay(self, path: str | os.PathLike[str]) -> None:
        """Have the next processes play the recorded ones, one each."""
        self._recordings = read_recording(Path(path))

    def forget_threads(self) -> None:
        """Delete the stored threads, like a user who clears Codex's home."""
        threads = self._open_folder() / _control.THREADS
        shutil.rmtree(threads)
        threads.mkdir()

    @property
    def requests(self) -> list[Request]:
        """What the host has sent, other than answers."""
        return self._reported(Request)

    def params(self, method: str) -> list[Json]:
        """The parameters of each request for `method`."""
        return [request.params for request in self.requests if request.method == method]

    async def received(self, method: str, count: int = 1, *, timeout: float = 60) -> list[Json]:
        """Return `params(method)` once it has `count` entries, or raise `TimeoutError`."""
        for delay in polls(lambda: len(self.params(method)), count, timeout, f"{method} came"):
            await anyio.sleep(delay)
        return self.params(method)

    @property
    def answers(self) -> list[Answer]:
        """The host's answers to approvals, tool calls and questions."""
        return self._reported(Answer)

    @property
    def launches(self) -> list[Launch]:
        """Each time that the host started the fake."""
        return self._reported(Launch)

    def _open_folder(self) -> Path:
        if self._folder is None:
            raise RuntimeError("the fake is not open; use `with FakeCodex() as fake:`")
        return self._folder

    def _reported(self, kind: type[_Report]) -> list[_Report]:
        self._open_folder()
        if not self._journal.closed:
            self._read_journal()
        return [report for report in self._reports if isinstance(report, kind)]

    def _read_journal(self) -> None:
        whole, newline, rest = self._journal.read().rpartition(b"\n")
        self._journal.seek(-len(rest), os.SEEK_CUR)
        self._reports += msgspec.json.Decoder(Report).decode_lines(whole + newline)

    def _accept(self) -> None:
        while not self._closing.is_set():
            line, _ = self._listener.accept()
            self._lines.add(line)
            threading.Thread(target=self._serve, args=(line,), daemon=True).start()

    def _serve(self, line: socket.socket) -> None:
        with line, suppress(OSError, EOFError):  # A child may be killed at any moment.
            match _control.receive(line):
                case "launch", _:
                    recording = self._recordings.pop(0) if self._recordings else None
                    settings = Settings(self.version, self._faults, self.logged_in, recording)
                    _control.send(line, settings)
                    line.recv(1)
                case "steps", turn:
                    _control.send(line, [self._for_child(step) for step in self._take(turn)])
                case "hold", gate:
                    self._gates[gate].hold(self._closing)
                    _control.send(line, None)
        self._lines.discard(line)

    def _take(self, turn: TurnRequest) -> list[Step]:
        self.turns.append(turn)
        steps = self._script.take(ends_turn)
        if steps and ends_turn(steps[-1]):
            return steps
        try:
            default = Script[TurnRequest]([*self._script.default(turn), _OK], _OK)
            return [*steps, Unscripted(), *default.take(ends_turn)]
        except Exception as error:
            self._errors.append(error)
            return [fail(400, message=f"the script's default raised {error!r}")]

    def _for_child(self, step: Step) -> Step:
        if not isinstance(step, Wait):
            return step
        self._gates[id(step.gate)] = step.gate
        return Hold(id(step.gate))
