"""The rules of forks and rewinds, which both go back to an earlier turn."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from harness_host._errors import ConflictError, NotFoundError
from harness_host.store._records import Omission
from harness_protocol.errors import InputError


class Point(NamedTuple):
    """A turn's place. `is_current` says that no reset came after it."""

    session: int
    epoch: int
    number: int
    is_current: bool
    has_ended: bool


class Source(NamedTuple):
    """What a fork is to copy. The `turns` have ended, so their rows no longer change."""

    key: str
    session: int
    turns: list[int]
    omissions: Sequence[Omission]

    def omissions_of(self, copies: Sequence[int]) -> Iterator[Omission]:
        """The omissions, as ranges of the numbers that the copies of the `turns` have."""
        for omission in self.omissions:
            first = bisect_left(self.turns, omission.first)
            if first <= (last := bisect_right(self.turns, omission.last) - 1):
                yield replace(omission, first=copies[first], last=copies[last])


def point_from(row: Sequence[Any] | None, key: str, id: str) -> Point:
    """The point of a turn that a caller has named, or else an `InputError`.

    The row says whether the turn is undone and whether it was a steer, and then has the fields.
    """
    if row is None:
        raise NotFoundError(f"session {key} has no turn {id!r}; its transcript has the turns' ids")
    if row[0]:
        raise ConflictError(f"turn {id} of session {key} has been undone by a rewind")
    if row[1]:
        raise ConflictError(f"the message of turn {id} joined the turn before it; name that one")
    return Point(*row[2:])


def require_current(point: Point, key: str, id: str) -> None:
    if not point.is_current:
        raise ConflictError(
            f"turn {id} is from before session {key} was reset; fork at a turn to go back there"
        )


def require_ended(point: Point, id: str) -> None:
    if not point.has_ended:
        raise ConflictError(f"turn {id} has not ended; wait for it, or fork at an earlier turn")


def omissions_up_to(last_turn: int, omissions: Iterable[Omission]) -> list[Omission]:
    return [replace(o, last=min(o.last, last_turn)) for o in omissions if o.first <= last_turn]


def not_last(key: str, id: str) -> InputError:
    return ConflictError(f"turn {id} is not the last of session {key}")


def nothing_to_fork(key: str) -> InputError:
    return NotFoundError(f"there is no session {key} to fork")


def key_is_in_use(key: str) -> InputError:
    return ConflictError(f"there is already a session {key}; choose another key, or delete that")


def deleted_meanwhile(key: str) -> InputError:
    return ConflictError(f"session {key}, or its fork, was deleted meanwhile")
