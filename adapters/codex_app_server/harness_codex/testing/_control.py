"""How the fake's child processes get their instructions from a test, and report back to it.

The two sides share a private folder. A child asks for its settings and steps over a Unix socket
there, in pickles. It appends its reports to a journal file there, so a report can be read as soon
as the child has answered, and survives if the child is killed.
"""

import os
import pickle
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec

from harness_codex.testing._steps import Json
from harness_protocol.script import Step

SOCKET, JOURNAL, THREADS = "socket", "journal.jsonl", "threads"
NEWEST = "0.177.3"
LOGIN_SECONDS = 1.0


class Settings(msgspec.Struct, frozen=True):
    """How one process of the fake behaves, fixed when it starts."""

    version: str | None
    faults: frozenset[str]
    logged_in: bool = True
    recording: list[Json] | None = None
    login_seconds: float = LOGIN_SECONDS


class Launch(msgspec.Struct, frozen=True, tag=True):
    """One start of the fake. `children` are the processes that its faults started."""

    pid: int
    argv: list[str]
    env: dict[str, str]
    children: list[int]


class Request(msgspec.Struct, frozen=True, tag=True):
    """A request or notification from the host."""

    method: str
    params: Json


class Answer(msgspec.Struct, frozen=True, tag=True):
    """What the host answered when the fake sent it the request `method`."""

    method: str
    result: Any
    error: Json | None


class TurnRequest(msgspec.Struct, frozen=True):
    """A turn, as the model behind a real Codex would have seen its start."""

    thread_id: str
    model: str
    prompt: str
    """Empty if a parked turn goes on from the results of its calls."""
    texts: list[str]
    """What the user and the assistant have said in the thread, the prompt included."""
    instructions: str
    tools: list[str]


Report = Launch | Request | Answer


class Director(Protocol):
    """Whoever tells a child what to do: a test, or the command line."""

    settings: Settings
    threads: Path | None
    """Where threads are stored. With None, they end with the process."""
    lifeline: int | None
    """A descriptor that reads as ended once nothing of the fake may be left running."""

    def steps(self, turn: TurnRequest) -> list[Step]: ...
    def hold(self, gate: int) -> None: ...
    def report(self, report: Report) -> None: ...


class TestDirector:
    """The `Director` that asks the test's `FakeCodex` over the control socket.

    The child exits when the `FakeCodex` closes, whatever faults it has.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._journal = os.open(folder / JOURNAL, os.O_WRONLY | os.O_APPEND)
        self._line = self._connect("launch", None)
        self.threads: Path | None = folder / THREADS
        self.settings: Settings = receive(self._line)
        self.lifeline: int | None = self._line.fileno()
        threading.Thread(target=self._exit_with_test, daemon=True).start()

    def steps(self, turn: TurnRequest) -> list[Step]:
        return list(self._ask("steps", turn))

    def hold(self, gate: int) -> None:
        self._ask("hold", gate)

    def report(self, report: Report) -> None:
        os.write(self._journal, msgspec.json.encode(report) + b"\n")

    def _connect(self, order: str, argument: object) -> socket.socket:
        line = socket.socket(socket.AF_UNIX)
        line.connect(str(self._folder / SOCKET))
        send(line, (order, argument))
        return line

    def _ask(self, order: str, argument: object) -> Any:
        try:
            with self._connect(order, argument) as line:
                return receive(line)
        except (OSError, EOFError):
            os._exit(0)  # The test is over.

    def _exit_with_test(self) -> None:
        with suppress(OSError):
            self._line.recv(1)
        os._exit(0)


def send(line: socket.socket, value: object) -> None:
    line.sendall(pickle.dumps(value))


def receive(line: socket.socket) -> Any:
    with line.makefile("rb") as stream:
        return pickle.load(stream)
