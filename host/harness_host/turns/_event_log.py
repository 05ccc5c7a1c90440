"""A turn's events, on their way to the store and to the turn's stream."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

import anyio
from msgspec import Struct
from msgspec.structs import replace

from harness_host.tools._plain import plain_record
from harness_host.turns._masking import masked
from harness_host.turns._stream import Delta, Stream
from harness_protocol import Secrets, TurnResult, plain_json
from harness_protocol.events import (
    AnyEvent,
    ApprovalDecided,
    InputRequested,
    Message,
    MessageDiscarded,
    Native,
    Notice,
    ReasoningDelta,
    TextDelta,
    ToolFinished,
    ToolOutput,
    ToolStarted,
    TurnEnded,
    TurnStarted,
)

# Past this many characters in memory, the log leaves out deltas and `Native` events. A turn that is
# stored gets there only while its store takes no writes.
MOST_UNWRITTEN = 32 << 20
MOST_OF_A_ONE_OFF = 4 << 20
_EVENT_CHARACTERS = 256  # The least that an event counts for.
_MOST_RAW = 4096

_UNCHECKED = frozenset((Notice, Native, ApprovalDecided, InputRequested))  # By any earlier step.
_QUOTING_ERRORS = frozenset((Notice, ApprovalDecided))  # An error may quote a key.

_Item = tuple[type[Delta], str]

log = logging.getLogger("harness_host")


class _Run(Struct, gc=False):
    """Deltas of one item that came in a row. Nearly every delta only adds its text to one."""

    kind: type[Delta] | None
    item_id: str
    texts: list[str]


_NO_RUN = _Run(None, "", [])


class EventLog:
    """Numbers a turn's events, and holds them until they are stored. Adding one never waits.

    The log has deltas merged and secrets masked. `written` is the sequence number of the last event
    that it has let go of. The `stream`, if there is one, gets each event at once and as it is.

    `on_event` is called when there is something new to store. The ends of the tool calls in
    `withheld` are left out, because the turn is being parked and they will end later.
    """

    def __init__(self, secrets: Secrets, stream: Stream | None, *, is_stored: bool) -> None:
        self._secrets, self.stream = secrets, stream
        self._room = MOST_UNWRITTEN if is_stored else MOST_OF_A_ONE_OFF if stream else 0
        self.on_event: Callable[[], None] = self._announce
        self.withheld: set[str] = set()
        self.written = 0
        self.has_started = self.has_ended = False
        self._raw: list[AnyEvent | _Run] = []
        self._run = _NO_RUN  # The last of the raw events, if that is a run.
        self._unwritten: list[AnyEvent] = []
        self._characters = 0
        self._tails: dict[_Item, str] = {}
        self._subagents: dict[str, str] = {}  # By the id of a tool call.
        self._changed: anyio.Event | None = None

    @property
    def shows_messages(self) -> bool:
        return self.stream is not None and self.stream.shows_messages

    def start(self, event: TurnStarted) -> None:
        """Add the first event, unless it has been added."""
        if not self.has_started:
            self.has_started = True
            self.put(event)

    def put_delta(self, delta: Delta, /) -> None:
        if self.stream is not None:
            self.stream.put_delta(delta)
        run = self._run
        if delta.item_id == run.item_id and type(delta) is run.kind and len(run.texts) < _MOST_RAW:
            run.texts.append(delta.text)
        else:
            self._start_run(type(delta), delta.item_id, [delta.text])

    def put_texts(self, item_id: str, texts: Sequence[str]) -> None:
        """Like `put_delta` with a `TextDelta` for each text."""
        if self.stream is not None:
            self.stream.put_texts(item_id, texts)
        run = self._run
        if item_id == run.item_id and run.kind is TextDelta and len(run.texts) < _MOST_RAW:
            run.texts += texts
        else:
            self._start_run(TextDelta, item_id, list(texts))

    def put(self, event: AnyEvent, /) -> None:
        if not self._room or (type(event) is ToolFinished and event.item_id in self.withheld):
            return
        if type(event) in _UNCHECKED:
            event = plain_record(event)
        self._add_raw(event)
        self.show(event)

    def keep(self, event: AnyEvent) -> None:
        """Add an event to the log alone."""
        self._add_raw(event)

    def show(self, event: AnyEvent) -> None:
        """Add an event to the stream alone."""
        if self.stream is not None:
            is_masked = type(event) in _QUOTING_ERRORS
            self.stream.put(masked(event, self._secrets) if is_masked else event)

    def warn(self, message: str) -> None:
        """Add a notice. It is logged as well, since most turns have no reader."""
        log.warning("%s", self._secrets.redact(message))
        self.put(Notice(message))

    def unwritten(self, *, is_final: bool = False) -> list[AnyEvent]:
        """The events after `written`. With `is_final`, no text is held back for a later delta."""
        self._seal()
        if is_final:
            self._release(lambda item: True)
        return list(self._unwritten)

    def mark_written(self, count: int) -> None:
        if count:
            del self._unwritten[:count]
            self.written, self._characters = self.written + count, 0
            self._announce()

    def last_event(self, result: TurnResult) -> TurnEnded:
        """The turn's end, as the log has it."""
        if result.output is not None:
            data = TurnResult(status=result.status, output=result.output)
            result = replace(result, output=_as_json(data))
        return masked(TurnEnded(result), self._secrets)

    def end(self, result: TurnResult, last_event: TurnEnded | None) -> None:
        """Add the last event. If `last_event` is None, the log's form of it is made now."""
        if self._room:
            self._unwritten = [
                *self.unwritten(is_final=True),
                last_event or self.last_event(result),
            ]
        self.has_ended = True
        if self.stream is not None:
            self.stream.end(result)
        self._announce()

    async def wait_change(self) -> None:
        """Wait until events are written, or in a turn that is not stored, until there are more."""
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _announce(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def _start_run(self, kind: type[Delta], item_id: str, texts: list[str]) -> None:
        if len(self._run.texts) >= _MOST_RAW:
            self._seal()
        self._add_raw(run := _Run(kind, item_id, texts))
        self._run = run

    def _add_raw(self, raw: AnyEvent | _Run) -> None:
        if len(self._raw) >= _MOST_RAW:
            self._seal()
        self._run = _NO_RUN
        self._raw.append(raw)
        if len(self._raw) == 1:
            self.on_event()

    def _seal(self) -> None:
        """Merge and mask the raw events, which fixes their sequence numbers."""
        raw, self._raw, self._run = self._raw, [], _NO_RUN
        texts: dict[_Item, list[str]] = defaultdict(list)
        for each in raw if self._room else ():
            if isinstance(each, _Run):
                assert each.kind is not None
                texts[each.kind, each.item_id] += each.texts
                continue
            if texts:
                self._add_deltas(texts)
                texts.clear()
            self._add(each)
        self._add_deltas(texts)

    def _add_deltas(self, texts: dict[_Item, list[str]]) -> None:
        for (kind, item_id), parts in texts.items():
            if self._characters > self._room:
                return
            text = self._secrets.redact("".join([self._tails.pop((kind, item_id), ""), *parts]))
            # What may be the start of a secret waits for the item's next delta.
            if (whole := len(text) - self._secrets.unfinished(text)) < len(text):
                text, self._tails[kind, item_id] = text[:whole], text[whole:]
            if text:
                self._characters += max(len(text), _EVENT_CHARACTERS)
                self._add_delta(kind, item_id, text)

    def _add_delta(self, kind: type[Delta], item_id: str, text: str) -> None:
        subagent = self._subagents.get(item_id) if kind is ToolOutput else None
        self._unwritten.append(
            ToolOutput(item_id, text, subagent) if subagent else kind(item_id, text)
        )

    def _add(self, event: AnyEvent) -> None:
        if type(event) is ToolStarted and event.subagent:
            self._subagents[event.item_id] = event.subagent
        if self._tails and isinstance(
            event, Message | MessageDiscarded | ToolStarted | ToolFinished
        ):
            # Reasoning has no end of its own. It is over when the model speaks or calls a tool.
            ends_reasoning = isinstance(event, Message | ToolStarted)
            self._release(
                lambda item: (
                    ends_reasoning if item[0] is ReasoningDelta else item[1] == event.item_id
                )
            )
        if not (type(event) is Native and self._characters > self._room):
            self._characters += _EVENT_CHARACTERS
            self._unwritten.append(masked(event, self._secrets))

    def _release(self, is_over: Callable[[_Item], bool]) -> None:
        for kind, item_id in list(filter(is_over, self._tails)):
            self._add_delta(kind, item_id, self._tails.pop((kind, item_id)))


def _as_json(result: TurnResult) -> object:
    try:
        return result.to_dict()["output"]
    except Exception:  # The output's type is the user's, with whatever serializer it has.
        return plain_json(result.output)
