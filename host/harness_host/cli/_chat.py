"""`harness-host chat`: a conversation in the terminal."""

import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import click
from anyio.from_thread import BlockingPortal, start_blocking_portal

from harness_host import Host
from harness_host._chat_history import history_path, lines_of, note_lines
from harness_host._spec import check_values
from harness_host.cli._chat_commands import HELP, ChatCommands, is_command
from harness_host.cli._exit import INTERRUPTED, exit_code, turn_exit_code
from harness_host.cli._interrupts import Interrupts
from harness_host.cli._line_editor import LineEditor, PipedLines
from harness_host.cli._options import config_path, examples
from harness_host.cli._print import print_error, print_line, print_note, print_warning
from harness_host.cli._python_files import load_code
from harness_host.cli._stage import Stage
from harness_host.cli._streams import divert_stdout
from harness_host.cli._turn_options import turn_options
from harness_protocol import TurnResult
from harness_protocol.errors import HostError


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
    credentials_file: str | None,
    record: str | None,
    **options: Any,
) -> None:
    """Hold a conversation, in a new session unless --session names one. /help lists the commands.

    Ctrl-C interrupts the turn, not the chat. Piped, each line is a message, and the exit code is
    that of the last.
    """
    stage = Stage(approve=approve)
    with divert_stdout():
        options |= load_code(tool_files, credentials_file)
        check_values(options)  # A mistyped flag would otherwise fail every message.
        host = Host(config_path(), record=record, **options, **stage.handlers)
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
        self._portal, self._host, self._stage = portal, host, stage
        self._commands = ChatCommands(portal, host, key, model)
        self._interactive = os.isatty(0) and sys.stdout.isatty()

    def loop(self) -> int:
        lines = self._greet() if self._interactive else PipedLines()
        code = 0
        with suppress(EOFError):
            while (line := lines.read().strip()) not in ("/exit", "/quit"):
                code = self._handle(line) if line else code
        return 0 if self._interactive else code

    def _greet(self) -> LineEditor:
        status = self._portal.call(self._commands.session.status)
        print_note(f"{status.model} on {status.runtime} · session {status.session}")
        print_note("/help lists the commands. Ctrl-C interrupts a turn, and Ctrl-D leaves.")
        return LineEditor(history_path(self._host.state_dir), HELP)

    def _handle(self, line: str) -> int:
        try:
            if line == "/compact":
                return self._compact()
            if not is_command(line):
                return self._say(line)
            self._commands.run(line)
        except HostError as error:
            print_error(error.message)
            return exit_code(error.kind)
        return 0

    def _say(self, text: str) -> int:
        if self._interactive:
            self._note_typed(text)
            print_line()
        stream = self._commands.session.stream(text)
        return self._turn(lambda stop: self._stage.play(self._host, stream, stop))

    def _note_typed(self, text: str) -> None:
        state_dir = self._host.state_dir
        try:
            if self._host.config.store.url:
                note_lines(state_dir, self._commands.session.key, lines_of([text]))
        except OSError as error:
            risk = f"a delete on another machine will leave this line in {history_path(state_dir)}"
            print_warning(f"{risk}: {error.strerror}")

    def _compact(self) -> int:
        code = self._turn(lambda stop: self._stage.compact(self._commands.session, stop))
        if not (code or sys.stderr.isatty()):
            print_note("The history was compacted.")
        return code

    def _turn(self, play: Callable[[Interrupts], Awaitable[TurnResult]]) -> int:
        with Interrupts(self._stage.abandon) as interrupts, divert_stdout():
            result = self._portal.call(play, interrupts)
        if interrupts.received == signal.SIGTERM or (interrupts.received and not self._interactive):
            sys.exit(INTERRUPTED)
        return turn_exit_code(result)
