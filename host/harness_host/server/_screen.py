"""Keeping from a remote caller what only the operator may read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from harness_host import Host
from harness_protocol import ErrorInfo, HostError, Record

R = TypeVar("R", bound=Record)

WITHHELD = "[the rest is for the server's operator]"
_INSTEAD = {
    "storage": "the server cannot use its storage; its operator can see why",
    "config": "the server's config has a mistake; its operator can see which",
}
# One program serves the sessions of many callers, so its stderr may be about any of them.
_PRIVATE = ("its stderr ends", "postgresql://")
# The fields in which the host explains something, and those that hold records with such fields.
_EXPLANATIONS = frozenset(("message", "reason", "waits_for", "missing"))
_HOLDERS = frozenset(("attempts", "candidates", "entries", "error", "result", "turn_error"))

log = logging.getLogger("harness_host")


class Screen:
    """Takes the store, the config file and programs' stderr out of the host's own messages.

    What users, models and tools have written passes as it is. The store keeps the whole message.
    """

    def __init__(self, host: Host) -> None:
        places = (host.state_dir, host.config.path)
        self._private = (*_PRIVATE, *(str(place) for place in places if place))

    def record(self, record: R) -> R:
        if isinstance(record, ErrorInfo) and record.kind in _INSTEAD:
            return replace(record, message=_INSTEAD[record.kind])
        changes: dict[str, Any] = {}
        for name in record.__struct_fields__:
            if name in _EXPLANATIONS and (text := getattr(record, name)):
                changes[name] = self._cut(text)
            elif name in _HOLDERS and (held := getattr(record, name)):
                is_one = isinstance(held, Record)
                changes[name] = self.record(held) if is_one else type(held)(map(self.record, held))
        return replace(record, **changes) if changes else record

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Screen a `HostError` that the block raises. If that hides anything, the log gets it."""
        try:
            yield
        except HostError as error:
            if (shown := self.record(error.info)) == error.info:
                raise
            log.error("a remote caller's request failed: %s", error.message)
            raise HostError.from_info(shown) from None

    def _cut(self, text: str) -> str:
        """What follows a place is usually the system's own error, which may name others."""
        starts = [start for private in self._private if (start := text.find(private)) >= 0]
        return text[: min(starts)] + WITHHELD if starts else text
