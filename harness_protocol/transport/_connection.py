"""`Connection`, a JSON-RPC peer that also starts, monitors and stops its child process."""

import logging
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import anyio

from harness_protocol._contract.context import HarnessContext, HarnessSettings
from harness_protocol.deadlines import EXIT_GRACE_SECONDS, KILL_GRACE_SECONDS, TERM_GRACE_SECONDS
from harness_protocol.errors import (
    AbortedError,
    CrashedError,
    HandshakeError,
    HostError,
    ProtocolError,
    StalledError,
)
from harness_protocol.transport._child import Child
from harness_protocol.transport._jsonrpc import Peer, RpcError
from harness_protocol.transport._lines import LinePipe
from harness_protocol.transport._origin import Origin
from harness_protocol.transport._recording import PlaybackPipe, Wiretap

stderr_log = logging.getLogger("harness_protocol.stderr")


class Connection(Peer):
    """A `Peer` on the stdin and stdout of a child process.

    A subclass overrides `handshake` as well as the `on_` methods, and a `Pool` starts it. However
    the connection ends, the program's whole process tree ends with it. Once its `origin` has
    changed, the pool stops lending it. In a replay no program is started, and the recording
    sends what the program did.
    """

    def __init__(
        self,
        harness: str,
        command: Sequence[str],
        *,
        context: HarnessContext,
        settings: HarnessSettings,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        piped: Mapping[str, str] | None = None,
    ) -> None:
        name = f"{harness} ({'replay' if context.playback else command[0]})"
        super().__init__(name, context.tasks, request_timeout=settings.request_timeout_seconds)
        self.harness, self.command = harness, command
        self.context, self.settings = context, settings
        self._env, self._cwd, self._piped = {**(env or {}), **settings.env}, cwd, piped or {}
        self.origin = Origin(command, self._env, cwd)
        self._child: Child | None = None
        self._closing = False
        self._stderr_line = b""
        context.secrets.add_named(self._env)
        for secret in self._piped.values():
            context.secrets.add(secret)
        self.wiretap = Wiretap(harness, context)
        if context.tap:
            self.tap = self.wiretap.line

    async def handshake(self) -> None:
        """Exchange the opening messages. Raise `HandshakeError` if the program cannot be used."""

    async def serve_side(self, request: Any) -> None:
        """In a replay, serve what was recorded with `wiretap.side_request`."""
        raise ProtocolError(f"{self.name} has no side requests")

    def feed(self, line: bytes) -> None:
        """In a replay, take a line as if the program had sent it."""
        with self._failing_on_errors():
            self._dispatch([line])

    def on_stderr(self, line: bytes) -> None:
        """Take one line of the program's stderr, and log it with its secrets masked."""
        if stderr_log.isEnabledFor(logging.DEBUG):
            text = self.context.secrets.redact(line.decode(errors="replace"))
            stderr_log.debug("%s: %s", self.harness, text, extra={"harness": self.harness})

    def spawn(self) -> None:
        """Spawn the program ahead of `start`, which must follow. Raises `CrashedError`."""
        if not self.context.playback:
            self._connect()

    async def start(self) -> None:
        """Spawn and greet the program. If that fails, nothing is left running."""
        try:
            if self._child is None:
                self._connect()
            await self.handshake()
        except HostError as error:
            failure = error
            if isinstance(error, CrashedError | StalledError | ProtocolError):
                said = f"{self.name} answered: " if isinstance(error, RpcError) else ""
                failure = HandshakeError(f"the handshake failed: {said}{error}")
            self.fail(failure)
            self.failure = failure  # `fail` keeps an earlier crash or stall, so overwrite it.
            raise failure from None
        except BaseException:
            self.fail(AbortedError(f"the start of {self.name} was cancelled"))
            raise

    def _connect(self) -> None:
        if playback := self.context.playback:
            self.pipe = cast(LinePipe, PlaybackPipe(playback(self.harness, self)))
            return
        self._child = child = Child(
            self.command,
            env=self._env,
            cwd=self._cwd,
            piped=self._piped,
            watchdog=self.context.watchdog,
        )
        self.wiretap.started(self.name)
        self.attach(child.stdout, child.stdin)
        self.tasks.spawn(self._run, child)

    def fail(self, failure: HostError) -> None:
        if self.failure is None and isinstance(failure, StalledError):
            self.wiretap.failed(failure)
        super().fail(failure)
        if self._child is not None and not self._closing:
            self._child.kill()

    async def aclose(self) -> None:
        """Stop the program: close its input, then send SIGTERM, then SIGKILL.

        Each wait is bounded and shielded from cancellation. Calling this again is safe.
        """
        self._closing = True
        self.fail(AbortedError(f"{self.name} was shut down"))
        if (child := self._child) is None:
            return
        steps = (
            (self.pipe.close_sink, EXIT_GRACE_SECONDS),
            (child.terminate, TERM_GRACE_SECONDS),
            (child.kill, KILL_GRACE_SECONDS),
        )
        try:
            for step, grace in steps:
                step()
                with anyio.move_on_after(grace, shield=True):
                    await child.exited.wait()
                    return
        finally:
            child.kill()  # A second asyncio cancel() goes through shields.

    async def wait_alive(
        self,
        done: anyio.Event,
        probe: Callable[[], Awaitable[object]],
        heard_at: Callable[[], float] | None = None,
    ) -> None:
        """Wait for `done`, calling `probe` after each `probeSeconds` of silence.

        The probe sends an urgent request, and may set `done` if the reply shows that the turn is
        over. If the child replies, or sends anything else, the wait goes on; otherwise the
        connection fails as stalled. For a turn that shares its child, `heard_at` gives the time of
        the last message about that turn. The subclass's `on_close` must set `done`.
        """
        probed_at = anyio.current_time()
        while not done.is_set():
            last = max(heard_at() if heard_at else self.read_at, probed_at)
            if (patience := last + self.settings.probe_seconds - anyio.current_time()) > 0:
                with anyio.move_on_after(patience):
                    await done.wait()
                continue
            async with anyio.create_task_group() as group:
                group.start_soon(self._probe, probe, group.cancel_scope)
                await done.wait()
                group.cancel_scope.cancel()
            probed_at = anyio.current_time()

    @staticmethod
    async def _probe(probe: Callable[[], Awaitable[object]], scope: anyio.CancelScope) -> None:
        with suppress(HostError):  # A fatal error has already gone to `on_close`.
            await probe()
        scope.cancel()

    async def _run(self, child: Child) -> None:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._read_to_end, child)
                await child.watch(self._split_stderr)
                # Let the reader take the remaining output, but only briefly, since a surviving
                # descendant may hold the pipe open.
                group.cancel_scope.deadline = anyio.current_time() + 0.5
        finally:
            self.pipe.close_sink()
            self._lose(child)

    async def _read_to_end(self, child: Child) -> None:
        await self.read()
        with anyio.move_on_after(EXIT_GRACE_SECONDS):
            await child.exited.wait()
            return
        self._lose(child)

    def _lose(self, child: Child) -> None:
        crash = self._crash(child)
        if self.failure is None:
            self.wiretap.failed(crash)
        self.fail(crash)

    def _crash(self, child: Child) -> HostError:
        if child.status is None:
            what = "closed its output"
        elif child.status < 0:
            what = f"was killed by signal {-child.status} ({signal.strsignal(-child.status)})"
        else:
            what = f"exited with status {child.status}"
        tail = self.context.secrets.redact(child.stderr_tail)
        return CrashedError(f"{self.name} {what}" + (f"; its stderr ends:\n{tail}" if tail else ""))

    def _split_stderr(self, data: bytes) -> None:
        # Whole lines only, or a secret split between two reads would slip through.
        *lines, rest = (self._stderr_line + data).split(b"\n")
        self._stderr_line = rest[: 1 << 16]
        for line in lines:
            self.on_stderr(line)
