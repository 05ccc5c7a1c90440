"""Choosing the part of a transcript that fits a context budget."""

from collections.abc import Iterable

from msgspec.structs import replace

from harness_host.store._records import History
from harness_protocol import Entry, estimate_tokens

_CUT_MARK = "\n[The rest was cut to fit.]"
_SHORT_ARGUMENT = 200  # Characters. Paths and ids are worth keeping whole.


def fit(
    newest_first: Iterable[tuple[int, str, Entry]], tokens: int, *, summaries_of: str | None
) -> History:
    """Take the newest entries that fit in `tokens`. Each comes with its turn's number and runtime.

    A summary written by the runtime `summaries_of` replaces every turn before its own. Another
    runtime's summary does not, since it may leave out messages which that runtime kept in its
    thread.
    """
    taken: list[Entry] = []
    summary: Entry | None = None
    summary_turn, cut = 0, False
    for turn, runtime, entry in newest_first:
        if turn < summary_turn:
            break
        if entry.role == "compaction":
            if runtime == summaries_of and entry.text and summary is None:
                summary, summary_turn = entry, turn
                tokens -= estimate_tokens([entry])
            continue
        # No single tool result may crowd out the conversation around it.
        room = max(tokens // 4, 0) if entry.call else tokens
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
    if summary is not None:
        taken.append(summary)
    return History(tuple(reversed(taken)), cut)


def _shorten(entry: Entry, share: float) -> Entry:
    def cut(text: str) -> str:
        return text[: int(len(text) * share)] + _CUT_MARK

    if call := entry.call:
        texts = ((name, str(value)) for name, value in call.arguments.items())
        long = {name: cut(text) for name, text in texts if len(text) > _SHORT_ARGUMENT}
        call = replace(call, arguments=call.arguments | long)
    return replace(entry, text=cut(entry.text), media=(), call=call)
