"""Lining up a front end's history with the turns of its session. This has no I/O.

The store knows nothing of a front end's ids. A reply is known by its id, which names its turn, and
a user's message by what it says.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct

from harness_host import TranscriptEntry
from harness_host.http._ag_ui._input import AgUiMessage
from harness_host.http._ag_ui._prompt import readable_data, said_in, text_of
from harness_host.http._ag_ui._translator import turns_of
from harness_protocol._kit.secrets import MASK

# This bounds the search for a turn's messages. One with more is known only by its reply's id.
_MOST_IN_A_TURN = 32


class PastTurn(Struct, frozen=True):
    """A turn of the session. `said` is what its user wrote, and `data` is what they attached."""

    id: str
    said: str
    data: list[bytes]
    status: str

    @property
    def has_ended(self) -> bool:
        return self.status != "running"


class Thread(Struct, frozen=True, kw_only=True):
    """How a history and a session differ.

    The history has replies up to the turn `replied`. The user messages after those have been `sent`
    as turns already, or else are `new`. Last come the turns that are `missing` from the history. It
    `is_certain` that the user has dropped them only if a reply's id shows where they begin, since a
    client may send just its latest message.

    `earlier` is the rest of the chat. If that ends with turns that the host has undone, as when a
    user goes back to an old branch, their messages are also in `undone`.
    """

    turns: list[PastTurn]
    replied: PastTurn | None
    sent: list[tuple[PastTurn, list[AgUiMessage]]]
    new: list[AgUiMessage]
    missing: list[PastTurn]
    is_certain: bool
    earlier: list[AgUiMessage]
    undone: list[AgUiMessage]


def line_up(messages: Sequence[AgUiMessage], transcript: Sequence[TranscriptEntry]) -> Thread:
    turns = _turns_in(transcript)
    places = {turn.id: at for at, turn in enumerate(turns)}
    chat = [message for message in messages if message.role not in ("system", "developer")]
    ends = (at + 1 for at, each in enumerate(chat) if each.role in ("assistant", "reasoning"))
    end = max(ends, default=0)
    # For each message from a turn of the session, by its position, that turn's place.
    known = {
        at: places[id] for at, each in enumerate(chat) for id in turns_of(each) & places.keys()
    }
    unanswered, undone = _of_user(chat[end:]), []
    if is_certain := bool(known and end and turns_of(chat[end - 1])):
        count = max(known.values()) + 1
        if end - 1 in known:
            unanswered = _after(turns[count - 1], chat)
        else:
            undone = _record_of(chat[max(known) + 1 :], unanswered)
    else:
        count = _count_by_text(chat[:end], turns)
    sent, new, missing = [], unanswered, turns[count:]
    while missing and (length := _length_of(missing[0], new)):
        sent.append((missing.pop(0), new[:length]))
        new = new[length:]
    if missing and not (new or is_certain):  # The user may just have said the same thing again.
        sent, new, missing = [], unanswered, turns[count:]
    return Thread(
        turns=turns,
        replied=turns[count - 1] if count else None,
        sent=sent,
        new=new,
        missing=missing,
        is_certain=is_certain,
        earlier=_record_of(chat, unanswered),
        undone=undone,
    )


def count_unheard(thread: Thread, transcript: Sequence[TranscriptEntry]) -> int:
    """How many of the earlier user messages are not in the session, as after an edit in place."""
    stored = {p for entry in transcript if entry.role == "user" for p in _paragraphs(entry.text)}
    masked = [paragraph for paragraph in stored if MASK in paragraph]
    return sum(
        not all(p in stored or any(_is_same(each, p) for each in masked) for p in _paragraphs(text))
        for text in (message.text for message in _of_user(thread.earlier))
    )


def _turns_in(transcript: Sequence[TranscriptEntry]) -> list[PastTurn]:
    firsts = (next(entries) for _, entries in groupby(transcript, lambda entry: entry.turn_id))
    return [
        PastTurn(e.turn_id, said_in(e.text), sorted(m.data for m in e.media), e.turn_status)
        for e in firsts
        if e.role == "user"  # A compaction is no part of the chat.
    ]


def _record_of(chat: Sequence[AgUiMessage], unanswered: Sequence[AgUiMessage]) -> list[AgUiMessage]:
    later = set(map(id, unanswered))
    return [m for m in chat if m.role in ("user", "assistant", "tool") and id(m) not in later]


def _after(turn: PastTurn, chat: Sequence[AgUiMessage]) -> list[AgUiMessage]:
    """The user messages that follow a turn's own. Some may have been written before its reply."""
    reply = start = next(at for at, message in enumerate(chat) if turn.id in turns_of(message))
    while start > max(0, reply - 2 * _MOST_IN_A_TURN) and chat[start - 1].role == "user":
        start -= 1
    for at in range(start, reply):
        if length := _length_of(turn, chat[at:reply]):
            return _of_user(chat[at + length :])
    return _of_user(chat[reply:])


def _count_by_text(earlier: Sequence[AgUiMessage], turns: Sequence[PastTurn]) -> int:
    """How many turns a history covers whose replies have ids of the front end's own."""
    places, count = defaultdict(list), 0
    for at, turn in enumerate(turns):
        places[turn.said].append(at)
    for message in _of_user(earlier):
        same = places.get(message.text, [])
        if (next_one := bisect_left(same, count)) < len(same):
            count = same[next_one] + 1
    return count


def _length_of(turn: PastTurn, messages: Sequence[AgUiMessage]) -> int:
    """How many of these messages, from the first, were sent as this turn. 0 if none were."""
    for length in range(1, min(len(messages), _MOST_IN_A_TURN) + 1):
        own = messages[:length]
        if _is_same(turn.said, text_of(own)) and turn.data == sorted(
            data for message in own for data in readable_data(message)
        ):
            return length
    return 0


def _is_same(stored: str, text: str) -> bool:
    """Whether a text was stored so. The store masks the secrets in it."""
    first, *others = stored.split(MASK)
    if not (others and text.startswith(first)):
        return stored == text
    at = len(first)
    for part in others[:-1]:
        if (at := text.find(part, at + 1)) < 0:
            return False
        at += len(part)
    return text[at + 1 :].endswith(others[-1])


def _of_user(messages: Sequence[AgUiMessage]) -> list[AgUiMessage]:
    return [message for message in messages if message.role == "user"]


def _paragraphs(text: str) -> list[str]:
    return [stripped for paragraph in text.split("\n\n") if (stripped := paragraph.strip())]
