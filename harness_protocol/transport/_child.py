"""`Child`, which starts a program and makes sure that its whole process tree ends with it."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import anyio

from harness_protocol._kit.forks import delay_forks, keep_from_forks
from harness_protocol._kit.watchdog import Watchdog
from harness_protocol.deadlines import KILL_GRACE_SECONDS
from harness_protocol.errors import CrashedError

INHERITED = frozenset(
    "HOME LANG LANGUAGE LOGNAME PATH SHELL TERM TMPDIR TZ USER "  # noqa: SIM905
    "HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy "
    "SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS DBUS_SESSION_BUS_ADDRESS".split()
)
INHERITED_PREFIXES = ("LC_", "XDG_")
STDERR_TAIL_BYTES = 4096

_GUARDIAN = os.path.join(os.path.dirname(__file__), "_guardian.py")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_running: "dict[Child, str]" = {}


def running_programs() -> Counter[str]:
    """How many children this process has, by their programs' names. Safe from any thread."""
    return Counter(name for child, name in _running.copy().items() if child._parent == os.getpid())


def inherited_environment() -> dict[str, str]:
    """Those of the host's variables that every child gets."""
    return {
        name: os.environ[name]
        for name in os.environ
        if name in INHERITED or name.startswith(INHERITED_PREFIXES)
    }


class Child:
    """A running program, under a guardian process that kills its tree when it or the host ends.

    The program gets an allowlisted environment plus `env`. `stdin` and `stdout` are our ends of its
    pipes, and the caller must close them. One task must run `watch` to its end.

    `piped` is for short secrets, which the program's own children could read from its environment.
    Each value is written to a pipe, and its variable holds only that pipe's file descriptor.

    With a `watchdog`, the tree is also killed when that one's deadline passes.

    The program belongs to the process that started it: a fork can neither reach it nor end it.
    """

    # A fork in the midst of this would hold the far ends too, and `Popen` would wait for its exit.
    @delay_forks()
    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: str | None = None,
        piped: Mapping[str, str] | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        self._lifeline, far_end = socket.socketpair()
        pipes: dict[str, int] = {}
        try:
            shared, told = ([], "-") if watchdog is None else watchdog._for_guardian()
            for name, value in (piped or {}).items():
                pipes[name] = _filled_pipe(value)
            self._guardian = subprocess.Popen(
                [
                    sys.executable,
                    "-IS",
                    _GUARDIAN,
                    f"{far_end.fileno()}",
                    f"{os.getpid()}",
                    told,
                    *command,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env={**inherited_environment(), **env, **{n: f"{e}" for n, e in pipes.items()}},
                cwd=cwd,
                pass_fds=[far_end.fileno(), *shared, *pipes.values()],
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._lifeline.close()
            raise CrashedError(f"cannot start {command[0]}: {error}") from None
        finally:
            far_end.close()
            for end in pipes.values():
                os.close(end)
        guardian = self._guardian
        assert guardian.stdin and guardian.stdout and guardian.stderr  # noqa: PT018
        self.stdin, self.stdout, self._stderr = guardian.stdin, guardian.stdout, guardian.stderr
        for file in (self._lifeline, self.stdin, self.stdout, self._stderr):
            keep_from_forks(file)
        self._parent = os.getpid()
        os.set_blocking(self._stderr.fileno(), False)
        self._tail = b""
        self.status: int | None = None
        self.exited = anyio.Event()
        _running[self] = os.path.basename(command[0])

    @property
    def stderr_tail(self) -> str:
        return _COLOURS.sub("", self._tail.decode(errors="replace")).strip()

    async def watch(self, on_stderr: Callable[[bytes], None] | None = None) -> None:
        """Drain stderr until the whole tree is gone, then set `status`. Cancelling kills it."""
        report = b""
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._drain_stderr, on_stderr)
                report = await self._read_report()
                group.cancel_scope.cancel()
            self._read_stderr(on_stderr)
        finally:
            self.kill()
            with anyio.move_on_after(KILL_GRACE_SECONDS, shield=True):
                report += await self._read_report()
            self._reap(report)

    def terminate(self) -> None:
        """Send SIGTERM to the program."""
        with suppress(OSError):
            self._lifeline.send(b"t")

    def kill(self) -> None:
        """Kill the whole process tree. This does not await, so a cancellation cannot skip it."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    async def _read_report(self) -> bytes:
        report = b""
        with suppress(ConnectionResetError):
            while os.getpid() == self._parent:
                await anyio.wait_readable(self._lifeline)
                if not (data := self._lifeline.recv(64)):
                    break
                report += data
        return report

    def _reap(self, report: bytes) -> None:
        # If someone killed the guardian, its process group may still be running. Signalling it is
        # safe, because the guardian's id cannot be reused until we reap it below.
        if os.getpid() == self._parent:
            with suppress(OSError):
                os.killpg(self._guardian.pid, signal.SIGKILL)
            self._guardian.wait()
        _running.pop(self, None)
        self._lifeline.close()
        self._stderr.close()
        self.status = int(report or -signal.SIGKILL)
        self.exited.set()

    async def _drain_stderr(self, on_stderr: Callable[[bytes], None] | None) -> None:
        while self._read_stderr(on_stderr):
            await anyio.wait_readable(self._stderr)

    def _read_stderr(self, on_stderr: Callable[[bytes], None] | None) -> bool:
        try:
            data = os.read(self._stderr.fileno(), 1 << 16)
        except BlockingIOError:
            return True
        self._tail = (self._tail + data)[-STDERR_TAIL_BYTES:]
        if data and on_stderr:
            on_stderr(data)
        return bool(data)


def _filled_pipe(value: str) -> int:
    if len(data := value.encode()) > select.PIPE_BUF:  # More might block, with no reader yet.
        raise ValueError(f"a key is over {select.PIPE_BUF} bytes long")
    source, sink = os.pipe()
    with open(sink, "wb") as file:
        file.write(data)
    return source
