"""PostgreSQL runs many writes at once, where SQLite has one writer at a time."""

import json
import subprocess
import sys
import threading
from contextlib import ExitStack

import anyio
import pytest

import programs
from each_store import database, postgres_only
from harness_host.store._postgres import _writing
from harness_host.store._turn_records import Changes, ClaimLostError, NewTurn
from harness_protocol import Entry
from stores.calls import HUGE, begin, claim_on, end, eventually, said, submit, work_on
from stores.racer import MESSAGES, ORDERLY

pytestmark = [pytest.mark.anyio, postgres_only]


def sql(query):
    with database() as db:
        return db.execute(query).fetchall()


async def has_waiter():
    return bool(sql("SELECT FROM pg_locks WHERE NOT granted"))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_many_processes_double_nothing_keep_the_order_and_never_deadlock(
    store, store_url, home
):
    deadlocks = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
    before = sql(deadlocks)
    url = f"{store_url}?options=-cdeadlock_timeout%3D20ms"  # Or our lock timeout would come first.
    with ExitStack() as stack:
        racers = []
        for n, loop in enumerate(["asyncio", "trio"] * 2):
            racer = subprocess.Popen(
                [sys.executable, "-m", "stores.racer", loop, url, home, f"p{n}"],
                cwd=programs.ROOT / "tests",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            racers.append(stack.enter_context(racer))
            stack.callback(racer.kill)
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.close()
        told = [json.loads(line) for racer in racers for line in racer.stdout]
        assert [racer.wait() for racer in racers] == [0] * 4
    sent = sorted({tuple(line[1:]) for line in told if line[0] == "sent"})
    assert [each[:2] for each in sent] == [(key, n) for key in ORDERLY for n in range(MESSAGES)]
    assert sorted(line[1] for line in told if line[0] == "ran") == sorted(id for *_, id in sent)
    for key in ORDERLY:
        # Each answer is the count of the entries that came before its turn.
        expected = [text for at, n, id in sent if at == key for text in (id, str(2 * n))]
        assert [entry.text for entry in await store.transcript(key, archived=True)] == expected
    assert sql(deadlocks) == before  # The store would have tried again, and so have hidden one.


async def test_a_takeover_waits_for_a_write_that_has_passed_the_fence(store, connect, monkeypatch):
    def apply(*arguments, real=_writing._apply):
        anyio.from_thread.run_sync(has_passed.set)
        may_commit.wait()
        real(*arguments)

    async def take():
        taken.append(await store.turns.saved(await claim_on(store, "a")))

    has_passed, may_commit, taken = anyio.Event(), threading.Event(), []
    await submit(store, "a")
    claim = await work_on(old := connect(), "a")
    await store.hosts.join()
    monkeypatch.setattr(_writing, "_apply", apply)
    async with anyio.create_task_group() as group:
        try:
            group.start_soon(old.turns.write, claim, Changes(acted=True))
            await has_passed.wait()
            sql(f"DELETE FROM hosts WHERE id = '{await old.hosts.join()}' RETURNING id")
            group.start_soon(take)
            await eventually(has_waiter, True)
        finally:
            may_commit.set()
    assert taken[0].turn.has_acted


async def test_a_write_that_waits_for_its_session_sees_that_its_lease_has_ended(store, connect):
    async def write():
        with pytest.raises(ClaimLostError):
            await old.turns.write(claim, Changes(entries={1: Entry("assistant", "late")}))

    await submit(store, "a")
    claim = await work_on(old := connect(), "a")
    async with anyio.create_task_group() as group:
        with database() as db, db.transaction():
            db.execute("SELECT FROM sessions FOR UPDATE")
            group.start_soon(write)
            await eventually(has_waiter, True)
            sql("UPDATE hosts SET expires_at = now() RETURNING id")
    assert [entry.text for entry in await store.transcript("s", archived=True)] == ["a"]


async def test_a_session_that_is_locked_holds_up_no_other(store):
    async def other_session():
        await end(store, await begin(store, "other", key="t", entries=said(HUGE)))
        await store.fork("t", "f", None)
        await store.wipe(await store.hide("t"))

    claim = await begin(store, "a")
    async with anyio.create_task_group() as group:
        with database() as db, db.transaction():
            db.execute("SELECT FROM sessions FOR UPDATE")
            group.start_soon(store.turns.write, claim, Changes(entries=said(HUGE)))
            for n in range(40):
                group.start_soon(submit, store, f"queued {n}")
            await eventually(has_waiter, True)
            await other_session()
            assert len(sql("SELECT FROM pg_locks WHERE NOT granted")) <= 1
    assert len(await store.turns.unended("s")) == 41


async def test_a_caller_who_could_not_tell_the_outcome_may_store_a_turn_again(store):
    turn = NewTurn(id="a", session="s", idempotency="k", alone=True)
    claim = await store.turns.add(turn, said("a"))
    assert await store.turns.add(turn, said("a")) == claim == await begin(store, "a")
    await submit(store, "b")
    running = await work_on(store, "b")
    await submit(store, "b")
    assert await end(store, running)
    assert [entry.text for entry in await store.transcript("s", archived=True)] == ["a", "b"]
