"""Slots: the rows that hold all of a conversation's text.

When rows are deleted or grow, SQLite moves their neighbours to other pages, and may leave a copy
behind that even `secure_delete` never clears. So a slot is never deleted and never changes size,
which means that it never moves. When the row that uses it goes, a trigger fills it with zeros and
lists it in `free_slots`, from where new data of the same size takes it.
"""

from collections import Counter
from collections.abc import Sequence
from sqlite3 import Connection

_SMALLEST = 64


def padded(data: bytes) -> bytes:
    """The data with spaces up to a slot's size. There are four sizes to each doubling."""
    step = max(1 << len(data).bit_length() >> 3, _SMALLEST)
    return data.ljust(-(-len(data) // step) * step)


def fill_slots(db: Connection, values: Sequence[bytes]) -> list[int]:
    """Store `padded` values, and return the slot of each."""
    free = {size: _take(db, size, count) for size, count in Counter(map(len, values)).items()}
    slots = [free[len(value)].pop() if free[len(value)] else None for value in values]
    last = db.execute(
        f"""INSERT INTO slots {rows_of(len(values), 2)}
            ON CONFLICT DO UPDATE SET data = excluded.data""",
        [each for row in zip(slots, values, strict=True) for each in row],
    ).lastrowid
    new = iter(range((last or 0) - slots.count(None) + 1, (last or 0) + 1))
    return [slot or next(new) for slot in slots]


def put(db: Connection, data: bytes) -> int:
    """Store one JSON value, to which padding makes no difference, and return its slot."""
    return fill_slots(db, [padded(data)])[0]


def data_in(column: str) -> str:
    """The SQL for the data in the slot that a column names."""
    return f"(SELECT data FROM slots WHERE slots.id = {column})"


def rows_of(count: int, columns: int) -> str:
    """A `VALUES` clause of parameters, with which one statement can insert many rows.

    Each statement takes the GIL from the event loop again.
    """
    return "VALUES " + ", ".join([f"({', '.join('?' * columns)})"] * count)


def _take(db: Connection, size: int, count: int) -> list[int]:
    rows = db.execute(
        "SELECT slot FROM free_slots WHERE size = ? ORDER BY slot LIMIT ?", [size, count]
    )
    if slots := [slot for (slot,) in rows]:
        db.execute("DELETE FROM free_slots WHERE size = ? AND slot <= ?", [size, max(slots)])
    return slots
