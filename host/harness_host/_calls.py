"""Calling users' code."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import anyio


async def call(function: Callable[..., Any], *args: object) -> Any:
    """Call a sync or async function. It ends with a result, an `Exception`, or our cancellation."""
    try:
        result = function(*args)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:  # As from a script that was wrapped in a tool.
        raise RuntimeError(f"it called exit({error.code!r})") from None
    except anyio.get_cancelled_exc_class():
        if anyio.current_effective_deadline() == -math.inf or _asyncio_task_was_cancelled():
            raise
        # On asyncio, awaiting a future that someone else cancelled raises this too.
        raise RuntimeError("it awaited something that was cancelled") from None


def _asyncio_task_was_cancelled() -> bool:
    """As every task is, in no set order, when `asyncio.run` ends."""
    import asyncio

    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
