"""The queries that add up what turns have used. Each reads one page at a time."""

from datetime import datetime
from sqlite3 import Connection

from harness_host.store._json import add_usage
from harness_host.store._sqlite._reading import PAST_PREFIX
from harness_protocol import TokenUsage

_USAGE_ROWS = 2000


class UsagePages:
    """Adds up what the turns of the sessions with a prefix have used, in `by_model`."""

    def __init__(self, prefix: str, since: datetime | None) -> None:
        self._values = {"prefix": prefix.encode(), "since": since.timestamp() if since else 0}
        self.by_model: dict[str, TokenUsage] = {}
        # The session's key, the epoch and the number of the last turn that was looked at.
        self._after = {"key": prefix, "epoch": 0, "number": 0}

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        rows = db.execute(
            f"""SELECT key, turns.epoch, number, iif(ended_at >= :since, usage, NULL)
                FROM sessions CROSS JOIN turns ON turns.session = sessions.id
                     CROSS JOIN states ON turn = number
                WHERE key >= :key AND key < {PAST_PREFIX}
                  AND (key, turns.epoch, number) > (:key, :epoch, :number)
                ORDER BY key, turns.epoch, number LIMIT {_USAGE_ROWS}""",
            {**self._values, **self._after},
        ).fetchall()
        for key, epoch, number, usage in rows:
            self._after = {"key": key, "epoch": epoch, "number": number}
            add_usage(self.by_model, usage)
        return len(rows) == _USAGE_ROWS


class SessionUsagePages:
    """Adds up what the turns of one session have used, in `by_model`."""

    def __init__(self, key: str) -> None:
        self._key = key
        self.by_model: dict[str, TokenUsage] = {}
        self._after = (0, 0)  # The epoch and number of the last turn that was looked at.

    def read_next(self, db: Connection) -> bool:
        """Read one page. False if it was the last."""
        rows = db.execute(
            f"""SELECT epoch, number, usage FROM turns CROSS JOIN states ON turn = number
                WHERE turns.session = (SELECT id FROM sessions WHERE key = ?)
                  AND (epoch, number) > (?, ?) ORDER BY epoch, number LIMIT {_USAGE_ROWS}""",
            [self._key, *self._after],
        ).fetchall()
        for epoch, number, usage in rows:
            self._after = epoch, number
            add_usage(self.by_model, usage)
        return len(rows) == _USAGE_ROWS
