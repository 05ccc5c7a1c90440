from contextlib import AsyncExitStack

import pytest

from each_store import reused_database, store_url  # noqa: F401
from harness_host.store._sqlite._store import SqliteStore


@pytest.fixture
async def connect(store_url, home):  # noqa: F811
    """Gives a new host's connection to one store. Closing it is that host's death."""

    def connect(node="state"):
        if store_url is None:
            store = SqliteStore(home / node)
        else:
            from harness_host.store._postgres._store import PostgresStore

            store = PostgresStore(store_url, home / node, lease_seconds=30, watchdog=None)
        stack.push_async_callback(store.aclose)
        return store

    async with AsyncExitStack() as stack:
        yield connect


@pytest.fixture
def store(connect):
    return connect()
