"""Giving up on a model call when Codex would wait too long to try it again.

Codex obeys a provider's `Retry-After` however long it is, and the turn's fallback model would never
be tried. Its notification of a retry does not say how long it will wait, but its log does.
"""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import anyio

from harness_codex import _failures
from harness_codex._wire import Failure
from harness_protocol import Tasks

if TYPE_CHECKING:
    from harness_codex._translator import Translator

LOG_FILTER = "error,codex_core::responses_retry=warn"
"""The `RUST_LOG` that adds those lines to Codex's stderr, and nothing else."""

PATIENCE_SECONDS = 8.0
"""How long the waits between the tries of one model call may take in all."""

_PATIENCE_UNDER_WAY_SECONDS = 59.0
"""The same once the model has replied. Giving up then loses its work, and mostly rules out a
fallback, so we wait for a limit per minute to pass."""

# The notification comes by another pipe than the log. On a WebSocket, the first retry has none.
_NOTIFICATION_SECONDS = 0.5

_DURATION = r"(\d+(?:\.\d+)?) ?(ms|s)"
# These fit both forms of the log: text, and JSON.
_LOGGED_DELAY = re.compile(rf"(?:\bdelay\W+|\d/\d+ in ){_DURATION}")
_LOGGED_TURN = re.compile(r"turn_id\W+([\w-]+).*?\bretries\W+(\d+)")
_NAMED_DELAY = re.compile(rf"try again in {_DURATION}", re.IGNORECASE)
_NUMBER = re.compile(r"(\d+)/\d+")


class Delay(NamedTuple):
    """Codex waits `seconds` before the retry with this `number`, which counts from 1."""

    turn_id: str
    number: int
    seconds: float
    is_rate_limit: bool


def read_delay(line: bytes) -> Delay | None:
    """The delay that a line of Codex's stderr announces, if any."""
    if b"codex_core::responses_retry" not in line:
        return None
    text = line.decode(errors="replace")
    turn, delay = _LOGGED_TURN.search(text), _LOGGED_DELAY.search(text)
    if not (turn and delay):
        return None
    is_rate_limit = re.search("rate.limit|retry.limit", text) is not None
    return Delay(turn[1], int(turn[2]), _seconds(delay), is_rate_limit)


def _seconds(duration: re.Match[str]) -> float:
    return float(duration[1]) / (1000 if duration[2].lower() == "ms" else 1)


class Retries:
    """Watches one attempt's retries. It calls `on_end` when it has failed the turn."""

    def __init__(self, translator: "Translator", tasks: Tasks, on_end: Callable[[], None]) -> None:
        self._translator, self._tasks, self._on_end = translator, tasks, on_end
        self._delays: dict[int, float] = {}  # By the number of the retry, for one model call.

    def hear_delay(self, delay: Delay) -> None:
        if (total := self._add(delay.number, delay.seconds)) > PATIENCE_SECONDS:
            self._tasks.spawn(self._consider, delay, total)

    def hear_notification(self, failure: Failure) -> None:
        """Do without the log, which older releases lack and a wrapper may keep from us."""
        counted = _NUMBER.search(failure.message)
        number = int(counted[1]) if counted else 1
        if not _failures.is_rate_limit(failure):
            return
        if named := _NAMED_DELAY.search(failure.additional_details or ""):
            if self._add(number, _seconds(named)) > self._patience:
                self._give_up(failure, _seconds(named))
        else:
            self._tasks.spawn(self._give_up_if_silent, failure, number)

    @property
    def _patience(self) -> float:
        return _PATIENCE_UNDER_WAY_SECONDS if self._translator.is_under_way else PATIENCE_SECONDS

    def _add(self, number: int, seconds: float) -> float:
        """Note a delay, and return the sum of those of its model call."""
        self._delays = {n: s for n, s in self._delays.items() if n < number} | {number: seconds}
        return sum(self._delays.values())

    async def _consider(self, delay: Delay, total: float) -> None:
        if self._translator.retrying is None:
            await anyio.sleep(_NOTIFICATION_SECONDS)
        if total <= self._patience:
            return
        code = "rateLimitExceeded" if delay.is_rate_limit else "serverOverloaded"
        unexplained = Failure("the provider asked Codex to wait", code)
        self._give_up(self._translator.retrying or unexplained, delay.seconds)

    async def _give_up_if_silent(self, failure: Failure, number: int) -> None:
        await anyio.sleep(self._patience)
        # If the delay is known to be short, the silence is that of a slow model.
        if self._translator.retrying is failure and number not in self._delays:
            self._give_up(failure, None)

    def _give_up(self, failure: Failure, seconds: float | None) -> None:
        if self._translator.result is None:
            self._translator.fail_with(failure, retry_after_seconds=seconds)
            self._on_end()
