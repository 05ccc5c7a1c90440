"""What a host says when it cannot use its database, and how it sets a new one up."""

import logging
import os
import socket
import traceback

import anyio
import pytest

from durable.support import worker
from harness_host.store._node import node_id
from harness_host.store._postgres import _server
from harness_host.store._postgres._database import Database
from harness_host.store._postgres._schema import MIGRATIONS
from harness_protocol import run_in_thread
from harness_protocol.errors import ConfigError, HostError, StorageError
from postgres.support import only_on, rows, sql, store_at
from servers import PASSWORD, PgBouncer, Postgres, free_port

pytestmark = pytest.mark.anyio
cluster = pytest.mark.cluster


async def use(url, query="SELECT count(*) FROM hosts"):
    db = Database(url, lease_seconds=3600)  # A first contact that was retried would never end.
    try:
        return await db.write(rows, query)
    finally:
        await db.aclose()


async def refusal(url, caplog, secrets=("zebra", "okapi")):
    """The error for a URL. No piece of the password is in it, behind it or in a log."""
    with caplog.at_level(logging.DEBUG, "psycopg"), pytest.raises(HostError) as caught:
        await use(url)
    error = caught.value
    assert (error.__cause__, error.__context__) == (None, None)
    told = "".join(traceback.format_exception(error)) + repr(error) + caplog.text
    assert [secret for secret in secrets if secret in told] == []
    return error


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:zebra@okapi@127.0.0.1:1/db",
        "postgresql://me:zebra/okapi@127.0.0.1:1/db",
        "postgresql://me:1/okapi@127.0.0.1:1/db",
        "postgresql://me:zebra%zzokapi@127.0.0.1:1/db",
        "postgresql://me:zebra%00okapi@127.0.0.1:1/db",
        "postgresql://me:zebra%ffokapi@127.0.0.1:1/db",
        "postgresql://me:zebra\0okapi@127.0.0.1:1/db",
        "postgresql://me:zebra\udcffokapi@127.0.0.1:1/db",
        "postgresql://me:zebra okapi@127.0.0.1:1/db",
        "postgresql://me:zebra/db",
        "postgresql://me:zebra@[::1:1/db",
        "postgresql://me:zebra@127.0.0..1:1/db",
        "postgresql://me:zebra@127.0.0.1:1,.localhost:1/db",
        "postgresql://127.0.0.1:1?password=zebra@okapi",
        "postgresql://127.0.0.1:1/db?password=zebra&okapi",
        "postgresql://127.0.0.1:1/db?password=zebra&okapi=1",
        "postgresql://127.0.0.1:1/db?password=zebra=okapi",
        "host=127.0.0.1 port=1 password=zebra",
    ],
    ids=ascii,
)
async def test_a_malformed_url_is_refused_without_being_quoted(url, caplog):
    error = await refusal(url, caplog)
    assert isinstance(error, ConfigError)
    assert "store.url is malformed" in error.message


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:zebra@127.0.0.1:{port}/db",
        "postgres://me:zebra%40%2Fokapi#@127.0.0.1:{port}/db?sslpassword=okapi",
        "postgresql://me@127.0.0.1:{port}/db?password=zebra",
        "postgresql:///db?user=me&host=127.0.0.1&port={port}&pass%77ord=zebra",
    ],
)
async def test_a_server_that_is_not_there_is_named(url, caplog):
    error = await refusal(url.format(port=(port := free_port())), caplog)
    assert isinstance(error, StorageError)
    assert f"cannot use postgresql://me@127.0.0.1:{port}/db: Connection refused;" in error.message


@cluster
@only_on("trio")
async def test_a_server_that_accepts_and_says_nothing_is_given_up(caplog):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        error = await refusal(f"postgresql://me:zebra@{address}/db", caplog)
    assert f"{address}/db: connection timeout expired" in error.message


@cluster
async def test_the_servers_reason_for_refusing_is_passed_on(postgres, postgres_url, caplog):
    error = await refusal(postgres_url.replace(PASSWORD, "zebra"), caplog)
    assert postgres.address in error.message
    assert "password authentication failed" in error.message
    error = await refusal(postgres.url("nowhere"), caplog, [PASSWORD])
    assert 'database "nowhere" does not exist' in error.message


@cluster
@only_on("asyncio")
async def test_a_standby_is_refused_and_its_primary_is_found(postgres, postgres_url, caplog):
    with Postgres() as standby:
        standby.sql(f"CREATE DATABASE {(name := postgres_url.rpartition('/')[2])}")
        (standby.folder / "data" / "standby.signal").touch()
        standby.restart()
        error = await refusal(standby.url(name), caplog, [PASSWORD])
        assert f"{standby.address}/{name}: session is read-only" in error.message
        both = postgres_url.replace(postgres.address, f"{standby.address},{postgres.address}")
        assert await use(both, "SELECT inet_server_port()") == [(postgres.port,)]


@cluster
async def test_a_database_in_another_encoding_is_refused(postgres):
    name = f"latin_{os.urandom(4).hex()}"
    postgres.sql(
        f"CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' LOCALE_PROVIDER libc TEMPLATE template0"
    )
    with pytest.raises(StorageError, match="its encoding is LATIN1"):
        await use(postgres.url(name))


@cluster
@pytest.mark.parametrize("route", ["direct", "pgbouncer"])
async def test_hosts_that_start_at_once_migrate_once(postgres_url, route, monkeypatch):
    slow = "CREATE TABLE added AS SELECT pg_sleep(0.3)::text"
    with PgBouncer(postgres_url) as pooler:
        for migrations in (MIGRATIONS, (*MIGRATIONS, slow)):
            monkeypatch.setattr(_server, "MIGRATIONS", migrations)
            async with anyio.create_task_group() as group:
                for _ in range(8):
                    group.start_soon(use, pooler.url if route == "pgbouncer" else postgres_url)
    formats = sql(postgres_url, "SELECT format FROM harness_host.migrations ORDER BY 1")
    assert formats == [(number + 1,) for number in range(len(MIGRATIONS) + 1)]
    assert sql(postgres_url, "SELECT count(*) FROM harness_host.added") == [(1,)]


@cluster
async def test_a_migration_that_fails_leaves_nothing(postgres_url, monkeypatch):
    monkeypatch.setattr(_server, "MIGRATIONS", (*MIGRATIONS, "SELECT 1 / 0"))
    with pytest.raises(StorageError, match="division by zero"):
        await use(postgres_url)
    assert sql(postgres_url, "SELECT to_regnamespace('harness_host')") == [(None,)]


@cluster
async def test_a_newer_format_is_refused(postgres_url):
    await use(postgres_url, "INSERT INTO migrations VALUES (99)")
    with pytest.raises(StorageError, match=r"has format 99.*upgrade harness-host"):
        await use(postgres_url)


@pytest.fixture
def role(postgres, postgres_url):
    """The name of a new role that has no rights, and its URL."""
    postgres.sql(
        f"CREATE ROLE {(name := f'app_{os.urandom(4).hex()}')} LOGIN PASSWORD '{PASSWORD}'"
    )
    return name, postgres_url.replace("//postgres:", f"//{name}:")


@cluster
async def test_a_role_needs_the_right_to_create_only_for_the_set_up(postgres_url, role):
    name, url = role
    with pytest.raises(StorageError, match=r"cannot set up the store.*permission denied"):
        await use(url)
    await use(postgres_url)
    with pytest.raises(StorageError, match=r"permission denied.*let the role use the schema"):
        await use(url)
    sql(postgres_url, f"GRANT USAGE ON SCHEMA harness_host TO {name}")
    rights = "SELECT, INSERT, UPDATE, DELETE"
    sql(postgres_url, f"GRANT {rights} ON ALL TABLES IN SCHEMA harness_host TO {name}")
    sql(postgres_url, f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA harness_host TO {name}")
    async with worker(config=store_at(url)) as host:
        assert (await (await host.session("s").submit("hello")).wait()).text == "hello"
        assert await host.search("hello")
        await host.session("s").delete()


@cluster
async def test_a_role_can_set_up_a_schema_that_was_made_for_it(postgres_url, role):
    name, url = role
    sql(postgres_url, f"CREATE SCHEMA harness_host AUTHORIZATION {name}")
    assert await use(url) == [(0,)]


async def test_a_state_directory_has_one_id_whoever_asks_first(home):
    ids = set()

    async def ask():
        ids.add(await run_in_thread(node_id, home / "new" / "state"))

    async with anyio.create_task_group() as group:
        for _ in range(8):
            group.start_soon(ask)
    assert ids == {node_id(home / "new" / "state")} != {node_id(home / "other")}
    assert os.listdir(home / "new" / "state") == ["node-id"]
    (home / "other" / "node-id").write_bytes(b"\xff")
    with pytest.raises(StorageError, match="node-id is damaged"):
        node_id(home / "other")
