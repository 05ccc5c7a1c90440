"""Checking the arguments of the host's methods."""

import math
import sys
from datetime import UTC, datetime, timedelta

from harness_host._spec import check_text
from harness_protocol.errors import InputError


def check_count(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= sys.maxsize:
        raise InputError(f"{name} is {value!r}; it must be from 1 to {sys.maxsize}")


def prefix_of(given: str | None) -> str:
    """The start of some sessions' keys. It is text, and not a pattern."""
    check_text(prefix := "" if given is None else given, "prefix")
    return prefix


def seconds_of(value: object, name: str) -> float:
    """A `timedelta` or a number, as seconds."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds >= 0):
        raise InputError(f"{name} is {value!r}; give a timedelta, or a number of seconds from 0 up")
    return float(seconds) if seconds <= sys.maxsize else math.inf


def time_ago(value: object, name: str) -> datetime:
    """The time that a `datetime` names, or that lies a `timedelta` or some seconds back."""
    if isinstance(value, datetime):
        try:
            return datetime.fromtimestamp(max(value.timestamp(), 0), UTC)
        except (ValueError, OverflowError):
            raise InputError(f"{name} is {value!r}, which is out of range") from None
    return datetime.fromtimestamp(
        max(datetime.now(UTC).timestamp() - seconds_of(value, name), 0), UTC
    )


def time_since(value: object) -> datetime:
    """As `time_ago`, but a number is a Unix time."""
    if isinstance(value, datetime | timedelta):
        return time_ago(value, "since")
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 <= value < 1e11):
        raise InputError(f"since is {value!r}; give a datetime, a timedelta or a Unix time")
    return datetime.fromtimestamp(value, UTC)
