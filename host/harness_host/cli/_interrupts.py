"""Ctrl-C and SIGTERM during a turn: the first asks it to stop, and the second leaves at once."""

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

    The first signal wakes `wait`. The second calls `last_words` and exits the process, and the
    guardians then kill the children. The handler does not go through the event loop, so the second
    signal works even when a tool blocks the loop.
    """

    def __init__(self, last_words: Callable[[], None]) -> None:
        self.received: int | None = None
        self._last_words = last_words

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

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.received is None:
            self.received = number
            os.write(self._writer, b"!")
            return
        try:
            self._last_words()
        finally:
            os._exit(INTERRUPTED)
