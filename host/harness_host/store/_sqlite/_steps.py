"""Long work on the database, in steps that hold up no other session."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from sqlite3 import Connection
from typing import TypeVar, TypeVarTuple

import anyio

from harness_host.store._sqlite._database import Database
from harness_protocol import run_in_thread

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SHORTEST_REST_SECONDS = 0.002  # Longer than another process takes to notice that the lock is free.
_LONGEST_REST_SECONDS = 0.1
_LOG_WAIT_SECONDS = 1


class Steps:
    """Runs steps one at a time, with a rest after each.

    The rest leaves the write lock to other processes, and the GIL to the event loop.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._stepping, self._rested_at = anyio.Lock(), -math.inf
        self._threads = anyio.CapacityLimiter(2)

    async def write(self, query: Callable[[Connection, *Args], T], *args: *Args) -> T:
        async with self._step():
            return await self._database.write(query, *args)

    async def compute(self, work: Callable[[*Args], T], *args: *Args) -> T:
        async with self._step():
            return await run_in_thread(work, *args, limiter=self._threads)

    async def empty_log(self) -> bool:
        """Empty the write-ahead log, which keeps deleted rows. False if a reader prevents that."""
        deadline = anyio.current_time() + _LOG_WAIT_SECONDS
        while True:
            async with self._step():
                if await self._database.empty_log():
                    return True
            if anyio.current_time() > deadline:
                return False

    @asynccontextmanager
    async def _step(self) -> AsyncIterator[None]:
        async with self._stepping:
            await anyio.sleep_until(self._rested_at)
            began = anyio.current_time()
            yield
            now = anyio.current_time()
            rest = min(max((now - began) / 2, _SHORTEST_REST_SECONDS), _LONGEST_REST_SECONDS)
            self._rested_at = now + rest
