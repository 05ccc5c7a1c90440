"""One attempt, as the child that runs it sees it."""

import anyio
from msgspec import Raw

from harness_claude._gate import Gate
from harness_claude._translate import Translator
from harness_protocol import Attempt, HostLink, events


class Turn:
    """`begun` is set once the prompt is sent or never will be, and `done` when it is over."""

    def __init__(self, attempt: Attempt, host: HostLink, *, compacts: bool) -> None:
        self.attempt, self.host, self.compacts = attempt, host, compacts
        self.translator = Translator(host.emit, attempt.route.model, attempt.denied_tools)
        self.gate = Gate(attempt, host, self.translator)
        self.begun, self.done = anyio.Event(), anyio.Event()
        self._warned: set[str] = set()

    def feed(self, kind: str, frame: Raw) -> None:
        self.translator.feed(kind, frame)
        if self.translator.result is not None:
            self.done.set()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.host.emit(events.Notice(message))
