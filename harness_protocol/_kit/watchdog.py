"""`Watchdog`, which stops a process's children when that process no longer renews a deadline."""

import math
import os
import sys
import threading
import time

from harness_protocol._kit.forks import keep_from_forks

# On Linux, only this clock goes on while the machine is suspended.
_CLOCK = time.CLOCK_BOOTTIME if sys.platform == "linux" else time.CLOCK_MONOTONIC


class Watchdog:
    """A deadline, at which every `Child` that was started with it has its process tree killed.

    The children's guardians read it from a shared file, so it holds even if this process is frozen.
    There is no deadline until the first `renew`. Every method is safe from any thread.
    """

    def __init__(self) -> None:
        import tempfile  # A host with no watchdog starts faster without it.

        self._file = keep_from_forks(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._lock = threading.Lock()
        # A guardian that slept through a deadline must not mistake the next one for its own. So
        # each deadline that passes ends a round, and a child lives only in the round of its start.
        self._round, self._deadline = 0, math.inf
        self._publish()

    @staticmethod
    def now() -> float:
        """The clock on which deadlines are given, in seconds."""
        return time.clock_gettime(_CLOCK)

    @property
    def deadline(self) -> float:
        """It is infinite while there is none."""
        return self._deadline

    @property
    def is_overdue(self) -> bool:
        """Whether the deadline has passed, and has not been renewed or cleared since."""
        return self.now() > self._deadline

    def renew(self, until: float) -> None:
        """Move the deadline. If the old one has passed, only later children get the new one."""
        with self._lock:
            self._round += self.is_overdue
            self._deadline = until
            self._publish()

    def expire(self) -> None:
        """Have the present children killed within half a second, and clear the deadline."""
        with self._lock:
            self._round += 1
            self._deadline = math.inf
            self._publish()

    def close(self) -> None:
        """Expire for the last time. Later calls of any method do nothing."""
        self.expire()
        with self._lock:
            self._file.close()

    def _for_guardian(self) -> tuple[list[int], str]:
        """The descriptor that a new guardian needs, and the argument that tells it of that."""
        return [self._file.fileno()], f"{self._file.fileno()},{_CLOCK},{self._round}"

    def _publish(self) -> None:
        if not self._file.closed:
            os.pwrite(self._file.fileno(), b"%20d %23.3f" % (self._round, self._deadline), 0)
