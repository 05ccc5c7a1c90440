"""A launcher whose host has its turns under a lease in PostgreSQL."""

from contextlib import closing

import anyio
import pytest

from harness_host import Host, errors
from launcher.support import teller_config
from launcher.test_link import BUSY, at_work, programs_among
from postgres.support import Relay, sql, store_at
from processes import wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]

LEASE = 10
SECONDS_LEFT = "SELECT extract(epoch FROM max(expires_at) - now()) FROM harness_host.hosts"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def relay(postgres_url):
    with closing(Relay(postgres_url)) as relay:
        yield relay


@pytest.fixture
def config(far, relay):
    config = far.behind(teller_config(workspace="~/project", access="full"))
    return config | store_at(relay.url, LEASE)


async def test_the_far_side_stops_within_the_lease_though_its_link_fails_last(
    far, config, relay, postgres_url
):
    def seconds_left():
        return sql(postgres_url, SECONDS_LEFT)[0][0]

    async with Host(config) as host:
        turn = await host.session("s").start(BUSY)
        processes = await at_work(far)
        relay.cut()
        await wait_until(lambda: seconds_left() < LEASE / 2)
        far.cut()
        await wait_until(lambda: seconds_left() < 0)
        assert programs_among(processes) == []
        relay.mend()
        with pytest.raises(errors.HostError):
            await turn.wait()


async def test_a_short_outage_of_both_costs_nothing(far, config, relay):
    async with Host(config) as host:
        turn = await host.session("s").start("until [ -e go ]; do sleep 0.1; done")
        await at_work(far)
        relay.cut()
        far.cut()
        await anyio.sleep(3)
        far.mend()
        relay.mend()
        await anyio.sleep(LEASE - 3)
        (far.workspace / "go").touch()
        assert (await turn.wait()).status == "completed"
