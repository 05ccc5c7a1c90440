"""`harness-host chat`: a conversation in the terminal, with its slash commands."""

import os
import re
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import click
from anyio.from_thread import BlockingPortal, start_blocking_portal

from harness_host import Host, Session
from harness_host._chat_history import history_path
from harness_host.cli._exit import INTERRUPTED, exit_code, turn_exit_code
from harness_host.cli._interrupts import Interrupts
from harness_host.cli._line_editor import LineEditor, PipedLines
from harness_host.cli._options import config_path, examples
from harness_host.cli._print import paint, print_error, print_line, print_note
from harness_host.cli._stage import Stage
from harness_host.cli._status import print_status
from harness_host.cli._streams import divert_stdout
from harness_host.cli._tool_files import load_tools
from harness_host.cli._turn_options import turn_options
from harness_protocol import TurnResult
from harness_protocol.errors import HostError, InputError

_HELP = {
    "/new": "Start another session. This one stays stored.",
    "/reset": "Start this session afresh. Its old transcript stays searchable.",
    "/model": "List the models. Add one to switch to it, or `default` to go back.",
    "/status": "Show the model, runtime, execution and channel.",
    "/compact": "Have the runtime shorten its history.",
    "/help": "Show this list.",
    "/exit": "Leave. So does Ctrl-D.",
}


@click.command(
    "chat",
    epilog=examples(
        "harness-host chat",
        "harness-host chat --session work --access workspace-write",
        "harness-host chat --session quiz < questions.txt",
    ),
)
@turn_options
def command(
    session: str | None,
    model: str | None,
    approve: str,
    tool_files: tuple[str, ...],
    record: str | None,
    **options: Any,
) -> None:
    """Hold a conversation, in a new session unless --session names one. /help lists the commands.

    Ctrl-C interrupts the turn, not the chat. Piped, each line is a message, and the exit code is
    that of the last.
    """
    stage = Stage(approve=approve)
    with divert_stdout():
        tools = load_tools(tool_files)
        host = Host(config_path(), record=record, tools=tools, **options, **stage.handlers)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(INTERRUPTED))
    # Line editing needs the main thread, so the host's event loop runs on another thread, where it
    # also keeps running between turns.
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(host):
        code = _Chat(portal, host, stage, session, model).loop()
    sys.exit(code)


class _Chat:
    """The chat loop, which reads each line and runs it as a slash command or as a turn.

    It runs on the main thread, and calls the host through `portal`.
    """

    def __init__(
        self, portal: BlockingPortal, host: Host, stage: Stage, key: str | None, model: str | None
    ) -> None:
        self._portal, self._host, self._stage, self._model = portal, host, stage, model
        self._session = self._open(key)
        self._interactive = os.isatty(0) and sys.stdout.isatty()

    def loop(self) -> int:
        lines = self._greet() if self._interactive else PipedLines()
        code = 0
        with suppress(EOFError):
            while (line := lines.read().strip()) not in ("/exit", "/quit"):
                code = self._handle(line) if line else code
        return 0 if self._interactive else code

    def _greet(self) -> LineEditor:
        status = self._portal.call(self._session.status)
        print_note(f"{status.model} on {status.runtime} · session {status.session}")
        print_note("/help lists the commands. Ctrl-C interrupts a turn, and Ctrl-D leaves.")
        return LineEditor(history_path(self._host.state_dir), _HELP)

    def _handle(self, line: str) -> int:
        try:
            match line.split():
                case ["/new"]:
                    self._session = self._open(None)
                    print_note(f"This is the new session {self._session.key}.")
                case ["/reset"]:
                    self._portal.call(self._session.reset)
                    print_note(f"Session {self._session.key} starts afresh.")
                case ["/model"]:
                    self._list_models()
                case ["/model", ref]:
                    self._set_model(None if ref == "default" else ref)
                case ["/status"]:
                    print_status(self._portal.call(self._session.status))
                case ["/compact"]:
                    return self._compact()
                case ["/help"]:
                    for name, about in _HELP.items():
                        print_line(paint(f"{name:10}", bold=True), about)
                case [name, *_] if re.fullmatch("/[a-z]+", name):  # This leaves out paths.
                    raise InputError(
                        f"{line!r} is not a command; see /help, or put words before it to send it"
                    )
                case _:
                    return self._say(line)
        except HostError as error:
            print_error(error.message)
            return exit_code(error.kind)
        return 0

    def _say(self, text: str) -> int:
        if self._interactive:
            print_line()
        stream = self._session.stream(text)
        return self._turn(lambda stop: self._stage.play(self._host, stream, stop))

    def _compact(self) -> int:
        code = self._turn(lambda stop: self._stage.compact(self._session, stop))
        if not (code or sys.stderr.isatty()):
            print_note("The history was compacted.")
        return code

    def _turn(self, play: Callable[[Interrupts], Awaitable[TurnResult]]) -> int:
        with Interrupts(self._stage.abandon) as interrupts, divert_stdout():
            result = self._portal.call(play, interrupts)
        if interrupts.received == signal.SIGTERM or (interrupts.received and not self._interactive):
            sys.exit(INTERRUPTED)
        return turn_exit_code(result)

    def _open(self, key: str | None) -> Session:
        if key is None:
            key = f"chat-{datetime.now():%Y%m%d}-{os.urandom(3).hex()}"
        return self._host.session(key, model=self._model)

    def _list_models(self) -> None:
        current = self._portal.call(self._session.status).model
        known = (info.model for info in self._portal.call(self._host.models))
        for model in dict.fromkeys([current, *known]):
            print_line(paint(f"{'*' if model == current else ' '} {model}", bold=model == current))

    def _set_model(self, ref: str | None) -> None:
        self._portal.call(self._session.set_model, ref)
        status = self._portal.call(self._session.status)
        print_note(f"The next turn uses {status.model} on {status.runtime}.")
