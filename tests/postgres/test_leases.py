"""The leases of hosts and of sessions."""

from contextlib import AsyncExitStack

import anyio
import anyio.lowlevel
import pytest

from harness_host.store._turn_records import ClaimLostError
from postgres.support import end_leases, never_waits, only_on, parts, sql
from processes import wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]

waits = anyio.lowlevel.checkpoint


def ids(url, table="live_hosts"):
    return {id for (id,) in sql(url, f"SELECT id FROM harness_host.{table}")}


def places(url):
    return len(sql(url, "SELECT token FROM harness_host.leases"))


async def test_a_session_has_one_holder_at_a_time(postgres_url, home):
    holders, counts = set(), []

    async def contend(host):
        for _ in range(6):
            lease = await host.leases.acquire("s\0\ud800" * 5000, waits)
            holders.add(lease)
            await anyio.sleep(0.002)
            counts.append(len(holders))
            holders.remove(lease)
            lease.release()

    async with AsyncExitStack() as stack:
        hosts = [await stack.enter_async_context(parts(postgres_url, home)) for _ in range(3)]
        async with anyio.create_task_group() as group:
            for host in hosts * 2:
                group.start_soon(contend, host)
    assert counts == [1] * 36


async def test_those_who_wait_come_before_the_holders_next_turn(postgres_url, home):
    order = []

    async def take(name):
        async with parts(postgres_url, home) as host:
            await host.leases.acquire("s", waits)
            order.append(name)

    async with parts(postgres_url, home) as busy, anyio.create_task_group() as group:
        lease = await busy.leases.acquire("s", never_waits)
        for count, name in enumerate(["first", "second"], 2):
            group.start_soon(take, name)
            await wait_until(lambda count=count: places(postgres_url) == count)
        lease.release()
        await busy.leases.acquire("s", waits)
        assert order == ["first", "second"]


async def test_one_who_gives_up_leaves_the_line(postgres_url, home):
    async with parts(postgres_url, home / "a") as one, parts(postgres_url, home / "b") as other:
        await one.leases.acquire("s", never_waits)
        with pytest.raises(AssertionError, match="busy"):
            await other.leases.acquire("s", never_waits)
        await wait_until(lambda: places(postgres_url) == 1)
        assert await other.leases.is_held("s")
        assert await one.leases.is_held_here("s")
        assert not await other.leases.is_held_here("s")


@only_on("asyncio")
async def test_a_release_counts_here_at_once_and_outlasts_an_outage(postgres_url, relay, home):
    async with parts(relay.url, home, lease=12) as host:
        for _ in range(50):
            (await host.leases.acquire("s", never_waits)).release()
            assert not await host.leases.is_held("s")
        lease = await host.leases.acquire("s", never_waits)
        relay.strand()
        lease.release()
        await wait_until(lambda: places(postgres_url) == 0)
        assert host.hosts.losses == 0


async def test_a_lease_whose_reply_was_lost_is_taken_once(postgres_url, relay, home):
    async with parts(relay.url, home) as host:
        relay.lose_commits_of(b"INSERT INTO leases")
        await host.leases.acquire("s", never_waits)
        assert (relay.lost_commits, places(postgres_url)) == (1, 1)


async def test_a_clean_close_gives_everything_up_at_once(postgres_url, home):
    async with parts(postgres_url, home / "a") as other:
        async with parts(postgres_url, home / "b", lease=3600) as host:
            await host.leases.acquire("s", never_waits)
            with host.hosts.working():
                assert await host.hosts.has_worker()
                while not await other.hosts.has_worker():
                    await anyio.sleep(0.02)
                assert await other.hosts.worker_nodes() == {host.hosts.node}
            assert not await host.hosts.has_worker()
        assert ids(postgres_url, "hosts") == set()
        await other.leases.acquire("s", never_waits)


@only_on("trio")
async def test_a_host_that_is_cut_off_knows_before_its_session_moves(postgres_url, relay, home):
    async with (
        parts(relay.url, home, lease=3) as host,
        parts(postgres_url, home) as other,
    ):
        await host.leases.acquire("s", never_waits)
        first_id = await host.hosts.join()
        relay.cut()
        await other.leases.acquire("s", waits)
        assert host.hosts.losses == 1
        relay.mend()
        assert (id := await host.hosts.join()) != first_id
        assert ids(postgres_url, "hosts") == {id, await other.hosts.join()}


async def test_a_lease_that_the_server_has_ended_is_not_revived(postgres_url, home, caplog):
    async with parts(postgres_url, home) as host:
        first_id = await host.hosts.join()
        with host.db.insisting(lambda: False):
            end_leases(postgres_url)
            await wait_until(lambda: ids(postgres_url))
            with pytest.raises(ClaimLostError, match="lost its lease"):
                await host.hosts.join()
        assert ids(postgres_url) == {await host.hosts.join()} != {first_id}
        assert host.hosts.losses == 1
    assert "lost its lease" in caplog.text


async def test_the_rows_of_dead_hosts_are_removed(postgres_url, home):
    async with parts(postgres_url, home) as host:
        await host.hosts.has_worker()
        sql(postgres_url, "INSERT INTO harness_host.hosts VALUES ('dead', 'node', true, now())")
        sql(postgres_url, "INSERT INTO harness_host.leases VALUES ('dead', 1, '')")
        assert not await host.hosts.has_worker()
        id = await host.hosts.join()
        await wait_until(lambda: ids(postgres_url, "hosts") == {id})
        assert places(postgres_url) == 0
