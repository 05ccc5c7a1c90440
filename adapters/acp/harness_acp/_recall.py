"""Telling whether a loaded session still ends with the answer that the agent last gave.

An agent loads whatever is left of its own files, and does not say if a part is missing. But it
replays what it has loaded.
"""

import hashlib

from harness_acp import _wire as wire
from harness_protocol import Record
from harness_protocol import _acp as acp

_COMPARED_CHARACTERS = 200
_LATE_CHARACTERS = 2000  # What an agent says after its turn has ended is in its replay too.


class Ending(Record, frozen=True):
    """The last characters of an agent's text, as a digest, since a binding may hold no secret."""

    length: int
    digest: str


class AgentText:
    """The end of what an agent has said, live or in a replay. White space does not count."""

    def __init__(self) -> None:
        self._tail = ""
        self._has_user = False

    def feed(self, update: wire.Update) -> None:
        if isinstance(update, acp.MessageChunk):
            words = "".join(update.content.words.split())
            self._tail = (self._tail + words)[-_COMPARED_CHARACTERS - _LATE_CHARACTERS :]
        elif isinstance(update, acp.UserChunk):
            self._tail, self._has_user = "", True  # An earlier answer may have had the same words.

    @property
    def ending(self) -> Ending | None:
        return _ending(self._tail[-_COMPARED_CHARACTERS:]) if self._tail else None

    def lacks(self, ending: Ending) -> bool:
        """Whether the replay's last turn lacks it. A replay with no user's message says nothing."""
        starts = range(len(self._tail) - ending.length + 1)
        parts = (self._tail[start : start + ending.length] for start in reversed(starts))
        return self._has_user and ending not in map(_ending, parts)


def _ending(text: str) -> Ending:
    return Ending(len(text), hashlib.sha256(text.encode()).hexdigest())
