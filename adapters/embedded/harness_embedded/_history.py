"""A reply's way into the transcript, and back into the requests of later turns.

An entry holds a text or a call. The rest of what a provider wants back, such as the reasoning that
led to it, is stored as the entry's `provider_data`.
"""

import uuid
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from harness_embedded._conversation import Assistant, Call, Message, Text, Thought, User
from harness_embedded._trimming import checksum, without_documents, without_images
from harness_protocol import Entry, Route, ToolResult, entry_text, events


class _Kept(msgspec.Struct, omit_defaults=True, rename="camel"):
    """The `provider_data` of one text or call, which was the part `at` of the reply `reply`.

    `thoughts` came just before it. `starts_afresh` says that the thoughts of the earlier turns had
    been dropped, and `refused_media` identifies the images and PDFs that had. Later turns do the
    same.
    """

    api: str | None = None
    model: str = ""
    reply: str = ""
    at: int = 0
    thoughts: list[dict[str, Any]] = []
    phase: str | None = None
    call_id: str = ""
    extra: dict[str, Any] = {}
    starts_afresh: bool = False
    refused_media: list[int] = msgspec.field(default_factory=list, name="refusedImages")


_NOTHING = _Kept()


def provider_data(
    reply: Assistant,
    route: Route,
    *,
    with_thoughts: bool,
    starts_afresh: bool,
    refused_media: list[int],
) -> Iterator[events.ProviderData]:
    """The events that store what the reply's entries would lack. A plain reply needs none."""
    reply_id, thoughts = uuid.uuid4().hex[:12], []
    found: dict[str, _Kept] = {}
    for at, part in enumerate(reply.parts):
        if isinstance(part, Thought) and with_thoughts:
            thoughts.append(part.data)
        elif isinstance(part, Call) or (isinstance(part, Text) and part.text.strip()):
            kept = found[part.id] = _Kept(route.api, route.ref, reply_id, at, thoughts)
            kept.starts_afresh, kept.refused_media, thoughts = starts_afresh, refused_media, []
            if isinstance(part, Call):
                kept.call_id, kept.extra = part.id, part.extra
            else:
                kept.phase = part.phase
    has_news = any(kept.thoughts or kept.phase or kept.extra for kept in found.values())
    if has_news or starts_afresh or refused_media:
        for item_id, kept in found.items():
            yield events.ProviderData(item_id, msgspec.to_builtins(kept))


class HistoryReader:
    """Makes messages of a repaired transcript. Reasoning goes back only to the model that wrote it.

    `call_ids` are the ids that the calls read so far have taken.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self.call_ids: set[str] = set()
        self._refused_media: set[int] = set()

    def can_go_on(self, entries: Sequence[Entry]) -> bool:
        """Whether these later entries leave the messages that were made so far as they are."""
        return (
            (not entries or entries[0].role == "user")
            and not any(entry.call and entry.call.id in self.call_ids for entry in entries)
            and not any(kept.starts_afresh or kept.refused_media for kept in map(_read, entries))
        )

    def read(self, entries: Sequence[Entry]) -> list[Message]:
        ordered = list(_in_order(entries, self._route))
        self.call_ids.update(entry.call.id for entry in entries if entry.call)
        self._refused_media.update(each for _, kept in ordered for each in kept.refused_media)
        return _messages(ordered, self.call_ids, self._refused_media)


def _messages(
    ordered: Sequence[tuple[Entry, _Kept]], call_ids: set[str], refused_media: set[int]
) -> list[Message]:
    messages: list[Message] = []
    last_reply = ""
    for entry, kept in ordered:
        if entry.role == "user":
            user = User(entry.text, entry.media)
            messages.append(without_documents(user, refused_media) if refused_media else user)
        elif entry.role == "compaction":
            messages.append(User(f"A summary of the conversation so far:\n\n{entry.text}"))
        else:
            reply = _open_reply(messages, is_same=bool(kept.reply) and kept.reply == last_reply)
            reply.parts += map(Thought, kept.thoughts)
            if entry.call is None:
                _add_text(reply, Text(entry_text(entry), kept.phase))
            else:
                # The repair may have changed the id, by which a thought can refer to its call.
                id = (
                    kept.call_id if kept.call_id and kept.call_id not in call_ids else entry.call.id
                )
                call_ids.add(id)
                arguments = msgspec.json.encode(entry.call.arguments).decode()
                result = ToolResult(entry.text, entry.media, entry.status != "completed")
                if refused_media and checksum(result) in refused_media:
                    result = without_images(result)
                reply.parts.append(Call(id, entry.call.name, arguments, dict(kept.extra), result))
        last_reply = kept.reply
    return messages


def _in_order(entries: Sequence[Entry], route: Route) -> Iterator[tuple[Entry, _Kept]]:
    """Each entry with its data, in the order of its reply. Calls are stored as they start."""
    usable: list[_Kept] = []
    fresh_turn_seen = is_refused = False
    for entry in reversed(entries):
        kept = _read(entry)
        if kept.api != route.api or not kept.model.startswith(f"{route.provider}/"):
            kept = _NOTHING
        elif kept.model != route.ref:
            kept = _Kept(reply=kept.reply, at=kept.at, phase=kept.phase)
        elif is_refused:
            kept.thoughts, kept.extra = [], {}
        fresh_turn_seen |= kept.starts_afresh
        is_refused |= fresh_turn_seen and entry.role == "user"
        usable.append(kept)
    pairs = zip(entries, reversed(usable), strict=True)
    for _, reply in groupby(pairs, key=lambda pair: pair[1].reply):
        yield from sorted(reply, key=lambda pair: pair[1].at)


def _read(entry: Entry) -> _Kept:
    try:
        return msgspec.convert(entry.provider_data, _Kept) if entry.provider_data else _NOTHING
    except msgspec.ValidationError:  # Another harness stored it.
        return _NOTHING


def _open_reply(messages: list[Message], *, is_same: bool) -> Assistant:
    if messages and isinstance(last := messages[-1], Assistant) and (is_same or not last.calls):
        return last
    messages.append(reply := Assistant())
    return reply


def _add_text(reply: Assistant, text: Text) -> None:
    if reply.parts and isinstance(last := reply.parts[-1], Text) and last.phase == text.phase:
        last.text += f"\n\n{text.text}"
    else:
        reply.parts.append(text)
