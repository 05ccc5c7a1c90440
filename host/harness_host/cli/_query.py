"""Opens a host for a single call, on behalf of a command that is not async."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from harness_host import Host
from harness_host.cli._options import config_path

_Answer = TypeVar("_Answer")


def query(ask: Callable[[Host], Awaitable[_Answer]]) -> _Answer:
    async def opened() -> _Answer:
        async with Host(config_path()) as host:
            return await ask(host)

    return anyio.run(opened)
