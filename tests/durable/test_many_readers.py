"""A crowd of readers costs the store about what one does, and none of them can harm another."""

from collections import Counter

import anyio
import pytest

from durable.support import client, log_of, worker
from each_store import ON_EACH_STORE
from harness_host import events
from harness_host.server._remote import Remote
from harness_protocol.errors import StorageError
from processes import wait_until
from puppet import Hold

pytestmark = ON_EACH_STORE

CROWD = 300


def count_queries(host):
    """Count the host's reads and claims of turns, apart from the poll, which depends on time."""
    counts, turns = Counter(), host._store.turns

    def counting(name, query):
        async def counted(*args, **options):
            counts[name] += 1
            return await query(*args, **options)

        return counted

    finder = host._tracker._finder
    for name in ("log", "result", "take"):
        setattr(turns, name, counting(name, getattr(turns, name)))
    finder._find = counting("find", finder._find)
    return counts


def hold_finds(host):
    """Keep the result of the host's next `find` back until the second event is set."""
    find, has_read, release = host._store.turns.find, anyio.Event(), anyio.Event()

    async def held(ids):
        host._store.turns.find = find
        found = await find(ids)
        has_read.set()
        await release.wait()
        return found

    host._store.turns.find = held
    return has_read, release


def readers(host):
    return sum(1 + len(call.waiting) for call in host._tracker._pages._open.values())


async def test_the_readers_of_one_turn_share_their_queries_and_each_gets_every_event():
    async def play(attempt, host):
        for n in range(5):
            host.emit(events.Message(str(n), f"part {n}", "commentary"))
            await wait_until(lambda: seen[f"part {n}"] == CROWD)  # noqa: B023

    async def read():
        log = []
        async for seq, event in (await web.turn(turn.id)).events():
            log.append((seq, event))
            seen[isinstance(event, events.Message) and event.text] += 1
            await anyio.lowlevel.checkpoint()  # As sending it somewhere would.
        logs.append(log)

    async def wait():
        results.append((await (await web.turn(turn.id)).wait()).status)

    logs, results, seen = [], [], Counter()
    async with client() as web:
        turn = await web.session("s").submit("talk")
        counts = count_queries(web)
        async with anyio.create_task_group() as group:
            for _ in range(CROWD):
                group.start_soon(read)
                group.start_soon(wait)
            await wait_until(lambda: readers(web) == CROWD)
            async with worker(play):
                await wait_until(lambda: len(logs) == CROWD)
        assert counts.total() < 80, counts
        assert logs == [[pair async for pair in turn.events()]] * CROWD
        assert results == ["completed"] * CROWD
        assert web._tracker._pages._open == web._tracker._pages._handing_out == {}


async def test_the_readers_of_many_turns_find_them_together():
    async def read(id):
        ends.append((await log_of(await web.turn(id)))[-1].result.status)

    ends = []
    async with client() as web, anyio.create_task_group() as group:
        turns = [await web.session(str(n)).submit("wait") for n in range(60)]
        counts = count_queries(web)
        for turn in turns:
            group.start_soon(read, turn.id)
        await wait_until(lambda: len(web._tracker._seen) == len(turns))
        assert counts.total() < 12, counts
        await turns[0].interrupt()
        await wait_until(lambda: ends)
        assert (ends, counts["log"]) == (["interrupted"], 1)
        group.cancel_scope.cancel()


async def test_remote_callers_that_arrive_together_share_their_queries():
    async def arrive():
        found.append((await Remote(web, "acme:").turn(turn.id)).id)

    async def counted(ids):
        queries.append(ids)
        return await find(ids)

    found, queries = [], []
    async with client() as web:
        turn = await web.session("acme:1").submit("wait")
        find, web._store.turns.find = web._store.turns.find, counted
        async with anyio.create_task_group() as group:
            for _ in range(CROWD):
                group.start_soon(arrive)
    assert found == [turn.id] * CROWD
    assert len(queries) < 12


async def test_a_crowd_that_finds_a_turn_abandoned_claims_it_once_to_end_it():
    async def look():
        states.append(await turn.state())

    states = []
    async with client() as web:
        turn = await web.session("s").submit("never run")
        await web._store.inbox.interrupt(turn.id)
        counts = count_queries(web)
        async with anyio.create_task_group() as group:
            for _ in range(CROWD):
                group.start_soon(look)
        assert (turn.result.status, len(states)) == ("interrupted", CROWD)
        assert counts["take"] <= 2


async def test_readers_go_on_when_the_one_that_reads_for_them_leaves():
    async def read(scope):
        with scope:
            ends.append((await log_of(turn))[-1].result.status)

    ends, scopes = [], [anyio.CancelScope() for _ in range(5)]
    async with worker(hold := Hold()) as host, anyio.create_task_group() as group:
        await host.session("s").submit("hold")
        turn = await host.session("s").submit("next")
        for count, scope in enumerate(scopes, 1):
            group.start_soon(read, scope)
            await wait_until(lambda: readers(host) == count)  # noqa: B023
        for leaving in (0, 1, 3):  # The second leaves just as the work is passed on to it.
            scopes[leaving].cancel()
        await wait_until(lambda: readers(host) == 2)
        hold.release.set()
        await wait_until(lambda: len(ends) == 2)
    assert ends == ["completed"] * 2


async def test_a_reader_that_stops_reading_holds_up_no_other():
    async with worker(hold := Hold()) as host:
        turn = await host.session("s").submit("hold")
        stalled, other = turn.events(), turn.events()
        async with anyio.create_task_group() as group:
            group.start_soon(stalled.__anext__)
            group.start_soon(other.__anext__)
        hold.release.set()
        rest = [pair async for pair in other]
        assert rest[-1][1].result.status == "completed"
        assert [pair async for pair in stalled] == rest


async def test_a_look_is_never_answered_by_a_query_that_began_before_it():
    async with client() as web, client() as other, anyio.create_task_group() as group:
        turn = await web.session("s").submit("wait")
        has_read, release = hold_finds(web)
        group.start_soon(turn.state)
        await has_read.wait()
        await (await other.turn(turn.id)).interrupt()
        # Nor does it wait for good behind one that hangs.
        assert await (await web.turn(turn.id)).state() == "ended"
        release.set()


async def test_callers_go_on_when_the_one_that_finds_for_them_is_cancelled():
    async def look(scope):
        with scope:
            states.append(await turn.state())

    states = []
    async with client() as web:
        turn = await web.session("s").submit("wait")
        has_read, release = hold_finds(web)
        async with anyio.create_task_group() as group:
            group.start_soon(look, anyio.CancelScope())
            await has_read.wait()
            group.start_soon(look, leader := anyio.CancelScope())
            await anyio.wait_all_tasks_blocked()
            group.start_soon(look, anyio.CancelScope())
            await anyio.wait_all_tasks_blocked()
            leader.cancel()
            release.set()
    assert len(states) >= 2
    assert set(states) == {"queued"}


async def test_a_turn_that_cannot_be_read_fails_only_its_own_readers():
    async def failing(ids):
        if bad.id in ids:
            await anyio.lowlevel.checkpoint()
            raise StorageError("a damaged row")
        return await find(ids)

    async def read_bad():
        with pytest.raises(StorageError, match="damaged"):
            await log_of(bad)

    async def look_at_good():
        assert await good.state() == "queued"

    async with client() as web:
        good, bad = [await web.session(key).submit("wait") for key in "ab"]
        find, web._store.turns.find = web._store.turns.find, failing
        async with anyio.create_task_group() as group:
            for _ in range(10):
                group.start_soon(look_at_good)
                group.start_soon(read_bad)
