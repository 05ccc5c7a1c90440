"""Turning the logs of a run's turns into AG-UI events. This has no I/O."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import msgspec

from harness_host.http._ag_ui import _events as ui
from harness_host.http._ag_ui._input import AgUiMessage
from harness_protocol import Media, events

Events = Iterator[ui.BaseEvent]
_Role = Literal["assistant", "reasoning"]

_OUR_ID = re.compile(r"([0-9a-f]+):(?:text|reasoning|call|caller|result)[0-9]*:")


def turn_of(message: AgUiMessage) -> str | None:
    """The id of the turn that a reply came from, if it has kept an id that we gave it."""
    ids = [message.id, *(call.id for call in message.tool_calls or ())]
    return next((match[1] for id in ids if (match := _OUR_ID.match(id))), None)


class Translator:
    """Sends a front end what it lacks of some turns, each of whose logs is fed from its start.

    No server remembers what a front end was sent. Instead an item's id follows from the log alone,
    so the request's `messages` show which items, and how much of each text, the front end has.
    `raw` is those messages as they came, with the fields that we do not know.
    """

    def __init__(self, messages: Sequence[AgUiMessage], raw: Sequence[dict[str, Any]]) -> None:
        self._texts = {message.id: message.text for message in messages}
        self._arguments = {
            call.id: call.function.arguments for each in messages for call in each.tool_calls or ()
        }
        self._results = {message.tool_call_id for message in messages if turn_of(message)}
        # CopilotKit adds the answer to an approval as a tool message, and shows that as the result.
        self._stand_ins = {m.tool_call_id: m.id for m in messages if not turn_of(m)}
        # A client keeps its reasoning and its activities if a snapshot has none of them.
        self._history = {m["id"]: m for m in raw if m["role"] not in ("reasoning", "activity")}
        self._open: tuple[_Role, str] | None = None
        self.begin("")

    def begin(self, turn_id: str, resumed: Collection[str] = ()) -> None:
        """Go on to a turn. All up to the last of the `resumed` requests was sent by earlier runs.

        That holds even for a front end that gives messages ids of its own.
        """
        self._turn_id, self._resumed = turn_id, set(resumed)
        self._history_before = dict(self._history)
        self._ends: Counter[tuple[str, str]] = Counter()
        self._drafts: dict[str, str] = {}
        self._answer: tuple[str, str] | None = None  # Its item's id, and its message's.
        self._thought: str | None = None

    @property
    def is_catching_up(self) -> bool:
        return bool(self._resumed)

    def feed(self, event: events.AnyEvent) -> list[ui.BaseEvent]:
        translated = list(self._translate(event))
        if not self.is_catching_up:
            return translated
        if isinstance(event, events.ApprovalRequested | events.InputRequested):
            self._resumed.discard(event.id)
        if not self.is_catching_up:
            self._open, self._history = None, self._history_before
        return []

    def close(self) -> Events:
        """End the open message, as a run must before it finishes."""
        was_open, self._open = self._open, None
        match was_open:
            case _ if self.is_catching_up:
                pass
            case "assistant", id:
                yield ui.TextMessageEndEvent(id)
            case "reasoning", id:
                yield ui.ReasoningMessageEndEvent(id)
                yield ui.ReasoningEndEvent(id)

    def call_id(self, item_id: str | None) -> str | None:
        """The `toolCallId` of a call that has started and not finished."""
        id = None if item_id is None else self._id("call", item_id)
        return id if id in self._arguments else None

    def _id(self, kind: str, item_id: str) -> str:
        # A runtime may use an id again, in another turn or in another attempt of this one.
        return f"{self._turn_id}:{kind}{self._ends[kind, item_id] or ''}:{item_id}"

    def _end_item(self, kind: str, item_id: str) -> str:
        id = self._id(kind, item_id)
        self._ends[kind, item_id] += 1
        return id

    def _translate(self, event: events.AnyEvent) -> Events:
        if self._thought is not None and isinstance(event, events.Message | events.ToolStarted):
            self._end_item("reasoning", self._thought)  # Reasoning has no end of its own.
            self._thought = None
        match event:
            case events.TextDelta():
                yield from self._delta("assistant", self._id("text", event.item_id), event.text)
            case events.ReasoningDelta():
                self._thought = event.item_id
                yield from self._delta(
                    "reasoning", self._id("reasoning", event.item_id), event.text
                )
            case events.Message():
                yield from self._message(event)
            case events.MessageDiscarded():
                yield from self._discard(event.item_id)
            case events.ToolStarted():
                yield from self._tool_started(event)
            case events.ToolFinished():
                yield from self._tool_finished(event)
            case events.ToolOutput():
                if (id := self._id("call", event.item_id)) not in self._results:
                    for piece in _pieces(event.text):
                        yield ui.CustomEvent(event.type, {"toolCallId": id, "text": piece})
            case events.PlanUpdated():
                plan = {"steps": [step.to_dict() for step in event.steps], "text": event.text}
                yield ui.ActivitySnapshotEvent(f"{self._turn_id}:plan", "plan", plan)
            case events.Notice() | events.Compaction() | events.ApprovalDecided():
                yield ui.custom(event)
            case events.TurnEnded():
                yield from self.close()

    def _delta(self, role: _Role, id: str, text: str) -> Events:
        self._drafts[id] = self._drafts.get(id, "") + text
        yield from self._extend(role, id, self._drafts[id])

    def _extend(self, role: _Role, id: str, text: str) -> Events:
        """Send what `text` adds to a message, if that is all that the front end lacks."""
        had = self._texts.get(id, "")
        if len(text) <= len(had) or not text.startswith(had):
            return
        self._texts[id] = text
        if self._open != (role, id):
            yield from self.close()
            self._open = role, id
            if role == "assistant":
                yield ui.TextMessageStartEvent(id, role)
            else:
                yield ui.ReasoningStartEvent(id)
                yield ui.ReasoningMessageStartEvent(id, role)
        if role == "assistant":
            self._keep_text(id, text)
        kind = (
            ui.TextMessageContentEvent if role == "assistant" else ui.ReasoningMessageContentEvent
        )
        for piece in _pieces(text[len(had) :]):
            yield kind(id, piece)

    def _keep_text(self, id: str, text: str) -> None:
        self._history[id] = {
            **self._history.get(id, {"id": id, "role": "assistant"}),
            "content": text,
        }

    def _message(self, message: events.Message) -> Events:
        id = self._end_item("text", message.item_id)
        self._drafts.pop(id, None)
        if message.phase == "final":
            self._answer = message.item_id, id
        yield from self._extend("assistant", id, message.text)
        if self._open == ("assistant", id):
            yield from self.close()
        if self._texts.get(id, "") != message.text:  # Its deltas were not the start of it.
            self._texts[id] = message.text
            self._keep_text(id, message.text)
            yield self._snapshot(id)

    def _discard(self, item_id: str) -> Events:
        ids = [self._end_item("text", item_id)]
        self._drafts.pop(ids[0], None)
        if self._answer and self._answer[0] == item_id:  # A parked turn takes back a whole answer.
            ids.append(self._answer[1])
            self._answer = None
        for id in ids:
            if self._open == ("assistant", id):
                yield from self.close()
            if self._texts.pop(id, None) is not None:
                self._history.pop(id, None)
                yield self._snapshot(id)

    def _snapshot(self, changed: str) -> ui.BaseEvent:
        """AG-UI has no other way to take text back than to send the whole history."""
        snapshot = ui.MessagesSnapshotEvent(list(self._history.values()))
        if ui.fits(snapshot):
            return snapshot
        return ui.notice(f"message {changed} is out of date, but the history is too big to replace")

    def _tool_started(self, call: events.ToolStarted) -> Events:
        id, arguments = self._id("call", call.item_id), msgspec.json.encode(call.arguments).decode()
        # A front end that was cut off has only the start. Any other may have reformatted them.
        had = self._arguments.get(id)
        if had is not None and (had == arguments or not arguments.startswith(had)):
            return
        self._arguments[id], parent = arguments, self._id("caller", call.item_id)
        metadata = _given(title=call.title or None, subagent=call.subagent)
        function = {"name": call.name, "arguments": arguments}
        calls = [{"id": id, "type": "function", "function": function, "metadata": metadata}]
        self._history[parent] = {"id": parent, "role": "assistant", "toolCalls": calls}
        yield from self.close()
        yield ui.ToolCallStartEvent(id, call.name, parent, metadata)
        for piece in _pieces(arguments):
            yield ui.ToolCallArgsEvent(id, piece)
        yield ui.ToolCallEndEvent(id)

    def _tool_finished(self, end: events.ToolFinished) -> Events:
        call, _, id = (self._end_item(kind, end.item_id) for kind in ("call", "caller", "result"))
        if call in self._results:
            return
        self._results.add(call)
        if (stand_in := self._stand_ins.get(call)) and self._history.pop(stand_in, None):
            yield self._snapshot(stand_in)
        content, metadata = _content_of(end), _given(status=end.status, exitCode=end.exit_code)
        message = {"id": id, "role": "tool", "toolCallId": call, "content": content}
        self._history[id] = {**message, "metadata": metadata}
        yield ui.ToolCallResultEvent(id, call, content, "tool", metadata)


def _content_of(end: events.ToolFinished) -> str | list[dict[str, Any]]:
    text = end.output or ("" if end.status == "completed" else f"({end.status})")
    if len(text) > ui.MOST_CHARACTERS:
        text = f"{text[: ui.MOST_CHARACTERS]}\n(The rest is in the turn's log.)"
    if not end.media:
        return text
    parts = [{"type": "text", "text": text}, *map(_part_of, end.media)]
    return (
        parts if ui.fits(parts) else f"{text}\n(Its media are too big, and are in the turn's log.)"
    )


def _part_of(media: Media) -> dict[str, Any]:
    kind = media.mime_type.partition("/")[0]
    return _given(
        type=kind if kind in ("image", "audio", "video") else "document",
        source={"type": "data", "value": media.base64, "mimeType": media.mime_type},
        metadata=media.name and {"filename": media.name},
    )


def _given(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _pieces(text: str) -> Iterator[str]:
    return (text[at : at + ui.MOST_CHARACTERS] for at in range(0, len(text), ui.MOST_CHARACTERS))
