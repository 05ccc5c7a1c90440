"""The fake app-server's entry point. `FakeCodex` starts it; to run it by hand, see `--help`."""

import argparse
import os
import sys
import threading
import tomllib
from pathlib import Path

from harness_codex.testing._control import (
    NEWEST,
    Director,
    Launch,
    Report,
    Settings,
    TestDirector,
    TurnRequest,
)
from harness_codex.testing._faults import crash, start_children
from harness_codex.testing._recording import read_recording
from harness_codex.testing._replay import Replay
from harness_codex.testing._server import Server
from harness_codex.testing._steps import PROCESS_FAULTS, TURN_FAULTS, Fault, Json, ends_turn
from harness_codex.testing._wire import Wire
from harness_protocol.script import Script, Step, partial, say


class _CommandLine:
    """The `Director` for a fake that was started by hand, which takes its settings from flags.

    Every turn echoes its prompt, and any turn faults occur in the middle of that answer.
    """

    lifeline: int | None = None

    def __init__(self, options: argparse.Namespace) -> None:
        recording = read_recording(options.replay)[0] if options.replay else None
        faults = frozenset(options.fault)
        self.settings = Settings(options.version or None, faults, not options.logged_out, recording)
        self.threads: Path | None = options.threads
        if self.threads:
            self.threads.mkdir(parents=True, exist_ok=True)
        self._faults = [Fault(name) for name in options.fault if name in TURN_FAULTS]

    def steps(self, turn: TurnRequest) -> list[Step]:
        steps = [partial("You said: "), *self._faults, say(turn.prompt)]
        return Script[TurnRequest](steps, ()).take(ends_turn)

    def hold(self, gate: int) -> None:
        raise AssertionError("only a test has gates")

    def report(self, report: Report) -> None:
        pass


def _parser() -> argparse.ArgumentParser:
    faults = PROCESS_FAULTS | TURN_FAULTS
    parser = argparse.ArgumentParser(
        prog="python -m harness_codex.testing",
        description="A fake `codex app-server` on stdin and stdout. Each turn echoes its prompt.",
        epilog="faults:\n" + "\n".join(f"  {name:19}{what}" for name, what in faults.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--version", default=NEWEST, help="the release to act as; empty for none")
    add("--fault", action="append", default=[], choices=faults, metavar="NAME", help="repeatable")
    add("--logged-out", action="store_true", help="have no account")
    add("--replay", type=Path, metavar="FILE", help="play what `harness-host run --record` wrote")
    add("--threads", type=Path, metavar="DIR", help="keep threads here, for later processes")
    add("-c", "--config", action="append", default=[], metavar="KEY=VALUE", help="as for Codex")
    add("--listen", help=argparse.SUPPRESS)
    add("--control", type=Path, help=argparse.SUPPRESS)
    return parser


def _override(argument: str) -> tuple[str, object]:
    """As in Codex, a value is TOML, or else a string."""
    key, _, value = argument.partition("=")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def _serve(director: Director, overrides: Json) -> None:
    faults, wire = director.settings.faults, Wire(director)
    director.report(Launch(os.getpid(), sys.argv[1:], dict(os.environ), start_children(director)))
    if "exit-at-start" in faults:
        crash()
    if "banner" in faults:
        wire.write(b"Welcome to the fake app-server!\n")
    server, recording = Server(wire, director, overrides), director.settings.recording
    handler = Replay(wire, server, recording) if recording else server
    for message in wire.messages():
        handler.handle(message)
    if "stubborn" in faults:
        threading.Event().wait()


def _die(failure: threading.ExceptHookArgs) -> None:
    """Exit when a thread raises, so that a broken step fails the test instead of hanging it."""
    threading.__excepthook__(failure)
    os._exit(1)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    try:
        director = TestDirector(options.control) if options.control else _CommandLine(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    threading.excepthook = _die
    _serve(director, dict(map(_override, options.config)))


if __name__ == "__main__":
    main()
    os._exit(0)  # Turns may still be running, and Codex does not wait for them either.
