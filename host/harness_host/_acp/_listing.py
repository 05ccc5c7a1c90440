"""`session/list`: the stored sessions that an editor has opened."""

import base64
from datetime import datetime
from typing import Annotated

import msgspec

from harness_host._acp import _messages as wire
from harness_host.store._interface import SessionStore
from harness_protocol.errors import InputError

PAGE_SESSIONS = 50
_TITLE_CHARACTERS = 80
_Place = tuple[Annotated[datetime, msgspec.Meta(tz=True)], str]


async def list_sessions(store: SessionStore, cwd: str | None, cursor: str | None) -> wire.Sessions:
    """One page, with the session that was used last first."""
    after = None if cursor is None else _place_of(cursor)
    rows = await store.sessions_in(cwd, limit=PAGE_SESSIONS + 1, after=after)
    page = [
        wire.SessionInfo(row.key, row.workspace, row.updated_at, await title_of(store, row.key))
        for row in rows[:PAGE_SESSIONS]
    ]
    if len(rows) == len(page):
        return wire.Sessions(page)
    place = msgspec.json.encode((page[-1].updated_at, page[-1].session_id))
    return wire.Sessions(page, base64.b64encode(place).decode())


async def title_of(store: SessionStore, key: str) -> str | None:
    """The first line of the conversation's first message, as it is stored: with secrets masked."""
    line = (await store.opening(key)).strip().partition("\n")[0].rstrip()
    return f"{line[: _TITLE_CHARACTERS - 1]}…" if len(line) > _TITLE_CHARACTERS else line or None


def _place_of(cursor: str) -> tuple[datetime, str]:
    try:
        place: _Place = msgspec.json.decode(base64.b64decode(cursor, validate=True), type=_Place)
    except ValueError:
        raise InputError("the cursor is not the `nextCursor` of a session/list") from None
    return place
