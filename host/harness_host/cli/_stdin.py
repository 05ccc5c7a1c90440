"""Reading stdin, and the prompt, which may come from it."""

import fcntl
import os
import sys
import termios

import click

from harness_host.cli._print import print_note, print_warning
from harness_protocol.errors import InputError

MAX_STDIN_BYTES = 64 << 20  # Bounds an endless pipe. The host has its own limit for a prompt.


def read_prompt(words: tuple[str, ...]) -> str:
    """The text of `PROMPT`, `-` or `PROMPT -`."""
    match words:
        case ["-"]:
            return _read_prompt()
        case [prompt]:
            return prompt
        case [prompt, "-"] if prompt != "-":
            return f"{prompt}\n\n{_read_prompt()}"
        case []:
            raise click.UsageError("Give a prompt, or - to read it from stdin.")
    raise click.UsageError("Put the prompt in quotes. Only - (read stdin too) may follow it.")


def warn_of_unread_input() -> bool:
    """Warn if a pipe or a file on stdin holds unread bytes. Reads none, and never waits."""
    try:
        waiting = not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:  # A device such as /dev/null.
        return False
    if waiting:
        print_warning("stdin has input that was not read; put - after the prompt to send it")
    return waiting


def _read_prompt() -> str:
    if sys.stdin.isatty():
        print_note("Type the prompt, then Ctrl-D.")
    return read_stdin(
        if_long="put it in a file, and name that in the prompt",
        if_binary="convert it, or use --image for an image",
    )


def read_stdin(*, if_long: str = "shorten it", if_binary: str = "convert it") -> str:
    """All of stdin, less the last line's end. The arguments are the remedies that errors name."""
    data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(data) > MAX_STDIN_BYTES:
        raise InputError(f"stdin holds over 64 MiB; {if_long}")
    try:
        return data.decode("utf-8-sig").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"stdin is not UTF-8 text (byte {error.start}); {if_binary}") from None
