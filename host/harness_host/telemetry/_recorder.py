"""The wire traffic of every child as JSON Lines, without secrets."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from harness_host._files import open_private
from harness_host.telemetry._notes import AttemptBegan, Note, current_attempt
from harness_protocol import Secrets, keep_from_forks, plain_json
from harness_protocol.errors import ConfigError

log = logging.getLogger("harness_host")


class Recorder:
    """Writes each line to or from a child process to a JSON Lines file, with secrets masked.

    A row has the keys `harness`, `child`, `from` and `message`. For a line that was not JSON,
    `text` takes the place of `message`. Notes get no rows of their own, so that every row is a line
    of a wire. They go into the next row's `before`, and the last ones into the last row's `after`.

    `rows` counts each harness's rows. Each running attempt has one of the `watchers`, which are
    called before anything is added. While there are several, the host's rows name their `attempt`.
    """

    def __init__(self, path: str | os.PathLike[str], secrets: Secrets) -> None:
        self.path, self.rows = path, Counter[str]()
        self.watchers: list[Callable[[], None]] = []
        self._secrets = secrets
        self._notes: list[Any] = []
        self._harness = ""
        try:
            self._file = keep_from_forks(open_private(path, "wb"))
        except OSError as error:
            raise ConfigError(f"cannot record to {path}: {error.strerror}") from None

    def tap(self, harness: str, child: int, sender: str, line: bytes) -> None:
        if self._file.closed:
            return
        self._call_watchers()
        try:
            content = {"message": self._secrets.redact_json(msgspec.json.decode(line))}
        except (ValueError, RecursionError):
            content = {"text": self._secrets.redact(line.decode(errors="replace"))}
        row = {"harness": harness, "child": child, "from": sender, **content}
        if sender == "host" and len(self.watchers) > 1 and (attempt := current_attempt.get()):
            row["attempt"] = attempt
        if self._notes:
            row["before"], self._notes = self._notes, []
        self.rows[harness] += 1
        self._write(msgspec.json.encode(row) + b"\n")

    def note(self, note: Note) -> None:
        if self._file.closed:
            return
        self._call_watchers()
        if isinstance(note, AttemptBegan):
            self._harness = note.harness
        # It is masked now, since a secret answer is known only while its turn lasts.
        data = plain_json(msgspec.to_builtins(note, enc_hook=str))
        self._notes.append(self._secrets.redact_json(data))

    def close(self) -> None:
        if self._notes and not self._file.closed:
            after = b',"after":' + msgspec.json.encode(self._notes) + b"}\n"
            if self.rows and self._file.seekable():
                self._file.seek(-len(b"}\n"), os.SEEK_CUR)
                self._write(after)
            else:  # An empty line of the wire has to carry them.
                row = {"harness": self._harness, "child": 0, "from": "harness", "text": ""}
                self._write(msgspec.json.encode(row).removesuffix(b"}") + after)
        self._file.close()

    def _call_watchers(self) -> None:
        for watcher in tuple(self.watchers):
            watcher()

    def _write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except OSError as error:
            log.error("the recording stops here: %s", error.strerror)
            self._file.close()
