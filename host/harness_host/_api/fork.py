"""Ending a fork that has left the `async with` block of its parent's host."""

import atexit
import os
import sys
import traceback
from typing import NoReturn


def end_fork(error: BaseException | None) -> NoReturn:
    """Exit as Python would after `error`, but without going back to the event loop.

    The fork's copy of the loop shares its poller with the parent. Running it would take the
    parent's events and run the parent's turns a second time, and closing it would stall the parent.
    """
    status = int(error is not None)
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        elif error is not None:
            traceback.print_exception(error)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
