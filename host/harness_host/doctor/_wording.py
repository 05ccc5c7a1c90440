"""Counts and short lists, in words."""

from collections.abc import Sequence

_MOST_NAMED = 3


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def named(noun: str, names: Sequence[str]) -> str:
    """One thing by its name, or several by their count and their first names."""
    first = ", ".join(names[:_MOST_NAMED])
    if len(names) == 1:
        return f"{noun} {first}"
    return f"{counted(len(names), noun)} ({first}{', …' if len(names) > _MOST_NAMED else ''})"
