"""Where a turn's events go: to its stream if it has one, and else nowhere."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from harness_host.turns._feed import Delta, Feed
from harness_protocol import Secrets, TurnResult, events

log = logging.getLogger("harness_host")


class Outlet:
    """`shows_messages` says that a person may see a message once it is put."""

    def __init__(self, feed: Feed | None, secrets: Secrets) -> None:
        self.feed, self._secrets = feed, secrets
        self.shows_messages = feed is not None
        self.put_delta: Callable[[Delta], None] = feed.put_delta if feed else lambda _: None

    def put(self, event: events.AnyEvent, /) -> None:
        if self.feed is None:
            return
        # These quote errors, which is where keys turn up.
        if isinstance(event, events.Notice):
            event = replace(event, message=self._secrets.redact(event.message))
        elif isinstance(event, events.ApprovalDecided) and event.reason:
            event = replace(event, reason=self._secrets.redact(event.reason))
        self.feed.put(event)

    def warn(self, message: str) -> None:
        """Log it too, since most turns have no stream."""
        log.warning("%s", self._secrets.redact(message))
        self.put(events.Notice(message))

    def end(self, result: TurnResult) -> None:
        if self.feed is not None:
            self.feed.put(events.TurnEnded(result))
            self.feed.close()
