"""Printing text that we did not write, so that a terminal shows it and never obeys it."""

import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

import click
import msgspec

from harness_protocol.errors import StorageError

# Control characters but tab and newline, direction marks, line separators and lone surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def safe(text: str) -> str:
    r"""The text with whatever could move the cursor or reorder it spelt out, as in `\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return safe(" ".join(text.split()))


def paint(text: str, **style: Any) -> str:
    """`safe` text in a `click.style`, for `print_line`. `NO_COLOR` turns styles off."""
    return safe(text) if os.environ.get("NO_COLOR") else click.style(safe(text), **style)


def print_line(*parts: str, err: bool = False) -> None:
    """Print parts that are each `safe` or `paint`ed. Styles are dropped off a terminal."""
    click.echo("".join(parts), err=err)


def print_error(message: str) -> None:
    print_line(paint("error: ", fg="red", bold=True), safe(message), err=True)


def print_note(message: str) -> None:
    print_line(paint(message, dim=True), err=True)


def print_warning(message: str) -> None:
    print_line(paint("warning: ", fg="yellow"), safe(message), err=True)


def print_fields(fields: Iterable[tuple[str, str]], *, indent: str = "") -> None:
    """Print `Label: value` lines."""
    for label, value in fields:
        print_line(indent, paint(f"{label}: ", dim=True), safe(value))


def print_data(text: str, out: TextIO | None = None) -> None:
    """Print to stdout: exactly for a pipe or a file, and `safe` for a terminal."""
    out = out or sys.stdout
    _write(safe(text) if out.isatty() else text, out)


def print_json(value: object, out: TextIO | None = None) -> None:
    """Print records or plain values to stdout, as one line."""
    _write(to_json(value), out or sys.stdout)


def to_json(value: object) -> str:
    """One line of JSON that is safe on a terminal, and still decodes to the same value."""
    text = json.dumps(msgspec.to_builtins(value, enc_hook=str), ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _write(line: str, out: TextIO) -> None:
    try:
        out.buffer.write(f"{line}\n".encode(errors="replace"))
        out.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())  # Or each flush would fail again.
        if isinstance(error, BrokenPipeError):
            raise  # The reader has had enough, and click leaves quietly.
        raise StorageError(f"cannot write to stdout: {error.strerror}") from None
