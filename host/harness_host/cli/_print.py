"""The commands' output helpers, which escape untrusted text so that a terminal cannot obey it."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return safe(" ".join(text.split()))


def visible(line: str) -> str:
    """The line with all that a terminal would obey or hide spelt out, such as zero-width spaces."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)


def dollars(cost: float) -> str:
    return f"${cost:,.4f}"


def paint(text: str, **style: Any) -> str:
    """`safe` text in a `click.style`, for `print_line`. `NO_COLOR` turns styles off."""
    return safe(text) if os.environ.get("NO_COLOR") else click.style(safe(text), **style)


def print_line(*parts: str, err: bool = False) -> None:
    """Print parts that have each been through `safe` or `paint`. Only a terminal gets styles."""
    if err:
        click.echo("".join(parts), err=True)
    else:
        with _writing(sys.stdout):
            click.echo("".join(parts))


def print_hanging(head: str, text: str, *, indent: int) -> None:
    """Print text after a `paint`ed head. Its later lines are indented, and wrap on a terminal."""
    columns = os.get_terminal_size(1).columns if os.isatty(1) else 0
    wrapper = textwrap.TextWrapper(
        columns or sys.maxsize, subsequent_indent=" " * indent, break_on_hyphens=False
    )
    wrapper.break_long_words = False  # A path stays whole, to be copied.
    taken = len(click.unstyle(head))
    first, *rest = safe(text).split("\n")
    lines = wrapper.wrap("." * taken + first)
    lines += (line for more in rest for line in wrapper.wrap(" " * indent + more))
    print_line(head, "\n".join(lines)[taken:])


def print_error(message: str) -> None:
    print_line(paint("error: ", fg="red", bold=True), safe(message), err=True)


def print_note(message: str) -> None:
    print_line(paint(message, dim=True), err=True)


def print_warning(message: str) -> None:
    print_line(paint("warning: ", fg="yellow"), safe(message), err=True)


def print_fields(fields: Iterable[tuple[str, str]], *, indent: str = "") -> None:
    """Print `Label: value` lines."""
    for label, value in fields:
        print_hanging(indent + paint(f"{label}: ", dim=True), value, indent=len(indent) + 2)


def print_table(rows: Sequence[Sequence[str]], *, numbers_from: int = sys.maxsize) -> None:
    """Print `safe` cells under a header. The columns from `numbers_from` on are set right."""
    from rich.cells import cell_len  # rich is slow to import.

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        cells = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            cells.append(cell + padding if column < numbers_from else padding + cell)
        line = "  ".join(cells).rstrip()
        print_line(line if number else paint(line, dim=True))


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
    with _writing(out):
        out.buffer.write(f"{line}\n".encode(errors="replace"))
        out.buffer.flush()


@contextmanager
def _writing(out: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())  # Or each flush would fail again.
        if isinstance(error, BrokenPipeError):
            raise  # The reader closed the pipe, as `head` does. Click then exits quietly.
        raise StorageError(f"cannot write to stdout: {error.strerror}") from None
