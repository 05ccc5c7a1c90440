"""The base classes of the model APIs: `Api` builds a request, and `Reader` reads the reply."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from harness_embedded._conversation import Assistant, Call, Message
from harness_protocol import Route, Thinking, TokenUsage, ToolSpec, events
from harness_protocol.errors import ModelError

Json = dict[str, Any]
Emit = Callable[[events.HarnessEvent], None]
Wire = TypeVar("Wire")

_NOT_PARAMS = ("model", "stream", "input", "messages")


class _Head(msgspec.Struct):
    type: str = ""


_HEAD, _WHOLE = msgspec.json.Decoder(_Head), msgspec.json.Decoder(Json)


@dataclass(frozen=True, kw_only=True)
class Request:
    """One request to a model, in a form that is the same for every API."""

    route: Route
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    thinking: Thinking | None = None
    output_schema: Json | None = None


@dataclass
class Text:
    """One assistant message of a reply."""

    item_id: str
    pieces: list[str] = field(default_factory=list)
    is_commentary: bool = False

    def __str__(self) -> str:
        return "".join(self.pieces)


class Reader(ABC):
    """Gathers one reply from its stream, and emits the deltas.

    `stop` stays None until the reply is whole. `is_over` says that nothing more will come.
    """

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._id = uuid.uuid4().hex[:12]
        self.texts: dict[object, Text] = {}
        self.calls: list[Call] = []
        self.thoughts: list[Json] = []
        self.usage = TokenUsage()
        self.stop: Literal["done", "length", "refused"] | None = None
        self.is_over = False
        self.answered_by: str | None = None

    @abstractmethod
    def feed(self, data: str) -> None:
        """Take one event. Raises a `ModelError` if it reports one, or is malformed."""

    def reply(self) -> Assistant:
        for call in self.calls:
            call.id, call.name = call.id or uuid.uuid4().hex[:9], call.name or "unnamed"
        if self.stop == "length" and self.calls and not self.calls[-1].text:
            self.calls[-1].text = "{"  # Its arguments were cut off, so it must not run with none.
        text = "\n\n".join(filter(None, map(str, self.texts.values())))
        return Assistant(text, self.calls, thoughts=self.thoughts)

    def _passed_on(self, data: str, known: tuple[str, ...]) -> bool:
        """Emit an event of an unknown type as `Native`, and return whether it was one.

        `known` holds the prefixes of the known types. Any other event may have any shape, so the
        caller must not decode it.
        """
        if not (kind := decode(_HEAD, data).type) or kind.startswith(known):
            return False
        self._emit(events.Native(kind, decode(_WHOLE, data)))
        return True

    def _text(self, key: object) -> Text:
        if key not in self.texts:
            self.texts[key] = Text(f"message-{self._id}-{len(self.texts)}")
        return self.texts[key]

    def _say(self, key: object, piece: str | None) -> None:
        if piece:
            text = self._text(key)
            text.pieces.append(piece)
            self._emit(events.TextDelta(text.item_id, piece))

    def _think(self, piece: str | None) -> None:
        if piece:
            self._emit(events.ReasoningDelta(f"reasoning-{self._id}", piece))


class Api(ABC):
    """One model API: where to send a request, how to build its body, and how to read the reply.

    `sdk` names the vendor's package that sends the request. `max_tokens` is the API's name for the
    output limit. `key_header`, if set, names a header that must carry the API key.
    """

    sdk: ClassVar[str]
    path: ClassVar[str]
    reader: ClassVar[type[Reader]]
    max_tokens: ClassVar[str] = "max_tokens"
    key_header: ClassVar[str | None] = None

    def root(self, base_url: str) -> str:
        """The URL that `path` is under."""
        return base_url.rstrip("/")

    def body(self, request: Request) -> Json:
        """The request's JSON body, with the route's params on top. A null param removes a field."""
        body = {"model": request.route.model, "stream": True, **self._body(request)}
        spellings = {"maxTokens": self.max_tokens, "topP": "top_p"}
        for name, value in request.route.params.items():
            if isinstance(value, dict) and isinstance(body.get(name), dict):
                body[name] = body[name] | value
            elif name not in _NOT_PARAMS:
                body[spellings.get(name, name)] = value
        return {name: value for name, value in body.items() if value is not None}

    @abstractmethod
    def _body(self, request: Request) -> Json: ...


def decode(decoder: msgspec.json.Decoder[Wire], data: str) -> Wire:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"the provider's stream is malformed ({error}); check its api") from None


def effort(thinking: Thinking | None) -> str | None:
    """A thinking level in OpenAI's words."""
    return "none" if thinking == "off" else thinking


def token_usage(
    input: int | None, output: int | None, cached: int | None, reasoning: int | None
) -> TokenUsage:
    total = None if input is None or output is None else input + output
    return TokenUsage(input, output, cached, reasoning, total)
