"""A pool's first child can be spawned ahead of the lease that wants it."""

from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from harness_protocol import HarnessContext, HarnessSettings, errors, open_tasks
from harness_protocol.transport import Pool
from transport.test_connection import Client

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def open_pool(**settings):
    async with open_tasks() as tasks:
        context, made = HarnessContext(state_dir=Path(), tasks=tasks), []
        pool = Pool(context, settings := HarnessSettings(**settings))

        def make():
            made.append(Client(context, settings))
            return made[-1]

        try:
            yield pool, make, made
        finally:
            await pool.aclose()


def guardian_of(client):
    return psutil.Process(client._child._guardian.pid)


@pytest.mark.parametrize("idle_seconds", [0, 600])
async def test_it_runs_before_any_await_and_is_the_one_that_is_lent(idle_seconds):
    async with open_pool(idle_seconds=idle_seconds) as (pool, make, made):
        pool.spawn_first("", make)
        guardian = guardian_of(made[0])
        pool.spawn_first("", make)
        async with pool.lease("", make) as client:
            assert await client.request("hello", 7, int) == 7
            assert (made, guardian_of(client)) == ([client], guardian)


async def test_it_ends_with_the_pool_though_nobody_greeted_it():
    async with open_pool() as (pool, make, made):
        pool.spawn_first("", make)
        guardian = guardian_of(made[0])
    assert not guardian.is_running()
    pool.spawn_first("", make)
    assert len(made) == 1


async def test_a_failure_to_spawn_it_goes_to_the_borrower():
    async with open_pool(env={"NAME": "\0"}) as (pool, make, made):
        pool.spawn_first("", make)
        with pytest.raises(errors.HandshakeError, match="cannot start"):
            async with pool.lease("", make):
                pass
        assert len(made) == 1
