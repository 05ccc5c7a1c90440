"""The wire traffic of every child as JSON Lines, without secrets."""

import logging
import os

import msgspec

from harness_host._files import open_private
from harness_protocol import Secrets, keep_from_forks
from harness_protocol.errors import ConfigError

log = logging.getLogger("harness_host")


class Recorder:
    """Writes each line to or from a child process to a JSON Lines file, with secrets masked.

    A row has the keys `harness`, `child`, `from` and `message`. For a line that was not JSON,
    `text` takes the place of `message`.
    """

    def __init__(self, path: str | os.PathLike[str], secrets: Secrets) -> None:
        self._secrets = secrets
        try:
            self._file = keep_from_forks(open_private(path, "wb"))
        except OSError as error:
            raise ConfigError(f"cannot record to {path}: {error.strerror}") from None

    def tap(self, harness: str, child: int, sender: str, line: bytes) -> None:
        if self._file.closed:
            return
        try:
            content = {"message": self._secrets.redact_json(msgspec.json.decode(line))}
        except (ValueError, RecursionError):
            content = {"text": self._secrets.redact(line.decode(errors="replace"))}
        row = {"harness": harness, "child": child, "from": sender, **content}
        try:
            self._file.write(msgspec.json.encode(row) + b"\n")
        except OSError as error:
            log.error("the recording stops here: %s", error.strerror)
            self.close()

    def close(self) -> None:
        self._file.close()
