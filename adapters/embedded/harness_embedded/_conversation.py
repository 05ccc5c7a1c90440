"""A conversation as messages, in a form that belongs to no one API."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from harness_protocol import (
    MAX_NESTING,
    Entry,
    Media,
    ToolResult,
    estimate_tokens,
    is_too_deep,
)

_VISIBLE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF = "application/pdf"


@dataclass
class Call:
    """A tool call as the model wrote it. `extra` is what the provider wants back with it."""

    id: str
    name: str
    text: str = ""
    extra: dict[str, Any] = field(default_factory=dict)
    result: ToolResult = field(default_factory=ToolResult)

    def parse(self) -> dict[str, Any]:
        """The arguments. Raises `ValueError` unless they are a JSON object within the limits."""
        with suppress(RecursionError):
            try:
                arguments = msgspec.json.decode(self.text.strip() or "{}", type=dict | None) or {}
            except msgspec.DecodeError as error:
                raise ValueError(f"The arguments must be a JSON object: {error}") from None
            if not is_too_deep(arguments):
                return arguments
        raise ValueError(f"The arguments nest more than {MAX_NESTING} levels deep.")

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments for replay. Servers refuse a history that holds broken ones."""
        try:
            return self.parse()
        except ValueError:
            return {}

    @property
    def arguments_json(self) -> str:
        return msgspec.json.encode(self.arguments).decode()


@dataclass
class Text:
    """One message of a reply. `phase` is the provider's own label for it."""

    text: str = ""
    phase: str | None = None
    id: str = ""


@dataclass
class Thought:
    """Reasoning, in the form in which the provider wants it back."""

    data: dict[str, Any]


@dataclass
class Opaque:
    """Any other part of a reply, such as the use of a tool that the provider runs itself."""

    data: dict[str, Any]


Part = Text | Call | Thought | Opaque


@dataclass
class User:
    text: str
    media: tuple[Media, ...] = ()


@dataclass
class Assistant:
    """A reply. Providers want its parts back in the order in which they came."""

    parts: list[Part] = field(default_factory=list)

    @property
    def texts(self) -> list[Text]:
        return [part for part in self.parts if isinstance(part, Text) and part.text]

    @property
    def text(self) -> str:
        return "\n\n".join(part.text for part in self.texts)

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, Call)]

    @property
    def thoughts(self) -> list[Thought]:
        return [part for part in self.parts if isinstance(part, Thought)]


Message = User | Assistant


def replies(messages: Sequence[Message]) -> list[Assistant]:
    return [message for message in messages if isinstance(message, Assistant)]


def has_media(message: Message) -> bool:
    if isinstance(message, User):
        return bool(message.media)
    return any(call.result.media for call in message.calls)


def visible(content: User | ToolResult) -> tuple[str, list[Media]]:
    """Split content into text and the images that a model takes. The text names other media."""
    images = [media for media in content.media if media.mime_type in _VISIBLE_TYPES]
    notes = (f"(attached: {m.name or m.mime_type})" for m in content.media if m not in images)
    text = "\n".join(filter(None, (content.text, *(n for n in notes if n not in content.text))))
    return text if text.strip() else "(an image)" if images else "(empty)", images


def documents(media: Sequence[Media]) -> tuple[Media, ...]:
    """Those of a user's attachments whose content every API takes, besides images."""
    return tuple(each for each in media if each.mime_type == _PDF and each.data)


def file_name(document: Media) -> str:
    """OpenAI judges a file by its name's ending."""
    name = document.name or "document"
    return name if name.endswith(".pdf") else f"{name}.pdf"


def tokens(messages: Sequence[Message]) -> int:
    entries: list[Entry] = []
    for message in messages:
        if isinstance(message, User):
            entries.append(Entry("user", message.text, message.media))
        else:
            entries.append(Entry("assistant", message.text))
            for call in message.calls:
                result = call.result
                entries += (Entry("tool", call.text), Entry("tool", result.text, result.media))
    return estimate_tokens(entries)


def reasoning_tokens(messages: Sequence[Message]) -> int:
    """The size of what the replies carry for the provider, which `tokens` does not count."""
    carried: list[dict[str, Any]] = []
    for reply in replies(messages):
        for part in reply.parts:
            if isinstance(part, Thought):
                carried.append(part.data)
            elif isinstance(part, Call) and part.extra:
                carried.append(part.extra)
    return estimate_tokens(Entry("assistant", str(data)) for data in carried)
