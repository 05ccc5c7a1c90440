"""Ways in which a session's line of turns could come to a stop, and does not."""

import asyncio
import shutil
from contextlib import suppress
from types import SimpleNamespace

import anyio
import pytest

from durable.support import PIN, client, on_disk, parked, refund_tool, until, worker
from each_store import ON_EACH_STORE, is_postgres, sqlite_only
from harness_host import DEFER, errors, events
from harness_host.store._postgres._turns import PostgresTurns
from harness_host.store._sqlite._turns import SqliteTurns
from harness_host.store._turn_records import Changes
from harness_host.turns import _runner
from puppet import Hold, Puppet, echo, host_of

pytestmark = ON_EACH_STORE

LARGE = "word " * 200_000  # It is stored in several commits.


def after(monkeypatch, method, then):
    """Await `then` once, right after that method of the store."""

    async def patched(*arguments, **options):
        monkeypatch.setattr(turns, method, real)
        outcome = await real(*arguments, **options)
        await then()
        return outcome

    turns = PostgresTurns if is_postgres() else SqliteTurns
    real = getattr(turns, method)
    monkeypatch.setattr(turns, method, patched)


@pytest.mark.parametrize(("way", "key"), [("submit", "k"), ("run", None)])
@sqlite_only
async def test_a_message_that_could_not_be_stored_whole_holds_up_no_retry(way, key, monkeypatch):
    async with worker(echo) as host:
        session = host.session("s")
        await host.sessions()
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
            with pytest.raises(errors.StorageError, match="too full"):
                await getattr(session, way)(LARGE, idempotency_key=key)
        assert (
            await (await session.submit(LARGE, idempotency_key=key)).wait()
        ).status == "completed"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncios_own_cancellation_strands_no_claim(monkeypatch):
    async def cancel_after(method, work):
        async def cancel():
            task.cancel()
            await asyncio.sleep(0)

        after(monkeypatch, method, cancel)
        with suppress(asyncio.CancelledError):
            await (task := asyncio.create_task(work))
        assert task.cancelled()

    async with client() as web:
        await cancel_after("add", web.session("s").submit(LARGE, idempotency_key="k"))
        turn = await web.session("s").submit(LARGE, idempotency_key="k")
        await cancel_after("take", turn.interrupt())
        assert (await turn.wait()).status == "interrupted"


async def test_a_delete_in_the_middle_of_a_submit_leaves_the_turn_its_message(monkeypatch):
    async with client() as web, client() as other:
        after(monkeypatch, "add", lambda: other._store.hide("s"))
        turn = await web.session("s").submit(LARGE)
        async with worker(echo):
            is_whole = (await turn.wait()).text == f"re: {LARGE}"
    assert is_whole


async def test_direct_turns_that_are_stored_out_of_order_do_not_deadlock_with_a_submit(monkeypatch):
    async def resolve(config, spec, handlers, real=_runner.resolve):
        if spec.prompt == "first":
            is_in_line.set()
            await submitted.wait()
        return await real(config, spec, handlers)

    is_in_line, submitted = anyio.Event(), anyio.Event()
    monkeypatch.setattr(_runner, "resolve", resolve)
    async with worker(puppet := Puppet()) as host, anyio.create_task_group() as group:
        session = host.session("s")
        group.start_soon(session.run, "first")
        await is_in_line.wait()
        group.start_soon(lambda: session.run("second", idempotency_key="k"))
        while not await host.sessions():
            pass
        turn = await session.submit("third")
        submitted.set()
        await turn.wait()
    assert [attempt.prompt for attempt in puppet.attempts] == ["first", "second", "third"]


async def test_a_turn_that_was_overtaken_takes_no_slot_while_it_waits():
    async with host_of(Puppet(hold := Hold())) as web:
        overtaken = await web.session("a").submit("hi")
        await web.session("a").start("hold")
        await hold.reached.wait()
        async with worker(echo, concurrency=1):
            await (await web.session("b").submit("hi")).wait()
            hold.release.set()
            assert (await overtaken.wait()).status == "completed"


async def test_a_turn_that_waits_for_another_leaves_it_a_slot():
    async def play(attempt, link):
        if attempt.prompt == "outer":
            await (await host.session("inner").submit("inner")).wait()
        await echo(attempt, link)

    async with worker(play, concurrency=1) as host:
        assert (await (await host.session("s").submit("outer")).wait()).text == "re: outer"


async def test_only_keys_are_masked_in_what_is_sent_to_a_stored_turn(home):
    async def play(attempt, link):
        if attempt.prompt == "pin":
            await link.ask([PIN])
            is_held.set()
            await anyio.sleep_forever()
        await echo(attempt, link)

    is_held, config = anyio.Event(), {"models": {"providers": {"puppet": {"apiKey": "sk-zebra-1"}}}}
    async with worker(play, config=config, ask=lambda _: "1234", concurrency=1) as host:
        holder = await host.session("ada").submit("pin")
        await is_held.wait()
        turn = await host.session("bob").submit("order 912345")
        assert await turn.steer("1234, sk-zebra-1")
        assert b"zebra" not in on_disk(home)
        await holder.interrupt()
        assert (await turn.wait()).text == "re: order 912345\n\n1234, [redacted]"


async def test_a_worker_that_loses_an_answered_turn_is_fit_to_take_it_again(caplog):
    async def lose_the_claim(new, claim, *arguments, **options):
        del turns.begin
        await turns.release(claim, Changes())
        await turns.release((await turns.take(claim.id))[0], Changes())
        return await turns.begin(new, claim, *arguments, **options)

    async with worker(tools=[refund_tool(ran := [])], approve=DEFER, park=0) as host:
        turn = await host.session("s").submit("refund 7")
        request = await until(turn, events.ApprovalRequested)
        await parked(host, turn)
        turns = host._store.turns
        turns.begin = lose_the_claim
        await host.answer(request.id, True)
        await turn.wait()
    assert ran == [7]
    assert "left to another worker" not in caplog.text
