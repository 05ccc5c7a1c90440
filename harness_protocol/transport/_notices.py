"""Warnings about a child process, as `Notice` events of the attempts that run on it."""

from collections.abc import Callable, Collection

from msgspec import Struct

from harness_protocol._kit.secrets import Secrets
from harness_protocol.events import Notice

_QUOTED_CHARACTERS = 200


class Notices(Struct):
    """Emits the notices of one attempt, each only once, however often its cause repeats."""

    emit: Callable[[Notice], None]
    _given: set[object] = set()

    def give(self, notice: Notice, *, topic: str | None = None) -> None:
        """Emit the notice, unless an equal one, or one on the same `topic`, was given before."""
        if (key := topic or notice) not in self._given:
            self._given.add(key)
            self.emit(notice)


class ChildWarnings:
    """Warnings that concern a whole child, such as noise: output that is not a message.

    They go to the attempts that `running` lists. If there is none, the latest warning is kept as
    `pending`, and the adapter calls `deliver` when its next attempt starts. An attempt hears of the
    first line of noise only, or with `each_line` of each different line.
    """

    def __init__(
        self,
        program: str,
        secrets: Secrets,
        running: Callable[[], Collection[Notices]],
        *,
        each_line: bool = False,
    ) -> None:
        self._program, self._secrets, self._running = program, secrets, running
        self._noise_topic = None if each_line else "noise"
        self.pending: tuple[str, str | None] | None = None

    def warn(self, message: str, *, topic: str | None = None) -> None:
        running = self._running()
        if not running and not (self.pending and topic and self.pending[1] == topic):
            self.pending = message, topic
        for notices in running:
            notices.give(Notice(message), topic=topic)

    def on_noise(self, line: bytes) -> None:
        message = f"skipped output of {self._program} that is not a message"
        # With several attempts running, the line is not quoted, since it may be about another
        # session.
        if len(self._running()) <= 1:
            text = self._secrets.redact(line.decode(errors="replace"))
            message += f": {text[:_QUOTED_CHARACTERS]!r}"
        self.warn(message, topic=self._noise_topic)

    def deliver(self) -> None:
        """Give the pending warning, if there is one, to the attempts that are running now."""
        if self.pending:
            (message, topic), self.pending = self.pending, None
            self.warn(message, topic=topic)
