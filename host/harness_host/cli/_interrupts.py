"""Ctrl-C and SIGTERM: the first asks the work to stop, and a later one leaves at once."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Self

import anyio

from harness_host.cli._exit import INTERRUPTED


class Interrupts:
    """Catches SIGINT and SIGTERM during its `with` block, which must be on the main thread.

    The first signal wakes `wait`. Signal number `leaves_at` calls `last_words` and exits the
    process, and the guardians then kill the children. The handler does not go through the event
    loop, so that signal works even when a tool blocks the loop.
    """

    def __init__(self, last_words: Callable[[], None] = lambda: None, leaves_at: int = 2) -> None:
        self.received: int | None = None
        self._last_words, self._left = last_words, leaves_at

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._reader, self._writer = os.pipe()
        self._stack.callback(os.close, self._reader)
        self._stack.callback(os.close, self._writer)
        for number in (signal.SIGINT, signal.SIGTERM):
            self._stack.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def wait(self) -> None:
        """Return once a signal has come, even if it came before the call."""
        await anyio.wait_readable(self._reader)

    async def wait_another(self) -> None:
        """After `wait`, return once one more signal has come."""
        os.read(self._reader, 1)
        await self.wait()

    def _handle(self, number: int, _: FrameType | None) -> None:
        self._left -= 1
        if self._left > 0:
            self.received = self.received or number
            os.write(self._writer, b"!")
            return
        try:
            self._last_words()
        finally:
            os._exit(INTERRUPTED)
