"""A pool's first child can be spawned ahead of the lease that wants it."""

import os
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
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

        def make(*command):
            made.append(Client(context, settings, *command))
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


async def test_the_borrower_hears_why_it_exited_before_it_was_greeted():
    command = [sys.executable, "-IS", "-c", "raise SystemExit('bad settings')"]
    async with open_pool() as (pool, make, made):
        pool.spawn_first("", partial(make, command))
        os.waitid(os.P_PID, guardian_of(made[0]).pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(errors.HandshakeError, match=r"status 1; its stderr ends:\nbad sett"):
            async with pool.lease("", make):
                pass


async def test_it_is_replaced_if_its_origin_changes_before_the_lease():
    async with open_pool(max_children=1) as (pool, make, made):
        pool.spawn_first("", make)
        guardian, login = guardian_of(made[0]), ["old"]
        made[0].origin.add(lambda: login[0])
        login[0] = "new"
        async with pool.lease("", make) as client:
            assert client is made[1]
            assert not guardian.is_running()


async def test_a_borrower_that_is_cancelled_at_once_leaves_it_to_the_next():
    async with open_pool() as (pool, make, made):
        pool.spawn_first("", make)
        with anyio.move_on_after(0):
            async with pool.lease("", make):
                pytest.fail("it was lent before it was greeted")
        async with pool.lease("", make) as client:
            assert made == [client]
