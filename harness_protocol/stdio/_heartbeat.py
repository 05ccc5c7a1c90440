"""`Heartbeat`, which tells a link that has gone silent from one that is only slow or idle."""

import math
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from harness_protocol._kit.forks import delay_forks, keep_from_forks
from harness_protocol._kit.watchdog import Watchdog

BEATS = bytes(range(0x16, 0x1F))
"""JSON never holds these bytes, so a beat can be sent in the middle of a line.

The first, ASCII's "synchronous idle", lets the listener wait out its whole limit of silence. Each
later one takes an eighth off that.
"""

BEATS_PER_SILENCE = 8
_EIGHTHS = len(BEATS) - 1
_NOT_BEATS = bytes(byte for byte in range(256) if byte not in BEATS)
_READ_BYTES = 1 << 16


class _Flow:
    """Bytes on their way from one file to another. It owns both files."""

    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self.source, self.sink = keep_from_forks(source), keep_from_forks(sink)
        self.unsent = bytearray()
        os.set_blocking(source.fileno(), False)
        os.set_blocking(sink.fileno(), False)

    def read(self) -> bytes:
        """What has arrived. At the end of input, the source is closed."""
        try:
            if data := os.read(self.source.fileno(), _READ_BYTES):
                return data
        except BlockingIOError:
            return b""
        except OSError:
            pass
        self.source.close()
        return b""

    def write(self) -> None:
        try:
            del self.unsent[: os.write(self.sink.fileno(), self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()

    def close(self) -> None:
        self.source.close()
        self.sink.close()


class Heartbeat:
    """Stands between a link and its `Peer`, adding beats to what is sent and removing the others'.

    It takes over the link's two files, and the peer uses its `source` and `sink` in their place.
    The work is done in a thread, so a busy event loop is not silence. Any byte is a sign of life,
    so a big message on a slow link is not silence either. When the link does go silent, `is_silent`
    is set and the peer reads an end of input.

    `on_heard` is given the time at which the link will count as silent, and `on_end` is called when
    nothing more can arrive. Both run in the thread. All times are on the clock `Watchdog.now`.
    """

    @delay_forks()
    def __init__(
        self,
        source: IO[bytes],
        sink: IO[bytes],
        *,
        on_heard: Callable[[float], None] = lambda until: None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.source, to_peer = _pipe()
        from_peer, self.sink = _pipe()
        self._inward, self._outward = _Flow(source, to_peer), _Flow(from_peer, sink)
        self._on_heard, self._on_end = on_heard, on_end
        self._beat_seconds = self._silence_seconds = self._deaf_seconds = math.inf
        self._heard_at = self.sent_at = Watchdog.now()
        self._watchdog: Watchdog | None = None
        self._share = 1.0  # Of the limit of silence, as the last beat has set it.
        self.is_silent = False
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def beat(self, silence_seconds: float, watchdog: Watchdog | None = None) -> None:
        """From the next message on, beat often enough for a listener with this limit.

        With a `watchdog`, the listener also gives up before that one's deadline, since the link may
        have failed by then, and so bring no word of it.
        """
        self._beat_seconds, self._watchdog = silence_seconds / BEATS_PER_SILENCE, watchdog

    def listen(self, silence_seconds: float, *, echo: bool = False) -> None:
        """Give up on the link once it has been silent for so long.

        With `echo`, nothing is sent while the other side's beats are overdue. If a link fails in
        only one direction, both sides then give up at about the same time.
        """
        self._silence_seconds = silence_seconds
        if echo:
            self._deaf_seconds = 2 * silence_seconds / BEATS_PER_SILENCE

    def join(self, seconds: float) -> None:
        """Block until the peer's files are closed, and all that it wrote has been sent."""
        self._thread.join(seconds)

    def _run(self) -> None:
        inward, outward = self._inward, self._outward
        try:
            while not (inward.sink.closed and outward.sink.closed):
                ready = self._wait()
                if Watchdog.now() > self._silent_at:
                    self.is_silent = not inward.source.closed
                    return
                self._receive(ready)
                self._send(ready)
        finally:
            if not inward.source.closed:
                self._on_end()
            inward.close()
            outward.close()

    def _wait(self) -> dict[IO[bytes], int]:
        inward, outward = self._inward, self._outward
        may_send = bool(outward.unsent) and not self._is_deaf
        wanted = {
            inward.source: select.POLLIN,
            inward.sink: select.POLLOUT if inward.unsent else 0,  # Errors are always reported.
            outward.sink: select.POLLOUT if may_send else 0,
        }
        if not outward.unsent:
            wanted[outward.source] = select.POLLIN
        files = {file.fileno(): file for file in wanted if not file.closed}
        poller = select.poll()
        for number, file in files.items():
            poller.register(number, wanted[file])
        seconds = min(self._beat_seconds / 2, 1)
        return {files[number]: events for number, events in poller.poll(seconds * 1000)}

    def _receive(self, ready: dict[IO[bytes], int]) -> None:
        flow = self._inward
        if flow.source in ready:
            if data := flow.read():
                self._heard_at = Watchdog.now()
                # A terminal's control codes in a login's banner are no beats.
                if self._silence_seconds < math.inf and (beats := data.translate(None, _NOT_BEATS)):
                    self._share = 1 - BEATS.index(beats[-1]) / _EIGHTHS
                self._on_heard(self._silent_at)
                flow.unsent += data.translate(None, BEATS)
            elif flow.source.closed:
                self._on_end()
        if flow.unsent and not flow.sink.closed:
            flow.write()
        _close_if_done(flow, ready)

    def _send(self, ready: dict[IO[bytes], int]) -> None:
        flow = self._outward
        if flow.source in ready and (data := flow.read()):
            # A link that is never idle must carry the watchdog's deadline too.
            flow.unsent += self._new_beat() + data if self._watchdog else data
        if not (flow.sink.closed or self._is_deaf):
            if not flow.unsent and Watchdog.now() > self.sent_at + self._beat_seconds / 2:
                flow.unsent += self._new_beat()
            if flow.unsent:
                self.sent_at = Watchdog.now()
                flow.write()
        _close_if_done(flow, ready)

    def _new_beat(self) -> bytes:
        left = self._watchdog.deadline - Watchdog.now() if self._watchdog else math.inf
        silence = self._beat_seconds * BEATS_PER_SILENCE
        eighths = int(min(max(left / silence, 0), 1) * _EIGHTHS)
        return bytes([BEATS[_EIGHTHS - eighths]])

    @property
    def _silent_at(self) -> float:
        return self._heard_at + self._silence_seconds * self._share

    @property
    def _is_deaf(self) -> bool:
        return Watchdog.now() > self._heard_at + self._deaf_seconds


def _close_if_done(flow: _Flow, ready: dict[IO[bytes], int]) -> None:
    is_deserted = ready.get(flow.sink, 0) & ~select.POLLOUT
    if is_deserted or (flow.source.closed and not flow.unsent):
        with suppress(OSError):
            flow.close()


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    source, sink = os.pipe()
    return keep_from_forks(open(source, "rb", 0)), keep_from_forks(open(sink, "wb", 0))
