"""Names that differ between a recording and its replay, and their translation."""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


class Names:
    """Translates a recorded line for the adapter, and what the adapter reports back again.

    The adapter works in empty folders under `scratch`, and never in one that the recording names.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._folders: dict[str, str] = {}
        self._to_live: dict[bytes, bytes] = {}
        self._to_recorded: dict[bytes, bytes] = {}

    def folder(self, recorded: str) -> str:
        """The folder that takes the place of a recorded one."""
        if recorded not in self._folders:
            (live := self._scratch / f"folder-{len(self._folders):06}").mkdir()
            self._folders[recorded] = str(live)
            if recorded.startswith("/"):
                self.add_id(recorded, str(live))
                self._to_live[b'"%s/' % _bare(recorded)] = b'"%s/' % _bare(str(live))
                self.show_as(str(live), recorded)
        return self._folders[recorded]

    def add_id(self, recorded: str, live: str) -> None:
        """Replace a string of the recording, wherever it stands by itself."""
        self._to_live[msgspec.json.encode(recorded)] = msgspec.json.encode(live)

    def show_as(self, live: str, recorded: str) -> None:
        self._to_recorded[_bare(live)] = _bare(recorded)

    def live(self, line: bytes) -> bytes:
        return _replaced(line, self._to_live)

    def recorded(self, value: T) -> T:
        with suppress(TypeError, ValueError, RecursionError):  # The host judges odd values.
            encoded = msgspec.json.encode(value)
            if (changed := _replaced(encoded, self._to_recorded)) != encoded:
                return msgspec.json.decode(changed, type=type(value))
        return value


def _bare(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]


def _replaced(data: bytes, changes: dict[bytes, bytes]) -> bytes:
    for old, new in changes.items():
        data = data.replace(old, new)
    return data
