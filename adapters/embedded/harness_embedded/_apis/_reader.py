"""`Reader`, which gathers a reply from its stream, and gets past the flaws in it."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar, cast

import msgspec

from harness_embedded._conversation import Assistant, Part, Text
from harness_protocol import TokenUsage, events
from harness_protocol.errors import ModelError, OverloadedError

Json = dict[str, Any]
Emit = Callable[[events.HarnessEvent], None]
Stop = Literal["done", "cut off", "paused", "refused", "off schema"]
Wire = TypeVar("Wire")
Added = TypeVar("Added", bound=Part)

_MOST_BAD_FIELDS = 16
_STEP = re.compile(r"\.(\w+)|\[(\d+)]")
_FIELDS_OF_A_CALL = {"tool_calls", "partial_json", "content_block", "item"}
_TEXT_OF_A_CALL = re.compile(
    r'"tool_calls": *\[ *\{|partial_json|"type": *"(tool_use|function_call)"'
)


class Reader(ABC):
    """Gathers one reply from its stream, and emits the deltas.

    `stop` stays None until the reply is whole, and `stop_detail` may explain it. `is_over` says
    that nothing more will come. `flaw` describes the first thing that could not be read, and was
    skipped. `should_retry` is the provider's advice for the case that the reply fails.

    A subclass decodes each event with `decoder`, into a type whose fields all have defaults.
    `known` holds the prefixes of the events' types. Any other event is passed on as `Native`.
    """

    decoder: ClassVar[msgspec.json.Decoder[Any]]
    known: ClassVar[tuple[str, ...]] = ("",)

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.id = uuid.uuid4().hex[:12]
        self._texts: dict[object, tuple[Text, list[str]]] = {}
        self._may_have_surrogates = False
        self._half_pairs: dict[str, str] = {}
        self.reply = Assistant()
        self.usage = TokenUsage()
        self.stop: Stop | None = None
        self.stop_detail = ""
        self.is_over = self.has_reasoned = False
        self.first_chunk: tuple[float, str] | None = None  # When it came, and its text.
        self.flaw: str | None = None
        self.answered_by: str | None = None
        self.should_retry: bool | None = None

    def feed(self, data: str) -> None:
        """Take one event. Raises a `ModelError` if it reports one, or garbles a tool call."""
        try:
            event = self.decoder.decode(data)
        except (ValueError, msgspec.DecodeError, RecursionError):
            event = None
        try:
            if event is None or not self._is_known(event.type):
                event = self._read_loosely(data)
            if event is not None:
                self._take(event)
        except RecursionError:
            self._skip("an event nests too deeply", bool(_TEXT_OF_A_CALL.search(data)))

    def finish(self) -> None:
        """Complete `reply` at the end of the stream. Raises `ModelError` if it was all junk."""
        for text, pieces in self._texts.values():
            text.text = text.text or "".join(pieces)
        calls = self.reply.calls
        if self.flaw and not (self.reply.texts or calls):
            raise ModelError(f"the provider's stream is malformed ({self.flaw}); check its api")
        for call in calls:
            call.name = call.name or "unnamed"
        if self.stop == "cut off" and calls and not calls[-1].text:
            calls[-1].text = "{"  # Its arguments were cut off, so it must not run with none.
        for part in self.reply.parts if self._may_have_surrogates else ():
            vars(part).update({name: _mended(value) for name, value in vars(part).items()})

    def discard(self) -> None:
        """Withdraw the text that was streamed."""
        while self._texts:
            self._emit(events.MessageDiscarded(self._texts.popitem()[1][0].id))

    @abstractmethod
    def _take(self, event: Any) -> None: ...

    def _done(self) -> None:  # noqa: B027
        """The stream said `[DONE]`, which only Chat Completions gives a meaning."""

    def _is_known(self, kind: object) -> bool:
        return not kind or not isinstance(kind, str) or kind.startswith(self.known)

    def _read_loosely(self, data: str) -> Any:
        if data.strip() == "[DONE]":
            return self._done()
        try:
            # Unlike msgspec, this takes half a surrogate pair, a raw control character and NaN.
            whole = json.loads(data, strict=False)
        except ValueError:
            whole = None
        if not isinstance(whole, dict):
            return self._skip("an event is not a JSON object", bool(_TEXT_OF_A_CALL.search(data)))
        if not self._is_known(kind := whole.get("type", "")):
            return self._emit(events.Native(kind, whole))
        self._may_have_surrogates = True
        return self._convert(whole, cast("type[Any]", self.decoder.type))

    def _convert(self, fields: Json, kind: type[Wire], *, is_call: bool = False) -> Wire:
        """Give loose data its type. A field of the wrong type is taken out, and the rest counts."""
        for _ in range(_MOST_BAD_FIELDS):
            try:
                return msgspec.convert(fields, kind, strict=False)
            except UnicodeError:  # The name of a field is not valid Unicode.
                fields = _mended(fields)
            except msgspec.ValidationError as error:
                where = str(error).rpartition("`$")[2]
                if not (path := [name or int(index) for name, index in _STEP.findall(where)]):
                    break
                if _take_out(fields, path) is not None:
                    self._skip(str(error), is_call or not _FIELDS_OF_A_CALL.isdisjoint(path))
        self._skip("an event has the wrong shape", is_call or bool(self.reply.calls))
        return kind()

    def _skip(self, flaw: str, is_of_a_call: bool) -> None:
        if is_of_a_call:  # What is left of its arguments could be valid, and mean something else.
            raise OverloadedError(f"a tool call arrived garbled ({flaw}); try again")
        self.flaw = self.flaw or flaw

    def _add(self, part: Added) -> Added:
        self.reply.parts.append(part)
        return part

    def _text(self, key: object) -> Text:
        if key not in self._texts:
            self._texts[key] = self._add(Text(id=f"message-{self.id}-{len(self._texts)}")), []
        return self._texts[key][0]

    def _say(self, key: object, piece: str | None) -> None:
        if piece:
            item_id = self._text(key).id
            self._texts[key][1].append(piece)
            if piece := self._whole_characters(item_id, piece):
                self._emit(events.TextDelta(item_id, piece))

    def _think(self, piece: str | None) -> None:
        if piece and (piece := self._whole_characters(item_id := f"reasoning-{self.id}", piece)):
            self.has_reasoned = self.has_reasoned or not piece.isspace()
            self._emit(events.ReasoningDelta(item_id, piece))

    def _whole_characters(self, item_id: str, piece: str) -> str:
        """A server written in JavaScript can cut an emoji in two. Its first half has to wait."""
        if not self._may_have_surrogates:
            return piece
        piece = self._half_pairs.pop(item_id, "") + piece
        if "\ud800" <= piece[-1] <= "\udbff":
            piece, self._half_pairs[item_id] = piece[:-1], piece[-1]
        return _mended(piece)


def token_usage(
    input: int | None, output: int | None, cached: int | None, reasoning: int | None
) -> TokenUsage:
    total = None if input is None or output is None else input + output
    return TokenUsage(input, output, cached, reasoning, total)


def as_json_text(arguments: object) -> str:
    """A call's arguments, which some servers send as an object."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments) if arguments else ""


def _take_out(data: Any, path: list[str | int]) -> object:
    for step in path[:-1]:
        data = data[step]
    return data.pop(path[-1])


def _mended(value: Wire) -> Wire:
    """Text or an object, with surrogate pairs joined, and U+FFFD for each one that is alone."""
    if not isinstance(value, str | dict):
        return value
    units = json.dumps(value, ensure_ascii=False).encode("utf-16-le", "surrogatepass")
    mended: Wire = json.loads(units.decode("utf-16-le", "replace"))
    return mended
