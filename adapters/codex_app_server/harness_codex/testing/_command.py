"""The `fake-codex` command: the fake app-server as a process."""

import json
import os
import sys
import threading
from typing import NoReturn

from harness_codex.testing._arguments import make_parser, parse
from harness_codex.testing._control import Director, Launch, TestDirector
from harness_codex.testing._faults import crash, start_children
from harness_codex.testing._json_steps import OWN_STEPS
from harness_codex.testing._replay import Replay
from harness_codex.testing._server import Server
from harness_codex.testing._standalone import CommandDirector
from harness_codex.testing._steps import Json
from harness_codex.testing._wire import Wire
from harness_protocol.errors import InputError
from harness_protocol.script_file import script_schema


def main(*, as_module: bool = False) -> None:
    """Run the command. As a module it needs no subcommand, and its `--version` takes a value."""
    parser = make_parser(as_module=as_module)
    try:
        options = parse(parser, as_module=as_module)
        if options.print_version:
            print(f"codex-cli {options.release}".rstrip())
            return
        if options.print_schema:
            print(json.dumps(script_schema(OWN_STEPS), indent=2))
            return
        director = TestDirector(options.control) if options.control else CommandDirector(options)
    except (OSError, ValueError, InputError) as error:
        # With no usage text, since clients show only the end of stderr.
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    _serve(director, dict(options.config))


def _serve(director: Director, overrides: Json) -> NoReturn:
    threading.excepthook = _die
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
    os._exit(0)  # Turns may still be running, and Codex does not wait for them either.


def _die(failure: threading.ExceptHookArgs) -> None:
    """Exit when a thread raises, so that a broken step fails the test instead of hanging it."""
    threading.__excepthook__(failure)
    os._exit(1)
