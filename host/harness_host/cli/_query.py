"""Opens a host for a single call, on behalf of a command that is not async."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from harness_host import Host
from harness_host.cli._options import config_path

_Answer = TypeVar("_Answer")


def query(ask: Callable[[Host], Awaitable[_Answer]], host: Host | None = None) -> _Answer:
    """Open `host`, by default one with the command's config, and return what `ask` gives."""

    async def opened() -> _Answer:
        async with host or Host(config_path()) as ready:
            return await ask(ready)

    return anyio.run(opened)
