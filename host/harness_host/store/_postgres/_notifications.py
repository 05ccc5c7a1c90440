"""Waking the hosts that wait for a commit, with LISTEN and NOTIFY."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import anyio
import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn

from harness_host.store._interface import ERASE, MAIL, WORK
from harness_host.store._postgres._pool import Pool
from harness_host.store._postgres._server import Server
from harness_protocol import run_in_thread
from harness_protocol.errors import StorageError

_CHANNEL = "harness_host"
_MOST_TOPICS = 50  # A notification holds less than 8,000 bytes.
_RECONNECT_SECONDS = 0.5


class Notifications:
    """Sends and hears topics. A notification is the sender's name, and then its topics.

    A host hears its own topics directly, which is sooner, and also works behind a pooler.
    """

    def __init__(self, server: Server) -> None:
        self._server, self._name = server, os.urandom(6).hex()
        self._hearers: list[Callable[[str], None]] = []
        self._expected: dict[str, set[anyio.Event]] = {}

    def statements(self, topics: Sequence[str]) -> str:
        """The SQL that sends topics when its transaction commits."""
        batches = (topics[at : at + _MOST_TOPICS] for at in range(0, len(topics), _MOST_TOPICS))
        payloads = (sql.quote(" ".join([self._name, *batch])) for batch in batches)
        return "".join(f"NOTIFY {_CHANNEL}, {payload}; " for payload in payloads)

    def deliver(self, topics: Sequence[str]) -> None:
        """Pass topics on to those in this host who wait for them."""
        for topic in topics:
            for hear in self._hearers:
                hear(topic)
            for event in self._expected.get(topic, ()):
                event.set()

    @contextmanager
    def expecting(self, topic: str) -> Iterator[anyio.Event]:
        """An event that is set if the topic is heard. For another host's, someone must `listen`."""
        (events := self._expected.setdefault(topic, set())).add(event := anyio.Event())
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._expected[topic]

    async def listen(self, hear: Callable[[str], None]) -> None:
        """Call `hear` with each topic, until cancelled. A lost connection is made again."""
        self._hearers.append(hear)
        try:
            with closing(Pool(self._server, 1)) as pool:
                # Behind a pooler, LISTEN would stay on a connection that goes to other clients.
                while not self._server.is_pooled:
                    with suppress(psycopg.Error, StorageError):  # The host's queries report those.
                        await run_in_thread(pool.grow, abandon_on_cancel=True)
                        with pool.lend() as connection, closing(connection):
                            if not connection.is_pooled:
                                await self._listen_on(connection.pgconn)
                    await anyio.sleep(_RECONNECT_SECONDS)
            await anyio.sleep_forever()
        finally:
            self._hearers.remove(hear)

    async def _listen_on(self, link: PGconn) -> None:
        """Listen until the link breaks. A dead one is quiet too, so we repeat LISTEN as a test."""
        missed = [WORK, MAIL, ERASE]
        while link.transaction_status == TransactionStatus.IDLE:
            link.send_query(f"LISTEN {_CHANNEL}".encode())
            while await self._receive(link):
                while not link.is_busy() and link.get_result():
                    self.deliver(missed)
                    missed = []
                while notification := link.notifies():
                    sender, *topics = notification.extra.decode(errors="replace").split(" ")
                    if sender != self._name:
                        self.deliver(topics)

    async def _receive(self, link: PGconn) -> bool:
        with anyio.move_on_after(self._server.idle_seconds):
            await anyio.wait_readable(link.socket)
            link.consume_input()
            return True
        return False
