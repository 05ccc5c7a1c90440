"""Plays the steps of one reply in the dialect of the request."""

import threading
from collections.abc import Sequence
from itertools import takewhile

from harness_host.testing._dialects import DIALECTS, Events
from harness_host.testing._request import ModelRequest
from harness_host.testing._tools import resolve
from harness_protocol import script
from harness_protocol.script import Step

_SILENT = (script.Wait, script.Pause, script.Usage, script.Reroute)


class Reply:
    """One reply of the scripted model, which turns its steps into the events of the request's API.

    Iterating over `events` blocks at the script's gates and pauses. Setting `closing` ends those
    waits.
    """

    def __init__(
        self, steps: Sequence[Step], request: ModelRequest, closing: threading.Event
    ) -> None:
        self._steps, self._request, self._closing = steps, request, closing
        self._lead = list(takewhile(lambda step: isinstance(step, _SILENT), steps))
        self._begun: str | None = None
        self.model = next((s.model for s in steps if isinstance(s, script.Reroute)), request.model)
        usage = next((step for step in steps if isinstance(step, script.Usage)), script.Usage())
        self.dialect = DIALECTS[request.api](self.model, usage)
        self.is_cut = isinstance(steps[-1], script.Cut)

    @property
    def refusal(self) -> script.Fail | None:
        """The failure, if it is to be an HTTP status and not a stream event."""
        last = self._steps[-1]
        if not isinstance(last, script.Fail):
            return None
        in_stream = last.in_stream or len(self._steps) > len(self._lead) + 1
        return None if in_stream and self._request.streams else last

    def events(self) -> Events:
        yield from self.dialect.start()
        for index, step in enumerate(self._steps):
            match step:
                case script.Wait(gate):
                    gate.hold(self._closing)
                case script.Pause(seconds):
                    self._closing.wait(seconds)
                case script.Text():
                    yield from self._text(step, self._steps[index:])
                case script.ToolUse() | script.Together():
                    yield from self._end_message()
                    uses = step.uses if isinstance(step, script.Together) else [step]
                    for call in resolve(uses, self._request):
                        yield from self.dialect.call(call)
                case script.Fail():
                    yield self.dialect.stream_error(step)
                    return
                case script.Cut():
                    return
        yield from self._end_message()
        yield from self.dialect.finish()

    def _text(self, step: script.Text, ahead: Sequence[Step]) -> Events:
        thinking = isinstance(step, script.Think)
        if thinking:
            yield from self._end_message()
        if self._begun is None:
            phase = next((s.phase for s in ahead if isinstance(s, script.Say)), None)
            yield from self.dialect.begin(thinking, phase)
        # Only the Responses API repeats a message whole, so only it can do without deltas.
        whole = [] if self._request.api == "openai-responses" else [step.text]
        for piece in step.pieces() or whole:
            self._closing.wait(step.pace)
            yield from self.dialect.delta(thinking, piece)
        if thinking:
            yield from self.dialect.end(True, step.text)
            return
        self._begun = (self._begun or "") + step.text
        if isinstance(step, script.Say):
            yield from self._end_message()

    def _end_message(self) -> Events:
        if self._begun is not None:
            yield from self.dialect.end(False, self._begun)
            self._begun = None
