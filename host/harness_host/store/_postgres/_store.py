"""The PostgreSQL store's operations on whole sessions. `SessionStore` says what each must do."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from harness_host.store._budget import HistoryQuery
from harness_host.store._content import spaced
from harness_host.store._interface import ERASE
from harness_host.store._json import add_usage
from harness_host.store._postgres import (
    _erasing,
    _forking,
    _reading,
    _rewinding,
    _sessions,
    _setups,
)
from harness_host.store._postgres._database import Connection, Database
from harness_host.store._postgres._hosts import PostgresHosts
from harness_host.store._postgres._inbox import PostgresInbox
from harness_host.store._postgres._leases import PostgresLeases
from harness_host.store._postgres._search import search_page
from harness_host.store._postgres._turns import PostgresTurns
from harness_host.store._postgres._writes import Writes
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
from harness_host.store._turn_records import Rewound
from harness_host.store._words import match_query
from harness_protocol import Binding, Media, TokenUsage, run_in_thread
from harness_protocol.errors import HostError, StorageError
from harness_protocol.transport import Watchdog


class PostgresStore:
    """The sessions of one database, as the node in `state_dir` sees them."""

    def __init__(
        self, url: str, state_dir: Path, *, lease_seconds: float, watchdog: Watchdog | None
    ) -> None:
        self.database = Database(url, lease_seconds=lease_seconds)
        self.location = self.database.location
        self.hosts = PostgresHosts(self.database, state_dir, watchdog)
        self.leases = PostgresLeases(self.database, self.hosts)
        self._writes = Writes(self.database)
        self.turns = PostgresTurns(self.database, self._writes, self.hosts, self.leases)
        self.inbox = PostgresInbox(self.database, self._writes, self.turns)
        self._identity = ""

    @property
    def node(self) -> str:
        return self.hosts.node

    @property
    def is_locked(self) -> bool:
        return self.database.is_locked

    def insisting(self, hurried: Callable[[], bool]) -> AbstractContextManager[None]:
        return self.database.insisting(hurried)

    async def identity(self) -> str:
        def read(db: Connection) -> str:
            return str(db.execute("SELECT id FROM identity").fetchall()[0][0])

        self._identity = self._identity or await self.database.read(read)
        return self._identity

    async def check_writable(self) -> None:
        # The node's id is kept in the state directory, so asking for it checks that too.
        await self._writes.once(None, lambda db, node: None, self.node)

    async def session_state(self, key: str) -> SessionState:
        def read(db: Connection, node: str) -> SessionState:
            return _sessions.state_in(_sessions.ask_for_state(db, key, node))

        return replace(await self.database.read(read, self.node), has_erasures=False)

    async def sessions(
        self,
        *,
        prefix: str = "",
        limit: int | None = None,
        after: tuple[datetime, str] | None = None,
    ) -> list[SessionInfo]:
        return await self.database.browse(_sessions.sessions, prefix, limit, after)

    async def transcript(self, key: str, *, archived: bool) -> list[TranscriptEntry]:
        entries: list[TranscriptEntry] = []
        mark = _reading.Bookmark()
        while (last := mark).has_more:
            page, mark = await self.database.browse(
                _reading.transcript_page, key, archived, last, self.leases.is_held_in
            )
            if mark.conversation != last.conversation:
                entries.clear()
            entries += page
        return entries

    async def search(
        self, words: str, *, session: str | None, limit: int, prefix: str = ""
    ) -> list[SearchHit]:
        phrases = [spaced(phrase) for phrase in await run_in_thread(match_query, words)]
        hits: list[SearchHit] = []
        before: int | None = sys.maxsize
        while phrases and before is not None and (room := limit - len(hits)) > 0:
            page, before = await self.database.browse(
                search_page, phrases, session, prefix, room, before
            )
            hits += page
        return hits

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
        found = await self.database.read(_reading.history, query, True)
        found = found or await self.database.browse(_reading.history, query, False)
        assert found is not None
        return found

    async def earlier_files(self, turn: int, most_bytes: int) -> tuple[Media, ...]:
        return await self.database.browse(_reading.earlier_files, turn, most_bytes)

    async def first_failure(self, turn: int, kind: str) -> int | None:
        return await self.database.browse(_reading.first_failure, turn, kind)

    async def usage(self, *, prefix: str, since: datetime | None) -> dict[str, TokenUsage]:
        by_model: dict[str, TokenUsage] = {}
        after = (-sys.maxsize, 0, 0)
        while rows := await self.database.browse(_sessions.usage_page, prefix, since, after):
            for *_, usage in rows:
                add_usage(by_model, usage)
            after = rows[-1][:3]
        return by_model

    async def session_usage(self, key: str) -> dict[str, TokenUsage]:
        by_model: dict[str, TokenUsage] = {}
        after = (0, 0)
        while rows := await self.database.browse(_sessions.session_usage_page, key, after):
            for _, _, usage in rows:
                add_usage(by_model, usage)
            after = rows[-1][:2]
        return by_model

    async def fork(self, key: str, new_key: str, at: str | None) -> None:
        source = await self.database.browse(_forking.source_of, key, new_key, at)
        fork = await self._writes.once(new_key, _forking.start, await self.hosts.join())
        try:
            await _forking.Copier(source, fork).run(new_key, self.database, self._writes)
        except HostError:
            with suppress(StorageError):  # It is then among the leftovers once we have closed.
                await self.wipe(fork)
            raise

    async def rewind(self, key: str, id: str, *, only_last: bool = False) -> Rewound:
        return await self._writes.once(key, _rewinding.rewind, key, id, only_last)

    async def set_model(self, key: str, model: str | None) -> None:
        await self._writes.once(key, _sessions.set_model, key, model)

    async def setup(self, key: str) -> Setup | None:
        return await self.database.read(_setups.setup, key)

    async def set_setup(self, key: str, setup: Setup) -> None:
        await self._writes.once(key, _setups.set_setup, key, setup)

    async def sessions_in(
        self, workspace: str | None, *, limit: int, after: tuple[datetime, str] | None = None
    ) -> list[ListedSession]:
        return await self.database.browse(_setups.sessions_in, workspace, limit, after)

    async def opening(self, key: str) -> str:
        return await self.database.browse(_setups.opening, key)

    async def reset(self, key: str, runtimes: Iterable[str] = ()) -> dict[str, Binding] | None:
        return await self._writes.once(key, _erasing.reset, key, self.node, list(runtimes))

    async def hide(
        self, key: str, runtimes: Iterable[str] = (), *, idle_since: datetime | None = None
    ) -> int | None:
        return await self._writes.once(
            key, _erasing.hide, key, self.node, list(runtimes), idle_since
        )

    async def wipe(self, session: int) -> bool:
        while await self._writes.step(session, _erasing.wipe_some, session):
            pass
        return True

    async def empty_log(self) -> bool:
        """The write-ahead log is the server's to recycle, so there is nothing to wait for."""
        return True

    async def erasures(self, key: str) -> tuple[Erasure, ...]:
        return await self.database.read(_erasing.erasures, key, self.node)

    async def clear_erasures(self, done: Iterable[Erasure]) -> None:
        await self._writes.once(ERASE, _erasing.clear_erasures, list(done), self.node)

    async def leftovers(self, *, elsewhere: bool = False) -> Leftovers:
        return await self.database.read(_erasing.leftovers, self.node, elsewhere)

    async def aclose(self) -> None:
        try:
            await self.hosts.aclose()
        finally:
            await self.database.aclose()
