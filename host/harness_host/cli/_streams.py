"""Sets up the standard streams, and keeps the output of tools off stdout."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import TextIOWrapper
from typing import TextIO


def prepare_streams() -> None:
    """Treat a stream that the caller closed, as with `2>&-`, as /dev/null.

    Characters that stdout's encoding lacks are escaped, as they are on stderr.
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
    """Redirect stdout to stderr, so that what tools print is not mistaken for the answer.

    The file descriptor is redirected too, which covers the tools' subprocesses.
    """
    with private_stdout() as saved, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)
