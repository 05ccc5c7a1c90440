"""Looking at processes, any of which may end while we look."""

from contextlib import suppress

import anyio
import psutil


async def wait_until(condition):
    """Wait for what gives us no event, such as another process's work. Returns what was found."""
    with anyio.fail_after(60):
        while not (found := condition()):
            await anyio.sleep(0.01)
    return found


def children():
    """This process's own children, but for the database and scheduler that tests share."""
    servers = descendants(lambda argv: bool(argv) and argv[0].endswith(("/postgres", "/temporal")))
    return [child for child in psutil.Process().children() if child not in servers]


def descendants(matches):
    """Those living processes under this one whose command line `matches`."""
    return [process for process, argv in _living() if matches(argv)]


def command_lines():
    """Those of the living processes under this one."""
    return [argv for _, argv in _living()]


def _living():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append((process, process.cmdline()))
    return found


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        # A process reads as a zombie while its other threads still hold its pipes.
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not ended
    return False


def send_to_all(processes, signal):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal)
