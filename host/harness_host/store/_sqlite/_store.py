"""The SQLite store's operations on whole sessions. `SessionStore` says what each must do."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path

from harness_host.store._budget import HistoryQuery
from harness_host.store._content import spaced
from harness_host.store._interface import MAIL, WORK
from harness_host.store._records import (
    Erasure,
    History,
    Leftovers,
    ListedSession,
    Omission,
    SearchHit,
    SessionInfo,
    SessionState,
    Setup,
    TranscriptEntry,
)
from harness_host.store._sqlite import _erasing, _reading, _setups, _usage, _writing
from harness_host.store._sqlite._database import Database
from harness_host.store._sqlite._hosts import SqliteHosts
from harness_host.store._sqlite._inbox import SqliteInbox
from harness_host.store._sqlite._lease import Leases
from harness_host.store._sqlite._steps import Steps
from harness_host.store._sqlite._turns import SqliteTurns
from harness_host.store._turn_records import Rewound
from harness_host.store._words import match_query
from harness_protocol import Binding, Media, TokenUsage
from harness_protocol.errors import HostError, StorageError


class SqliteStore:
    """The sessions of one state directory. The work runs in threads."""

    node = None

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "sessions.db"
        self.location = str(self.path)
        self.leases, self.hosts = Leases(state_dir), SqliteHosts(state_dir)
        # Two connections, so that a slow search or a long transcript holds up no turn.
        self._main, self._browsing = Database(self.path), Database(self.path)
        self._steps = Steps(self._main)
        self.turns = SqliteTurns(self.path, self._main, self._browsing, self._steps, self.hosts)
        self.inbox = SqliteInbox(self._main, self._browsing, self.turns, self.hosts)

    @property
    def is_locked(self) -> bool:
        return self._main.is_locked

    def insisting(self, hurried: Callable[[], bool]) -> AbstractContextManager[None]:
        return self._main.insisting(hurried)

    async def identity(self) -> str:
        return self.location

    async def check_writable(self) -> None:
        await self._main.write(lambda _: None)

    async def session_state(self, key: str) -> SessionState:
        return await self._main.read(_reading.session_state, key)

    async def sessions(
        self,
        *,
        prefix: str = "",
        limit: int | None = None,
        after: tuple[datetime, str] | None = None,
    ) -> list[SessionInfo]:
        count = sys.maxsize if limit is None else limit
        return await self._browsing.read(_reading.sessions, prefix, count, after)

    async def transcript(self, key: str, *, archived: bool) -> list[TranscriptEntry]:
        pages = _reading.TranscriptPages(
            key, self.leases.is_held_nowait, self.hosts.alive, archived=archived
        )
        while await self._browsing.read(pages.read_next):
            pass
        return pages.entries

    async def search(
        self, words: str, *, session: str | None, limit: int, prefix: str = ""
    ) -> list[SearchHit]:
        if not (query := await self._browsing.read(lambda _: match_query(words))):
            return []
        phrases = [spaced(phrase) for phrase in query]
        pages = _reading.SearchPages(phrases, session, prefix, limit)
        while await self._browsing.read(pages.read_next):
            pass
        return pages.hits

    async def history(
        self,
        turn: int,
        *,
        after: int,
        tokens: int,
        summaries_of: str | None,
        omissions: Sequence[Omission] = (),
        data_of: str | None = None,
        own: int = 0,
    ) -> History:
        query = HistoryQuery(turn, own, after, tokens, summaries_of, omissions, data_of)
        with suppress(_reading.TooLongError):
            return await self._main.read(_reading.history, query, True)
        return await self._browsing.read(_reading.history, query, False)

    async def earlier_files(self, turn: int, most_bytes: int) -> tuple[Media, ...]:
        pages = _reading.FilePages(turn, most_bytes)
        while await self._browsing.read(pages.read_next):
            pass
        return tuple(pages.files)

    async def first_failure(self, turn: int, kind: str) -> int | None:
        return await self._browsing.read(_reading.first_failure, turn, kind)

    async def usage(self, *, prefix: str, since: datetime | None) -> dict[str, TokenUsage]:
        pages = _usage.UsagePages(prefix, since)
        while await self._browsing.read(pages.read_next):
            pass
        return pages.by_model

    async def session_usage(self, key: str) -> dict[str, TokenUsage]:
        pages = _usage.SessionUsagePages(key)
        while await self._browsing.read(pages.read_next):
            pass
        return pages.by_model

    async def fork(self, key: str, new_key: str, at: str | None) -> None:
        from harness_host.store._sqlite import _copying  # Few processes fork a session.

        source = await self._browsing.read(_copying.source_of, key, new_key, at)
        fork = await self._main.write(_copying.start, self.hosts.join())
        try:
            await _copying.Copier(source, fork).run(new_key, self.path, self._browsing, self._steps)
        except HostError:
            with suppress(StorageError):  # It is then among the leftovers once we have closed.
                await self.wipe(fork)
            raise

    async def rewind(self, key: str, id: str, *, only_last: bool = False) -> Rewound:
        from harness_host.store._sqlite import _rewinding

        rewound = await self._main.write(_rewinding.rewind, key, id, only_last)
        self.hosts.notify(MAIL, WORK)
        return rewound

    async def set_model(self, key: str, model: str | None) -> None:
        await self._main.write(_writing.set_model, key, model)

    async def setup(self, key: str) -> Setup | None:
        return await self._main.read(_setups.setup, key)

    async def set_setup(self, key: str, setup: Setup) -> None:
        await self._main.write(_setups.set_setup, key, setup)

    async def sessions_in(
        self, workspace: str | None, *, limit: int, after: tuple[datetime, str] | None = None
    ) -> list[ListedSession]:
        return await self._browsing.read(_setups.sessions_in, workspace, limit, after)

    async def opening(self, key: str) -> str:
        return await self._browsing.read(_setups.opening, key)

    async def reset(self, key: str, runtimes: Iterable[str] = ()) -> dict[str, Binding] | None:
        return await self._main.write(_erasing.reset, key, runtimes)

    async def hide(
        self, key: str, runtimes: Iterable[str] = (), *, idle_since: datetime | None = None
    ) -> int | None:
        return await self._main.write(_erasing.hide, key, runtimes, idle_since, self.hosts.is_alive)

    async def wipe(self, session: int) -> bool:
        while await self._steps.write(_erasing.wipe_some, session):
            pass
        if not await self.empty_log():
            return False
        await self._main.write(_erasing.forget, session)
        return True

    async def empty_log(self) -> bool:
        return await self._steps.empty_log()

    async def erasures(self, key: str) -> tuple[Erasure, ...]:
        return await self._main.read(_erasing.erasures, key)

    async def clear_erasures(self, done: Iterable[Erasure]) -> None:
        await self._main.write(_erasing.clear_erasures, done)

    async def leftovers(self, *, elsewhere: bool = False) -> Leftovers:
        return await self._main.read(_erasing.leftovers, self.hosts.is_alive)

    async def aclose(self) -> None:
        try:
            await self._main.aclose()
            await self._browsing.aclose()
        finally:
            self.hosts.close()
