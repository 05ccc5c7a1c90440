"""The pool, and queries on a link that breaks."""

import asyncio
import os
import threading
import time
from contextlib import asynccontextmanager, nullcontext

import anyio
import pytest

from harness_host.store._postgres._database import Connection
from harness_protocol import run_in_thread
from harness_protocol.errors import StorageError
from postgres.support import locked, never_waits, only_on, parts, rows, sql
from processes import wait_until
from servers import PgBouncer

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


async def test_slow_browsing_holds_up_no_write_and_the_pool_is_bounded(postgres_url, home):
    release, browsing = threading.Event(), []

    def browse(connection):
        browsing.append(connection)
        release.wait()

    async with parts(postgres_url, home) as host, anyio.create_task_group() as group:
        try:
            for _ in range(10):
                group.start_soon(host.db.browse, browse)
            await wait_until(lambda: len(browsing) >= 2)
            async with anyio.create_task_group() as writes:
                for _ in range(40):
                    writes.start_soon(host.db.write, rows, "SELECT pg_sleep(0.01)")
            assert len(sql(postgres_url, f"SELECT pid {OTHERS}")) <= 6
        finally:
            release.set()


@only_on("asyncio")
async def test_queries_that_asyncio_has_cancelled_give_up_their_connections(postgres_url, home):
    async with parts(postgres_url, home, lease=3600) as host:
        await host.db.read(rows, "SELECT 1")
        endless = "SET LOCAL statement_timeout = 0; SELECT pg_sleep(1000)"
        tasks = [asyncio.create_task(host.db.browse(Connection.run, endless)) for _ in range(2)]
        asleep = f"SELECT pid {OTHERS} AND wait_event = 'PgSleep'"
        await wait_until(lambda: len(sql(postgres_url, asleep)) == 2)
        for task in tasks:
            task.cancel()
        with anyio.fail_after(5):  # Their connections would be given up as silent after 6 s.
            assert await host.db.browse(rows, "SELECT 7") == [(7,)]


@only_on("trio")
async def test_a_slow_query_is_not_taken_for_a_dead_link(postgres_url, home):
    async with parts(postgres_url, home, lease=2) as host:
        assert await host.db.browse(rows, "SELECT 7 FROM pg_sleep(2.2)") == [(7,)]


async def test_a_query_that_fails_is_rolled_back_and_its_connection_kept(postgres_url, home):
    def fail(connection):
        connection.execute("INSERT INTO migrations VALUES (99)")
        raise KeyError

    async with parts(postgres_url, home) as host:
        state = "SELECT pg_backend_pid(), max(format) FROM migrations"
        before = await host.db.read(rows, state)
        with pytest.raises(KeyError):
            await host.db.write(fail)
        with pytest.raises(StorageError, match="violates not-null") as caught:
            await host.db.write(rows, "INSERT INTO hosts (id) VALUES ('a private text')")
        assert "private" not in caught.value.message
        assert await host.db.read(rows, state) == before


@only_on("asyncio")
async def test_a_query_goes_on_when_its_connection_falls_silent(relay, home, caplog):
    async with parts(relay.url, home, lease=2) as host:
        await host.db.read(rows, "SELECT 1")
        relay.strand()
        assert await host.db.write(rows, "SELECT 2") == [(2,)]
    assert caplog.messages == []


@only_on("asyncio")
async def test_many_calls_on_a_dead_link_all_fail_within_one_bound(relay, home):
    async def fails():
        with pytest.raises(StorageError, match=host.db.location):
            await host.db.write(rows, "SELECT 1")

    async with parts(relay.url, home, lease=2) as host:
        await host.db.read(rows, "SELECT 1")
        relay.cut()
        with anyio.fail_after(40):  # In turn, they would take over two minutes.
            async with anyio.create_task_group() as group:
                for _ in range(200):
                    group.start_soon(fails)
        assert host.db.is_locked
        relay.mend()
        assert await host.db.read(rows, "SELECT 2") == [(2,)]


async def test_a_dead_link_holds_up_neither_cancelling_nor_closing(relay, home):
    async def closed_under():
        with anyio.CancelScope(shield=True), pytest.raises(StorageError, match="Host is closed"):
            await host.db.read(rows, "SELECT 1")

    async with anyio.create_task_group() as group, parts(relay.url, home, lease=3600) as host:
        await host.hosts.join()
        relay.cut()
        with anyio.move_on_after(0.1) as scope:
            await host.db.write(rows, "SELECT 1")
        assert scope.cancelled_caught
        group.start_soon(closed_under)


async def test_a_write_waits_for_a_lock_unless_it_is_in_a_hurry(postgres_url, home):
    async with parts(postgres_url, home, lease=2) as host, anyio.create_task_group() as group:
        await host.db.read(rows, "SELECT 1")
        with locked(postgres_url, "leases"):
            group.start_soon(host.db.write, rows, "DELETE FROM leases")
            with (
                pytest.raises(StorageError, match="another program holds a lock"),
                host.db.insisting(lambda: True),
            ):
                await host.db.write(rows, "DELETE FROM leases")
            assert host.db.is_locked


async def test_a_deadlock_is_tried_again(postgres_url, home):
    both = threading.Barrier(2)
    tries = []

    def lock(connection, first, second):
        tries.append(first)
        connection.execute("SET LOCAL deadlock_timeout = 10")
        connection.execute(f"SELECT pg_advisory_xact_lock({first})")
        if tries.count(first) == 1:
            both.wait()
        connection.execute(f"SELECT pg_advisory_xact_lock({second})")

    async with parts(postgres_url, home) as host, anyio.create_task_group() as group:
        group.start_soon(host.db.write, lock, 1, 2)
        group.start_soon(host.db.write, lock, 2, 1)
    assert len(tries) > 2


@pytest.mark.parametrize("frozen", ["between statements", "in a pipeline", "in a result"])
@only_on("trio")
async def test_a_frozen_writer_loses_its_locks(postgres_url, home, frozen):
    has_lock, thawed = threading.Event(), threading.Event()

    def freeze(connection):
        connection.execute("SELECT pg_advisory_xact_lock(1)")
        if thawed.is_set():  # This is the second try.
            return
        with connection.pipeline() if frozen == "in a pipeline" else nullcontext():
            if frozen == "in a result":
                connection.pgconn.send_query(b"SELECT repeat('x', 50000000)")
            else:
                connection.execute("SELECT 1").fetchall()
            has_lock.set()
            thawed.wait()

    async with (
        parts(postgres_url, home, lease=2) as sleeper,
        parts(postgres_url, home, lease=6) as other,
        anyio.create_task_group() as group,
    ):
        group.start_soon(sleeper.db.write, freeze)
        try:
            await run_in_thread(has_lock.wait)
            await other.db.write(rows, "SELECT pg_advisory_xact_lock(1)")
        finally:
            thawed.set()


def notify(connection, *topics):
    connection.topics += topics


@asynccontextmanager
async def listening(host):
    """The topics that a host hears."""
    heard = []
    async with anyio.create_task_group() as group:
        group.start_soon(host.hosts.listen, heard.append)
        yield heard
        group.cancel_scope.cancel()


async def test_topics_are_heard_once_committed_also_after_a_lost_link(postgres_url, relay, home):
    def notify_and_fail(connection):
        notify(connection, "never")
        raise KeyError

    many = [f"{number:072}" for number in range(300)]
    async with (
        parts(postgres_url, home) as sender,
        parts(relay.url, home, lease=2) as hearer,
        listening(sender) as own,
        listening(hearer) as heard,
    ):
        await wait_until(lambda: "work" in heard and "work" in own)
        with pytest.raises(KeyError):
            await sender.db.write(notify_and_fail)
        await sender.db.write(notify, "it's-100%", *many)
        await wait_until(lambda: many[-1] in heard)
        assert heard[3:] == own[3:] == ["it's-100%", *many]
        heard.clear()
        relay.strand()
        await wait_until(lambda: "work" in heard)
        await sender.db.write(notify, "again")
        await wait_until(lambda: "again" in heard)


async def test_nothing_is_left_on_a_poolers_connections(postgres_url, home):
    left = (
        "SELECT (SELECT count(*) FROM pg_listening_channels()),"
        " (SELECT count(*) FROM pg_prepared_statements), current_setting('statement_timeout')"
    )
    with PgBouncer(postgres_url, pool_size=1) as pooler:
        async with parts(pooler.url, home) as host, listening(host) as heard:
            for _ in range(10):
                (await host.leases.acquire("s", never_waits)).release()
            await host.db.write(notify, "own")
            assert (heard[-1], host.db.is_pooled) == ("own", True)
            assert sql(pooler.url, left) == [(0, 0, "0")]


async def test_a_fork_cannot_touch_its_parents_connections_or_leases(postgres_url, home):
    async with parts(postgres_url, home) as host:
        lease = await host.leases.acquire("s", never_waits)
        backend = await host.db.read(rows, "SELECT pg_backend_pid()")
        connection = await host.db.read(lambda connection: connection)
        if not (pid := os.fork()):
            try:
                lease.release()
                connection.close()
                host.hosts.heartbeat.close()
                host.db.require_usable()
            except StorageError as error:
                os._exit("before a fork" not in error.message)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        assert await host.db.read(rows, "SELECT pg_backend_pid()") == backend
        assert await host.leases.is_held("s")


@only_on("asyncio")
async def test_a_pipeline_that_fails_leaves_no_statement_wrongly_prepared(postgres_url, home):
    """Older releases of psycopg took a statement for prepared that the server had skipped."""

    def divide(connection, divisor):
        with connection.pipeline():
            connection.execute("SELECT pg_sleep(0.1)")  # So that all are sent before the failure.
            connection.execute("SELECT 1 / %s", [divisor])
            return connection.execute("SELECT 7").fetchall()

    async with parts(postgres_url, home) as host:
        for _ in range(2):  # The second failure comes just as the statement is to be prepared.
            with pytest.raises(StorageError, match="division by zero"):
                await host.db.write(divide, 0)
            assert [await host.db.write(divide, 1) for _ in range(2)] == [[(7,)]] * 2


@only_on("asyncio")
async def test_a_lock_that_keeps_one_write_out_fails_no_other_that_is_in_a_hurry(
    postgres_url, home
):
    async def write_in_a_hurry():
        began_at = anyio.current_time()
        try:
            with host.db.insisting(lambda: True):
                await host.db.write(rows, "SELECT pg_sleep(0.02)")
        except StorageError:
            assert anyio.current_time() - began_at >= 0.5  # The machine is that busy.

    async with parts(postgres_url, home, lease=60) as host, anyio.create_task_group() as group:
        await host.db.read(rows, "SELECT 1")
        with locked(postgres_url, "leases"):
            group.start_soon(host.db.write, rows, "DELETE FROM leases")
            until = anyio.current_time() + 2.5  # That write is refused once a second.
            while anyio.current_time() < until:
                await write_in_a_hurry()


async def test_no_thread_is_still_logging_in_once_the_database_has_closed(
    postgres_url, home, monkeypatch
):
    """If the program exited then, OpenSSL would be shut down under that thread, which crashes."""

    def connect_slowly(**parameters):
        steps.append("began")
        while not host.db.server.is_closed:
            time.sleep(0.1)
        time.sleep(0.1)
        connection = connect(**parameters)
        steps.append("ended")
        return connection

    connect, steps = Connection.connect, []
    monkeypatch.setattr(Connection, "connect", connect_slowly)
    monkeypatch.setattr("harness_host.store._postgres._server._CLOSE_SECONDS", 60)
    async with parts(postgres_url, home) as host, listening(host):
        await wait_until(lambda: steps)
    assert steps == ["began", "ended"]
    with pytest.raises(StorageError, match="Host is closed"):
        host.db.server.connect()
