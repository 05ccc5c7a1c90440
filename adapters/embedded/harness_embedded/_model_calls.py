"""Reporting each request to the model, for the turn's trace."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct

from harness_embedded._apis import Reader
from harness_protocol import ErrorInfo, HostError, events

_REASONS: dict[str | None, events.FinishReason] = {
    "done": "stop",
    "paused": "stop",
    "cut off": "length",
    "refused": "content_filter",
}


class _Usage(Struct):
    cache_creation_input_tokens: int | None = None


class _Opening(Struct):
    """A stream's first event. It describes the reply itself, or in `response` or `message`."""

    id: str | None = None
    model: str | None = None
    usage: _Usage | None = None
    response: "_Opening | None" = None
    message: "_Opening | None" = None


@contextmanager
def reported(reader: Reader, emit: Callable[[events.ModelCall], None]) -> Iterator[None]:
    """Emit a `ModelCall` for the request that the block makes, however the block ends."""
    started_at = time.time()
    reason: events.FinishReason | None = "interrupted"
    error: ErrorInfo | None = None
    try:
        yield
        reason = (
            "tool_call"
            if reader.reply.calls and reader.stop == "done"
            else _REASONS.get(reader.stop)
        )
    except HostError as failure:
        reason, error = "content_filter" if reader.stop == "refused" else "error", failure.info
        raise
    finally:
        first_chunk_at, first_chunk = reader.first_chunk or (None, "{}")
        reply = _describe(first_chunk)
        call = events.ModelCall(
            started_at=started_at,
            ended_at=time.time(),
            first_chunk_at=first_chunk_at,
            finish_reason=reason,
            error=error.kind if error else None,
            usage=reader.usage,
            cache_creation_tokens=reply.usage.cache_creation_input_tokens if reply.usage else None,
            model=reader.answered_by or reply.model or None,
            response_id=reply.id or None,
        )
        emit(call)


def _describe(first_chunk: str) -> _Opening:
    with suppress(msgspec.DecodeError, RecursionError):  # The reader judges malformed streams.
        opening = msgspec.json.decode(first_chunk, type=_Opening)
        return opening.response or opening.message or opening
    return _Opening()
