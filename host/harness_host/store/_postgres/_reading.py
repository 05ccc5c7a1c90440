"""The queries that read a conversation, one page at a time."""

from collections.abc import Callable, Iterator
from datetime import UTC
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from harness_host.store._budget import MOST_CHARACTERS_PER_TOKEN, HistoryQuery
from harness_host.store._postgres._claims import IN_ORDER, LIVE
from harness_host.store._postgres._database import Connection
from harness_host.store._postgres._entries import PAGE_BYTES, PAGE_ROWS, STORED, load, page
from harness_host.store._postgres._states import unended
from harness_host.store._postgres._text import hashed
from harness_host.store._records import History, TranscriptEntry, files_of
from harness_host.store._turn_states import is_abandoned
from harness_protocol import Entry, ErrorInfo, Media

_IN_HISTORY = f"""
    session = (SELECT session FROM {LIVE} WHERE number = %(turn)s)
    AND epoch = (SELECT epoch FROM turns WHERE number = %(turn)s)
    AND heard AND NOT undone"""

_decode_error = msgspec.json.Decoder(ErrorInfo).decode


class Bookmark(NamedTuple):
    """How far a transcript has been read.

    `conversation` is the session's id, its epoch and its count of rewinds. `after` is the epoch,
    the turn's number and the position of the last entry.
    """

    conversation: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    has_more: bool = True


def history(db: Connection, query: HistoryQuery, is_quick: bool) -> History | None:
    """None if the history is more than a quick read may take."""
    is_too_long = False

    def newest_first() -> Iterator[tuple[int, str, Entry]]:
        nonlocal is_too_long
        size, most_text = 0, query.tokens * MOST_CHARACTERS_PER_TOKEN
        rows = _rows_before(
            db, query.turn, query.own, f"{IN_ORDER} AND number > %(after)s", after=query.after
        )
        for number, runtime, place, position, body, content in rows:
            if is_too_long := is_quick and (body is None or size > PAGE_BYTES):
                return
            size += len(body or b"")
            yield number, runtime, load(db, place, position, body, content, most_text)

    found = query.answer(newest_first())
    return None if is_too_long else found


def earlier_files(db: Connection, turn: int, room: int) -> tuple[Media, ...]:
    files: list[Media] = []
    for _, _, *stored in _rows_before(db, turn, 0, "has_files", of_entry="position = 0"):
        place, position, body, content = stored
        for file in files_of(load(db, place, position, body, content, most_text=0)):
            if (room := room - len(file.data)) < 0:
                return tuple(files)
            files.append(file)
    return tuple(files)


def first_failure(db: Connection, turn: int, kind: str) -> int | None:
    earlier = f"FROM turns WHERE {_IN_HISTORY} AND {IN_ORDER} AND number < %(turn)s"
    rows = db.execute(
        f"""SELECT number, error {earlier} AND error IS NOT NULL AND number > coalesce(
                (SELECT number {earlier} AND status = 'completed' ORDER BY number DESC LIMIT 1), 0
            )""",
        {"turn": turn},
    )
    return min(
        (number for number, error in rows if _decode_error(error).kind == kind), default=None
    )


def transcript_page(
    db: Connection,
    key: str,
    archived: bool,
    mark: Bookmark,
    is_held: Callable[[Connection, str], bool],
) -> tuple[list[TranscriptEntry], Bookmark]:
    """The entries after a bookmark. After a reset, a rewind or a delete, they start again."""
    found = db.execute("SELECT id, epoch, rewinds FROM sessions WHERE key_hash = %s", [hashed(key)])
    if (conversation := found.fetchone()) is None:
        return [], Bookmark(has_more=False)
    session, epoch, _ = conversation
    after = mark.after if conversation == mark.conversation else (0 if archived else epoch, 0, 0)
    mortal = [turn for turn in unended(db, key, None) if not turn.is_submitted]
    is_busy = bool(mortal) and is_held(db, key)
    abandoned = {turn.id for turn in mortal if is_abandoned(turn, is_busy=is_busy)}
    rows, has_more = page(
        db,
        f"""SELECT epoch, number, turns.id, time, model, runtime, status, error, undone, {STORED}
            FROM turns, LATERAL (
                SELECT time, {STORED} FROM entries WHERE turn = place
                  AND position > CASE WHEN number = %(number)s THEN %(position)s ELSE -1 END
                ORDER BY position LIMIT {PAGE_ROWS}
            ) AS entries
            WHERE session = %(session)s AND (epoch, number) >= (%(epoch)s, %(number)s)
              AND {IN_ORDER} AND (%(archived)s OR NOT undone)""",
        "epoch, number, position",
        dict(zip(("epoch", "number", "position"), after, strict=True))
        | {"session": session, "archived": archived},
    )
    entries = []
    for its_epoch, number, id, time, model, runtime, status, error, is_undone, *stored in rows:
        entry = TranscriptEntry(
            **asdict(replace(load(db, *stored), provider_data=None)),
            turn_id=id,
            time=time.astimezone(UTC),
            model=model,
            runtime=runtime,
            turn_status="interrupted" if id in abandoned else status,
            turn_error=error and _decode_error(error),
            archived=its_epoch < epoch or is_undone,
        )
        entries.append(entry)
        after = (its_epoch, number, stored[1])
    return entries, Bookmark(conversation, after, has_more)


def _rows_before(
    db: Connection, turn: int, own: int, of_turn: str, of_entry: str = "true", **values: int
) -> Iterator[tuple[Any, ...]]:
    """The history's entries before position `own` of a turn, newest first, if they meet conditions.

    Each row has the number and the runtime of its turn, and then the columns that `load` takes.
    """
    values |= {"turn": turn, "number": turn, "position": own}
    has_more = True
    while has_more:
        rows, has_more = page(
            db,
            f"""SELECT number, runtime, {STORED} FROM turns, LATERAL (
                    SELECT {STORED} FROM entries WHERE turn = place AND {of_entry} AND position
                        < CASE WHEN number = %(number)s THEN %(position)s ELSE 2147483647 END
                    ORDER BY position DESC LIMIT {PAGE_ROWS}
                ) AS entries
                WHERE {_IN_HISTORY} AND number <= %(number)s AND {of_turn}""",
            "number DESC, position DESC",
            values,
        )
        for row in rows:
            values["number"], values["position"] = row[0], row[3]
            yield row
