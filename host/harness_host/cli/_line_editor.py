"""Reading the lines of a chat: with editing and history on a terminal, plainly from a pipe."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from harness_host.cli._print import paint, print_warning
from harness_host.cli._stdin import MAX_STDIN_BYTES
from harness_protocol.errors import InputError

_HISTORY_LINES = 1000


class PipedLines:
    def read(self) -> str:
        """The next line. Raises `EOFError` after the last."""
        if not (line := sys.stdin.buffer.readline(MAX_STDIN_BYTES + 1)):
            raise EOFError
        if len(line) > MAX_STDIN_BYTES:
            raise InputError(f"a line of stdin is over the limit of {MAX_STDIN_BYTES >> 20} MiB")
        return line.decode("utf-8-sig", "surrogateescape")  # The host refuses bad bytes.


class LineEditor:
    """Reads lines from a terminal, with editing, tab completion and history.

    Past lines are kept in the file `history`, which only its owner can read.
    """

    def __init__(self, history: Path, completions: Iterable[str]) -> None:
        import readline  # Importing it is what gives `input` its editing.

        self._readline = readline
        self._history: Path | None = history
        self._completions = tuple(completions)
        readline.set_history_length(_HISTORY_LINES)
        readline.set_completer_delims("")
        readline.set_completer(self._complete)
        readline.parse_and_bind("tab: complete")
        readline.parse_and_bind("set enable-bracketed-paste on")  # A pasted text is one message.
        try:
            history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            history.touch(mode=0o600)
            readline.read_history_file(history)
        except OSError as error:
            self._give_up(error)
        for index in reversed(range(readline.get_current_history_length())):
            if (readline.get_history_item(index + 1) or "").isspace():  # Its session was deleted.
                readline.remove_history_item(index)

    def read(self) -> str:
        """The next line. Ctrl-C drops what was typed; Ctrl-D raises `EOFError`."""
        mark = "> " if os.environ.get("NO_COLOR") else "\1\x1b[1;36m\2>\1\x1b[0m\2 "
        known = self._readline.get_current_history_length()
        try:
            print()
            line = input(mark)
        except KeyboardInterrupt:
            print(paint("  (Ctrl-D or /exit leaves)", dim=True))
            return ""
        except EOFError:
            print()
            raise
        if self._history and self._readline.get_current_history_length() > known:
            try:
                self._readline.append_history_file(1, self._history)
            except OSError as error:
                self._give_up(error)
        return line

    def _complete(self, text: str, state: int) -> str | None:
        matches = [word for word in self._completions if word.startswith(text)]
        return matches[state] if state < len(matches) else None

    def _give_up(self, error: OSError) -> None:
        print_warning(f"the history is not kept in {self._history}: {error.strerror}")
        self._history = None
