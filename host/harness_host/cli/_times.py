"""Flags whose value is a length of time, such as `30d`, or a date."""

import re
from datetime import datetime, timedelta

import click

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class Past(click.ParamType[datetime | timedelta]):
    """A time in the past: so long ago, or an ISO 8601 date, in local time unless it names a zone.

    A bare number is refused. Whoever meant 30 days must not lose what is 30 seconds old.
    """

    name = "time"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> datetime | timedelta:
        try:
            if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", value):
                return timedelta(**{_UNITS[match[2]]: float(match[1])})
            if re.match(r"\d{4}-", value):
                return datetime.fromisoformat(value).astimezone()
        except (ValueError, OverflowError) as error:
            raise click.BadParameter(f"{value!r} is not a valid time: {error}.") from None
        raise click.BadParameter(
            f"{value!r} is not a time. Give a number with s, m, h, d or w, such as 30d, or a date,"
            " such as 2026-01-31."
        )
