"""Keeps from a tenant what the host says about its own store, config and programs.

One program serves the sessions of many tenants, so what it writes to its stderr may be about any of
them. Such text gets into errors and notices in too many ways to cut it out. So these are replaced
whole, by their kind. What users, models and tools have written passes as it is.
"""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from harness_host import Turn, TurnStatus
from harness_protocol import ErrorInfo, HostError, Record, TurnResult
from harness_protocol.events import AnyEvent, Native, Notice

R = TypeVar("R", bound=Record)

_ERRORS = {
    "config": "the server's config has a mistake",
    "crashed": "the turn's program or its worker failed",
    "handshake": "the server cannot start the turn's program",
    "protocol": "the turn's program broke its protocol",
    "storage": "the server cannot use its storage",
}
_NOTICES = {
    "fallback": "the turn goes on with another model or runtime",
    "reroute": "another model has answered",
    "retry": "the turn is trying again",
    "warning": "the turn has a warning",
}
# The fields that hold errors, or records with such fields.
_HOLDERS = frozenset(("attempts", "entries", "error", "result", "turn_error"))

log = logging.getLogger("harness_host")


def screened(record: R) -> R:
    """The record as a tenant may see it. The store keeps the whole."""
    changes: dict[str, Any] = {}
    if isinstance(record, ErrorInfo) and record.kind in _ERRORS:
        changes["message"] = _in_general(_ERRORS[record.kind])
    elif isinstance(record, Notice):
        changes["message"] = _in_general(_NOTICES[record.kind])
    elif isinstance(record, TurnStatus) and record.waits_for:
        changes["waits_for"] = record.waits_for.partition(",")[0]  # The cause and remedy follow.
    for name in _HOLDERS.intersection(record.__struct_fields__):
        if held := getattr(record, name):
            is_one = isinstance(held, Record)
            changes[name] = screened(held) if is_one else type(held)(map(screened, held))
    return replace(record, **changes) if changes else record


@contextmanager
def screening_errors() -> Iterator[None]:
    """Screen a `HostError` that the block raises. If that hides anything, the log gets it."""
    try:
        yield
    except HostError as error:
        if (shown := screened(error.info)) == error.info:
            raise
        log.error("a remote caller's request failed: %s", error.message)
        raise HostError.from_info(shown) from None


def _in_general(problem: str) -> str:
    return f"{problem}; the server's operator can see the details"


class ScreenedTurn(Turn):
    """A turn's handle whose every answer is screened."""

    @property
    def result(self) -> TurnResult:
        return screened(super().result)

    async def wait(self) -> TurnResult:
        with screening_errors():
            return await super().wait()

    def events(self, after: int = 0) -> AsyncIterator[tuple[int, AnyEvent]]:
        return _ScreenedEvents(super().events(after))

    async def status(self) -> TurnStatus:
        with screening_errors():
            return screened(await super().status())

    async def interrupt(self) -> None:
        with screening_errors():
            await super().interrupt()

    async def steer(self, text: str) -> bool:
        with screening_errors():
            return await super().steer(text)


class _ScreenedEvents:
    """Leaves out `native` events, which a program that serves many sessions may send to all."""

    def __init__(self, events: AsyncIterator[tuple[int, AnyEvent]]) -> None:
        self._events = events

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, AnyEvent]:
        with screening_errors():
            async for seq, event in self._events:
                if not isinstance(event, Native):
                    return seq, screened(event)
        raise StopAsyncIteration
