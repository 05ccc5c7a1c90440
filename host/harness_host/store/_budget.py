"""Choosing the part of a transcript that a model is given."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from harness_host.store._records import History, Omission
from harness_protocol import Entry, ToolCall, entry_text, estimate_tokens

_CUT_MARK = "\n[The rest was cut to fit.]"
_NO_TEXT = "[This was left out, because the provider refused it.]"
_NO_MEDIA = "[An attachment was left out here, because the provider refused it.]"
_SHORT_ARGUMENT = 200  # Characters. Paths and ids are worth keeping whole.
_KEPT_ARGUMENTS = 100
_ROOM_PER_CALL = 4  # No single tool result may crowd out the conversation around it.
MOST_CHARACTERS_PER_TOKEN = 4


class HistoryQuery(NamedTuple):
    """The arguments of `SessionStore.history`."""

    turn: int
    own: int
    after: int
    tokens: int
    summaries_of: str | None
    omissions: Sequence[Omission]
    data_of: str | None

    def answer(self, newest_first: Iterable[tuple[int, str, Entry]]) -> History:
        """The history from the entries in the query's range, which are given as for `fit`."""
        omitted: set[Omission] = set()

        def shown() -> Iterator[tuple[int, str, Entry]]:
            for number, runtime, entry in newest_first:
                if entry.provider_data and runtime != self.data_of:
                    entry = replace(entry, provider_data=None)
                for omission in self.omissions:
                    if omission.first <= number <= omission.last:
                        whole, entry = entry, without(entry, text=omission.text)
                        if entry is not whole:
                            omitted.add(omission)
                yield number, runtime, entry

        found = fit(shown(), self.tokens, summaries_of=self.summaries_of)
        return replace(found, omitted=frozenset(omitted))


def fit(
    newest_first: Iterable[tuple[int, str, Entry]], tokens: int, *, summaries_of: str | None
) -> History:
    """Take the newest entries that fit in `tokens`. Each comes with its turn's number and runtime.

    The newest known summary replaces the turns before its own. One that the runtime `summaries_of`
    wrote replaces them all. Any other is followed by the last of them, because a runtime with a
    thread keeps its latest messages there, and leaves them out of its summary.

    If the summary of the newest compaction is unknown, that entry comes first, with no text.
    """
    taken: list[Entry] = []
    summary: Entry | None = None
    unknown: Entry | None = None
    oldest_turn, needs_last_turn, cut = 0, False, False
    for turn, runtime, entry in newest_first:
        if turn < oldest_turn and needs_last_turn:
            oldest_turn, needs_last_turn = turn, entry.role == "compaction"
        if turn < oldest_turn:
            break
        if entry.role == "compaction":
            if summary is None and entry.text:
                summary, oldest_turn, needs_last_turn = entry, turn, runtime != summaries_of
                tokens -= estimate_tokens([entry])
            elif summary is None:
                unknown = entry
            continue
        room = max(tokens // _ROOM_PER_CALL, 0) if entry.call else tokens
        if (cost := estimate_tokens([entry])) > room and (entry.call or not taken):
            entry, cut = _shorten(entry, room / cost if room > 0 else 0), True
            cost = estimate_tokens([entry])
        if cost > tokens and taken:
            cut = True
            if entry.call:
                continue
            break
        taken.append(entry)
        tokens -= cost
    taken += filter(None, (summary, unknown))
    return History(tuple(reversed(taken)), cut)


def spare_tokens(entries: Sequence[Entry], tokens: int) -> int:
    """By how much `tokens` could shrink, with `fit` still taking all these entries whole."""
    # `fit` may count a summary later than this, which only leaves it more room.
    tokens -= estimate_tokens(entry for entry in entries if entry.role == "compaction")
    spare = tokens
    for entry in reversed(entries):
        if entry.role != "compaction":
            cost = estimate_tokens([entry])
            spare = min(spare, tokens - (cost * _ROOM_PER_CALL if entry.call else cost))
            tokens -= cost
    return spare


def without(entry: Entry, *, text: bool) -> Entry:
    """The entry with a note for its attachments, or for its `text` too. A call still shows."""
    if text and entry.role in ("user", "tool") and entry.text != _NO_TEXT:
        return replace(entry, text=_NO_TEXT, media=())
    if entry.media:
        return replace(entry, text=f"{entry.text}\n{_NO_MEDIA}".lstrip("\n"), media=())
    return entry


def _shorten(entry: Entry, share: float) -> Entry:
    def cut(text: str) -> str:
        return text[: int(len(text) * share)] + _CUT_MARK

    if call := entry.call:
        texts = {
            name: _as_text(value) for name, value in islice(call.arguments.items(), _KEPT_ARGUMENTS)
        }
        arguments = {
            name[:_SHORT_ARGUMENT]: cut(text)
            if len(text) > _SHORT_ARGUMENT
            else call.arguments[name]
            for name, text in texts.items()
        }
        call = ToolCall(call.id, call.name[:_SHORT_ARGUMENT], arguments)
    text = entry_text(Entry(entry.role, cut(entry.text), entry.media))  # Names the attachments.
    return replace(entry, text=text, media=(), call=call)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
