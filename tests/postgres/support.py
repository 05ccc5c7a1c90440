"""A relay to PostgreSQL that a test can break, and the parts of the store behind it."""

import socket
from contextlib import asynccontextmanager, contextmanager
from itertools import cycle
from types import SimpleNamespace
from urllib.parse import urlsplit

import psycopg
import pytest

from cluster.link import Link
from harness_host.store._postgres._database import Database
from harness_host.store._postgres._hosts import PostgresHosts
from harness_host.store._postgres._leases import PostgresLeases


class Relay(Link):
    """A `Link` to the server at a URL. Its own `url` leads through it."""

    def __init__(self, url):
        listener, parts = socket.create_server(("127.0.0.1", 0)), urlsplit(url)
        self.url = url.replace(f":{parts.port}/", f":{listener.getsockname()[1]}/")
        self.lost_commits = 0
        self._losing, self._loses_next = None, cycle([True, False])
        self._stranded, self._committers, self._repliers = set(), set(), set()
        super().__init__(listener, parts.port)

    def strand(self):
        """Silence the present connections for good, as a firewall that has forgotten them does."""
        self._stranded |= self._sockets

    def lose_commits_of(self, text):
        """Of the transactions that send `text`, hang up on every other one as it has committed."""
        self._losing = text

    def _pump(self, source, sink):
        def recv(size):
            while (data := source.recv(size)) and source in self._stranded:
                pass
            if self._losing and self._losing in data:
                if next(self._loses_next):
                    self._committers.add(source)
            elif source in self._committers and data.endswith(b"COMMIT\0"):
                self._repliers.add(sink)
            elif source in self._repliers:
                self.lost_commits += 1
                return b""
            return data

        super()._pump(SimpleNamespace(recv=recv), sink)


@asynccontextmanager
async def parts(url, state_dir, lease=10):
    """One host's `db`, `hosts` and `leases`."""
    db = Database(url, lease_seconds=lease)
    hosts = PostgresHosts(db, state_dir, None)
    try:
        yield SimpleNamespace(db=db, hosts=hosts, leases=PostgresLeases(db, hosts))
    finally:
        await hosts.aclose()
        await db.aclose()


def only_on(loop):
    """For a test that spends its time waiting for a timeout, which is the same on either loop."""
    return pytest.mark.parametrize("anyio_backend", [loop])


def store_at(url, lease=10):
    return {"store": {"url": url, "leaseSeconds": lease}}


def rows(connection, query):
    cursor = connection.execute(query)
    return cursor.fetchall() if cursor.description else None


def sql(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        return rows(connection, query)


@contextmanager
def locked(url, table):
    """Another program's lock on a table of the store."""
    with psycopg.connect(url) as connection:
        connection.execute(f"LOCK harness_host.{table}")
        yield


def end_leases(url):
    sql(url, "UPDATE harness_host.hosts SET expires_at = now()")


async def never_waits():
    raise AssertionError("the session seems busy")
