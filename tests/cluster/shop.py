"""The code that each worker is given, with `--tools` and `--credentials`."""

import os
import socket
from pathlib import Path

import anyio

from harness_host import tool

SHARED = Path(os.environ["SHARED"])


def _enter(book, what):
    with (SHARED / book).open("a") as file:
        print(what, socket.gethostname(), file=file)


@tool(needs_approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    _enter("ledger", f"refund-{order}")
    return f"receipt R-{order}"


@tool
async def mark(name: str) -> str:
    """Leave a mark."""
    _enter("ledger", name)
    return "marked"


async def credentials(turn):
    """Holds a turn that a worker has taken, before it can act, while a file says so."""
    hold = SHARED / f"hold-{turn.session}-{socket.gethostname()}"
    if hold.exists():
        _enter("held", turn.session)
    while hold.exists():
        await anyio.sleep(0.05)
