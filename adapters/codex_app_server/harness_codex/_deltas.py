"""The short way for the text of running turns, which is nearly all that Codex sends."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import msgspec

from harness_codex._wire import MessageDelta, MessageDeltaLine
from harness_protocol import HostLink
from harness_protocol.events import HarnessEvent, TextDelta

_NO_DELTA = MessageDelta("", "")  # It names no thread, so it has no listener.

_decode = msgspec.json.Decoder(MessageDeltaLine).decode


class TextListener(Protocol):
    """An attempt that takes deltas: one with `emit`, or several of a message with `emit_text`."""

    turn_id: str | None
    heard_at: float
    emit: Callable[[HarnessEvent], None]
    emit_text: Callable[[str, Sequence[str]], None]


def text_emitter(host: HostLink) -> Callable[[str, Sequence[str]], None]:
    """The `emit_text` of the host's own link. Any other link is given the deltas one by one."""

    def emit_each(item_id: str, texts: Sequence[str]) -> None:
        for text in texts:
            host.emit(TextDelta(item_id, text))

    return getattr(host, "emit_text", emit_each)


def take_deltas(
    lines: Iterable[bytes], listeners: Mapping[str, TextListener], now: float
) -> Iterator[bytes]:
    """Give each text delta to the listener of its thread, and yield the other lines, in order.

    A host that has fallen behind reads many deltas of one message in a row. It catches up sooner
    if those that follow the first are passed on together.
    """
    listener, first = None, _NO_DELTA
    more: list[str] = []
    for line in lines:
        try:
            delta = _decode(line).params
        except (ValueError, RecursionError):
            delta = _NO_DELTA
        if listener is not None:
            if (
                delta.item_id == first.item_id
                and delta.turn_id == first.turn_id
                and delta.thread_id == first.thread_id
            ):
                more.append(delta.delta)
                continue
            if more:
                listener.emit_text(first.item_id, more)
                more = []
        listener, first = listeners.get(delta.thread_id), delta
        if listener is not None and listener.turn_id == delta.turn_id:
            listener.heard_at = now
            listener.emit(TextDelta(delta.item_id, delta.delta))
        else:
            listener = None
            yield line
    if listener is not None and more:
        listener.emit_text(first.item_id, more)
