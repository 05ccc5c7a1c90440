"""The process's standard streams."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import TextIOWrapper
from typing import TextIO


def prepare_streams() -> None:
    """Treat a stream that the caller closed, as with `2>&-`, as /dev/null.

    What stdout's encoding lacks is escaped, as on stderr.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def private_stdout() -> TextIO:
    """A stream to stdout that `divert_stdout` does not affect."""
    return open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")


@contextmanager
def divert_stdout() -> Iterator[None]:
    """Send to stderr what tools and their subprocesses print, lest it pass for the answer."""
    with private_stdout() as saved, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)
