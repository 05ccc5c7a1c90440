"""A turn's event log as rows, and back.

A row holds a run of events as a JSON list, under the sequence number of the last of them. Deltas
have rows of their own, so that they can be dropped. A long list is cut into several rows with the
same number.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from harness_host.store._content import PIECE, in_steps, size_of
from harness_host.store._turn_records import LogPage
from harness_protocol import Entry, TurnResult, events, is_silent, plain_json
from harness_protocol.events import AnyEvent

_STEP_ROWS = 256
_DELTAS = (events.TextDelta, events.ReasoningDelta, events.ToolOutput)

_decode = msgspec.json.Decoder(list[AnyEvent]).decode

log = logging.getLogger("harness_host")


class Row(NamedTuple):
    seq: int
    has_deltas: bool
    data: bytes | memoryview


def is_small(batch: Sequence[AnyEvent]) -> bool:
    """Whether the events fit in one commit."""
    return len(batch) <= 4 * _STEP_ROWS and size_of(batch) <= PIECE


def pack(batch: Sequence[AnyEvent], after: int) -> list[Row]:
    """Encode the events that follow the sequence number `after`."""
    rows = []
    # The end has its own row too, so that reading a result decodes nothing else.
    for (has_deltas, _), group in groupby(batch, _kind):
        run = list(group)
        after += len(run)
        data = memoryview(_encode(run))
        rows += [Row(after, has_deltas, data[at : at + PIECE]) for at in range(0, len(data), PIECE)]
    return rows


def batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """The rows, in groups that can each be written in one step."""
    return in_steps(rows, lambda row: len(row.data), _STEP_ROWS)


def numbered(seq: int, data: bytes, after: int) -> list[tuple[int, AnyEvent]]:
    """Those events of the joined rows with the number `seq` that follow the number `after`."""
    run = _decode(data)
    return [pair for pair in enumerate(run, seq - len(run) + 1) if pair[0] > after]


def result_in(last_page: LogPage) -> TurnResult:
    _, ended = last_page.events[-1]
    assert isinstance(ended, events.TurnEnded)
    return ended.result


def bare(result: TurnResult) -> TurnResult:
    """What a turn's row keeps of its result. The rest is only in its log."""
    return replace(result, text="", media=(), output=None, diff=None)


def log_from_transcript(
    id: str, key: str, bare_result: str | bytes, entries: Sequence[Entry]
) -> list[AnyEvent]:
    """The start, the answer and the end of a turn with no log: a copy, or one of format 1."""
    result = msgspec.json.decode(bare_result, type=TurnResult)
    answers = [e.text for e in entries if e.role == "assistant" and e.phase != "commentary"]
    text = "" if not answers or is_silent(answers[-1]) else answers[-1]
    media = tuple(each for entry in entries if entry.role == "tool" for each in entry.media)
    return [
        events.TurnStarted(id, key, result.model, result.runtime),
        *([events.Message("answer", text)] if text else []),
        events.TurnEnded(replace(result, text=text, media=media)),
    ]


def _kind(event: AnyEvent) -> tuple[bool, bool]:
    return isinstance(event, _DELTAS), isinstance(event, events.TurnEnded)


def _encode(run: list[AnyEvent]) -> bytes:
    """A row that could not be read would keep every reader from the turn's end."""
    try:
        _decode(data := msgspec.json.encode(run))
    except (TypeError, ValueError, OverflowError, RecursionError):
        data = msgspec.json.encode(list(map(_storable, run)))
    return data


def _storable(event: AnyEvent) -> AnyEvent:
    try:
        return _decode(msgspec.json.encode(plain_json([msgspec.to_builtins(event)])))[0]
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        log.warning("a %s event could not be stored: %s", event.type, type(error).__name__)
    if isinstance(event, events.TurnEnded):
        return events.TurnEnded(TurnResult(status=event.result.status, replay_safe=False))
    return events.Notice(f"a {event.type} event could not be stored")
