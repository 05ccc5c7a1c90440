"""Runs blocking work off the event loop."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio
import anyio.to_thread

Args = TypeVarTuple("Args")
R = TypeVar("R")


async def run_in_thread(
    work: Callable[[*Args], R],
    *args: *Args,
    abandon_on_cancel: bool = False,
    limiter: anyio.CapacityLimiter | None = None,
) -> R:
    """Like `anyio.to_thread.run_sync`, but without a `limiter` the work starts at once.

    anyio's default limiter is shared with the user's program, and a busy web app can use it up.
    """
    return await anyio.to_thread.run_sync(  # noqa: TID251
        work,
        *args,
        abandon_on_cancel=abandon_on_cancel,
        limiter=limiter or anyio.CapacityLimiter(1),
    )
