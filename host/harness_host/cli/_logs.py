"""Log records on stderr, as text or as JSON lines."""

import logging
import sys
from collections import deque
from datetime import UTC, datetime
from typing import Any

import click

from harness_host.cli._print import safe, to_json
from harness_host_bundled import BUNDLED

_NEWS = "harness_host.worker"
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Handler(logging.Handler):
    """Writes log records to stderr, and remembers the latest warnings for `was_logged`."""

    as_json = False
    warnings: deque[str] = deque(maxlen=32)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno == logging.WARNING:
                self.warnings.append(record.getMessage())
            line = self._json(record) if self.as_json else self._text(record)
            # `sys.stderr` is looked up each time, because rich replaces it while the spinner shows.
            sys.stderr.write(line + "\n")
        except Exception:
            self.handleError(record)

    def _json(self, record: logging.LogRecord) -> str:
        return to_json(
            {
                "time": datetime.fromtimestamp(record.created, UTC),
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": self.format(record),
                **_extra(record),
            }
        )

    def _text(self, record: logging.LogRecord) -> str:
        if record.name == _NEWS:
            return safe(record.getMessage())
        fields = "".join(f" {key}={to_json(value)}" for key, value in _extra(record).items())
        source = f"{record.name}: " if record.levelno < logging.WARNING else ""
        message = click.unstyle(self.format(record))  # Some programs colour even a pipe.
        return safe(f"{record.levelname.lower()}: {source}{message}{fields}")


_handler = _Handler()


def show_logs(*, verbose: bool = False, as_json: bool = False) -> None:
    """Show warnings, and with `verbose` all our records. A later call can only add to this."""
    logging.getLogger().addHandler(_handler)
    _handler.as_json |= as_json
    if verbose:
        # Only our own packages' loggers: at DEBUG, HTTP clients log whole requests.
        for module in ("harness_host", "harness_protocol", *BUNDLED.values()):
            logging.getLogger(module.partition(".")[0]).setLevel(logging.DEBUG)


def log_news(message: str) -> None:
    """Show a line of the worker's own among the log records, whether or not they are verbose."""
    _handler.handle(logging.LogRecord(_NEWS, logging.INFO, "", 0, message, None, None))


def was_logged(message: str) -> bool:
    """Whether this warning was just shown. The host sends some both as a record and a notice."""
    return message in _handler.warnings


def _extra(record: logging.LogRecord) -> dict[str, Any]:
    return {key: value for key, value in vars(record).items() if key not in _BUILT_IN}
