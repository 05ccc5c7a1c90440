"""Background tasks that end with their owner, and whose failures do not reach that owner."""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, TypeVarTuple

import anyio

if TYPE_CHECKING:  # Every command imports this module, and most start no task.
    from anyio.abc import TaskGroup, TaskStatus

Args = TypeVarTuple("Args")

log = logging.getLogger("harness_protocol")


class Tasks:
    """A place to start tasks. A task's failure is logged, and harms no other task."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group

    def spawn(
        self, work: Callable[[*Args], Awaitable[object]], *args: *Args
    ) -> anyio.TaskHandle[None]:
        return self._group.create_task(self._contain(work, *args), name="harness-host")

    @staticmethod
    async def _contain(work: Callable[..., Awaitable[object]], *args: object) -> None:
        try:
            await work(*args)
        except Exception:
            log.exception("a background task failed: %r", work)
        except anyio.get_cancelled_exc_class():
            # On asyncio, one task's own cancellation would cancel the whole group.
            if anyio.current_effective_deadline() == -math.inf:
                raise


@asynccontextmanager
async def open_tasks() -> AsyncIterator[Tasks]:
    """Run tasks until the block ends, then cancel them.

    Until then the tasks are shielded from a cancellation of the block, because a cancelled host
    still needs its reader tasks to receive the replies to its interrupts. An exception from the
    block is not wrapped in an `ExceptionGroup`.
    """
    outer = anyio.create_task_group()
    await outer.__aenter__()
    try:
        with anyio.CancelScope(shield=True):
            group: TaskGroup = await outer.start(_hold_shielded_group)
        try:
            yield Tasks(group)
        finally:
            group.cancel_scope.cancel()
    finally:
        try:
            # The task group is not given the block's exception, so it cannot wrap it.
            await outer.__aexit__(None, None, None)
        except BaseExceptionGroup as group_error:  # Ctrl-C on trio lands in whatever task runs.
            raise _first_leaf(group_error) from None


def _first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


async def _hold_shielded_group(*, task_status: TaskStatus[TaskGroup]) -> None:
    with anyio.CancelScope(shield=True):
        async with anyio.create_task_group() as group:
            task_status.started(group)
            await anyio.sleep_forever()
