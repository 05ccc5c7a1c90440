"""A conversation as messages, in a form that belongs to no one API."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from harness_protocol import Entry, Media, ToolResult, entry_text, estimate_tokens

_VISIBLE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_CUT = "\n[The rest was cut to fit the context. Ask for less at a time.]"
_NEVER_CUT_CHARS = 1000
_CLEARED = ToolResult("This result was cleared to save room. Call the tool again if you need it.")


@dataclass
class Call:
    """A tool call as the model wrote it. `extra` is what the provider wants back with it."""

    id: str
    name: str
    text: str = ""
    extra: dict[str, Any] = field(default_factory=dict)

    def parse(self) -> dict[str, Any]:
        """The arguments. Raises `ValueError` unless they are a JSON object."""
        try:
            return msgspec.json.decode(self.text.strip() or "{}", type=dict | None) or {}
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"The arguments must be a JSON object: {error}") from None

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
class User:
    text: str
    media: tuple[Media, ...] = ()


@dataclass
class Assistant:
    """A reply, and the results of its calls. `thoughts` go back to the API as they came."""

    text: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    thoughts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def answered(self) -> list[tuple[Call, ToolResult]]:
        return list(zip(self.calls, self.results, strict=True))


Message = User | Assistant


def from_history(entries: Sequence[Entry]) -> list[Message]:
    """A repaired transcript as messages."""
    messages: list[Message] = []
    for entry in entries:
        if entry.role == "user":
            messages.append(User(entry.text, entry.media))
        elif entry.role == "compaction":
            messages.append(User(f"A summary of the conversation so far:\n\n{entry.text}"))
        elif entry.call is None:
            reply = _open_reply(messages)
            reply.text = f"{reply.text}\n\n{entry_text(entry)}".lstrip("\n")
        else:
            reply = _open_reply(messages)
            arguments = msgspec.json.encode(entry.call.arguments).decode()
            reply.calls.append(Call(entry.call.id, entry.call.name, arguments))
            reply.results.append(ToolResult(entry.text, entry.media, entry.status != "completed"))
    return messages


def _open_reply(messages: list[Message]) -> Assistant:
    if messages and isinstance(last := messages[-1], Assistant) and not last.calls:
        return last
    messages.append(reply := Assistant())
    return reply


def visible(content: User | ToolResult) -> tuple[str, list[Media]]:
    """Split content into text and the images that a model takes. The text names other media."""
    images = [media for media in content.media if media.mime_type in _VISIBLE_TYPES]
    notes = (f"(attached: {m.name or m.mime_type})" for m in content.media if m not in images)
    text = "\n".join(filter(None, (content.text, *notes)))
    return text if text.strip() else "(an image)" if images else "(empty)", images


def tokens(messages: Sequence[Message]) -> int:
    entries: list[Entry] = []
    for message in messages:
        if isinstance(message, User):
            entries.append(Entry("user", message.text, message.media))
        else:
            entries.append(Entry("assistant", message.text))
            entries += (Entry("tool", c.text + r.text, r.media) for c, r in message.answered)
    return estimate_tokens(entries)


def clear_old_results(messages: Sequence[Message], excess: int) -> int:
    """Free about `excess` tokens, sparing the newest results. Returns how many were cleared."""
    cleared = 0
    for reply in [message for message in messages if isinstance(message, Assistant)][:-1]:
        for index, result in enumerate(reply.results):
            if excess > 0 and (result.media or len(result.text) > len(_CLEARED.text)):
                excess -= estimate_tokens([Entry("tool", result.text, result.media)])
                reply.results[index] = _CLEARED
                cleared += 1
    return cleared


def cut_newest_results(messages: Sequence[Message], room: int) -> int:
    """Shorten the last reply's results to about `room` tokens. Returns how many were cut."""
    results = next((m.results for m in reversed(messages) if isinstance(m, Assistant)), [])
    cut = 0
    for index, result in enumerate(results):
        share = room / len(results) / estimate_tokens([Entry("tool", result.text)])
        text = result.text[: max(int(len(result.text) * share), _NEVER_CUT_CHARS)] + _CUT
        if len(text) < len(result.text):
            results[index] = msgspec.structs.replace(result, text=text)
            cut += 1
    return cut
