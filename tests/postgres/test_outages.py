"""What becomes of turns when PostgreSQL is away, or when their host loses its lease."""

import math
import signal
from contextlib import asynccontextmanager

import anyio
import psutil
import pytest

from durable.support import client, log_of, process, refund_tool, until, worker
from embedded.support import configured
from harness_host import DEFER, Host, errors, events, tool
from harness_host.store._postgres import _writing
from harness_host.store._turn_records import Changes, ClaimLostError, UnsureClaimError
from harness_host.testing import ScriptedModel, patch, say
from harness_host.turns import _scheduler
from harness_protocol import ToolCall
from harness_protocol.transport import Child
from postgres.support import end_leases, only_on, sql, store_at
from processes import is_running, wait_until
from puppet import Hold, Puppet, echo, host_of, of_type
from servers import PASSWORD, PgBouncer, Postgres

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]


class Busy:
    """Turns that wait for `go`, and then say something and call a tool."""

    def __init__(self):
        self.puppet, self.go, self.ran = Puppet(self.play), anyio.Event(), []

        @tool
        async def act(who: str) -> str:
            """Act."""
            self.ran.append(who)
            return "done"

        self.tools = [act]

    async def play(self, attempt, host):
        host.emit(events.Notice("began"))
        await self.go.wait()
        host.emit(events.TextDelta("m", "re: "))
        if attempt.prompt != "quiet":
            await host.call_tool(ToolCall("c", "act", {"who": attempt.prompt}))
        await echo(attempt, host)


@asynccontextmanager
async def surviving(url, other_url, lease):
    """Turns of every kind, with their readers, which must outlast the outage in the block.

    The block gets a function that lets them go on. A worker at `other_url` waits for a chance.
    """
    busy, rival, logs = Busy(), Puppet(), []

    async def read(id):
        logs.append(await log_of(await web.turn(id)))

    config = store_at(url, lease)
    async with (
        worker(busy.puppet, tools=busy.tools, config=config) as host,
        client(config=config) as web,
    ):
        turns = [await web.session("a").submit("submitted")]
        turns += [await host.session(text).start(text) for text in ("started", "quiet")]
        for turn in turns:
            await until(turn, events.Notice)
        turns.append(await host.session("started").start("queued"))
        async with (
            worker(rival, config=store_at(other_url, lease)) as other,
            anyio.create_task_group() as readers,
        ):
            while (await other.turn(turns[0].id)) and not other._store.hosts.heartbeat.id:
                await anyio.sleep(0.02)
            for turn in turns:
                readers.start_soon(read, turn.id)
            await anyio.wait_all_tasks_blocked()
            yield busy.go.set
        texts = [(await turn.wait()).text for turn in turns]
        assert (await (await web.session("a").submit("quiet")).wait()).text == "re: quiet"
    assert texts == ["re: submitted", "re: started", "re: quiet", "re: queued"]
    assert sorted(log[-1].result.text for log in logs) == sorted(texts)
    assert sorted(busy.ran) == ["queued", "started", "submitted"]
    assert (len(busy.puppet.attempts), rival.attempts) == (5, [])


@pytest.mark.parametrize(
    ("anyio_backend", "how"),
    [("asyncio", signal.SIGINT), ("trio", signal.SIGQUIT)],
    ids=["shutdown", "crash"],
)
async def test_a_restart_of_the_server_ends_no_turn(how, caplog):
    with Postgres() as server:
        async with surviving(server.url(), server.url(), lease=60) as go_on:
            server.stop(how)
            go_on()
            await anyio.sleep(1.5)
            server.start()
    assert caplog.messages == []


@only_on("asyncio")
async def test_a_link_that_is_dead_for_half_a_lease_ends_no_turn(postgres_url, relay, caplog):
    async with surviving(relay.url, postgres_url, lease=10) as go_on:
        relay.cut()
        go_on()
        await anyio.sleep(5)
        relay.mend()
    assert caplog.messages == []


async def test_a_long_outage_fails_callers_and_the_host_then_recovers(postgres_url, relay):
    async def fails(turn, message):
        with pytest.raises(errors.StorageError, match=message) as caught:
            await turn.wait()
        assert host._store.location in caught.value.message
        assert PASSWORD not in repr(caught.value)

    async with worker(hold := Hold(), config=store_at(relay.url, 3)) as host:
        started = await host.session("a").start("hold")
        await hold.reached.wait()
        hold.reached = anyio.Event()
        submitted = await host.session("b").submit("hold")
        await hold.reached.wait()
        relay.cut()
        async with anyio.create_task_group() as group:
            group.start_soon(fails, started, "lost its lease")
            group.start_soon(fails, submitted, "cannot use")
        assert (await host.run("a one-off")).text == "re: a one-off"
        hold.release.set()
        relay.mend()
        assert (await submitted.wait()).text == "re: hold"
        assert (await host.session("a").run("again")).text == "re: again"
        with pytest.raises(errors.CrashedError):
            await (await host.turn(started.id)).wait()


@only_on("trio")
async def test_a_host_closes_on_a_dead_link(relay):
    async with worker(hold := Hold(), config=store_at(relay.url, 3600)) as host:
        turn = await host.session("a").start("hold")
        await hold.reached.wait()
        relay.cut()
        with anyio.fail_after(60):
            await host.aclose()
        assert turn.result.error.kind == "storage"


async def test_a_turn_whose_child_the_watchdog_killed_goes_back_in_line(postgres_url, monkeypatch):
    """The harness sees its program die before the host has looked at its lease."""
    monkeypatch.setattr(_scheduler, "_LEASE_LOOK_SECONDS", 3600)
    children = []

    async def play(attempt, link):
        if children:
            return await echo(attempt, link)
        children.append(child := Child(["sleep", "600"], env={}, watchdog=host._watchdog))
        with child.stdin, child.stdout:
            await child.watch()
        raise errors.CrashedError("the program was killed")

    async with worker(play, config=store_at(postgres_url, 6)) as host:
        turn = await host.session("s").submit("hello")
        await until(turn, events.TurnStarted)
        await wait_until(lambda: children)
        end_leases(postgres_url)
        assert (await turn.wait()).text == "re: hello"
        assert [notice.kind for notice in of_type(await log_of(turn), events.Notice)] == ["retry"]


# It freezes itself in the midst of a turn, and goes straight on to a tool when it thaws.
SLEEPER = '''
import os, signal
from harness_protocol.transport import Child
from postgres.support import store_at

@tool(replay_safe=True)
async def look() -> str:
    """Look."""
    print("the tool ran", flush=True)
    return "seen"

async def play(attempt, link):
    if attempt.prompt == "hello":
        child = Child(["sleep", "600"], env={}, watchdog=host._watchdog)
        print(child._guardian.pid, flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        link.emit(events.Message("late", "from the sleeper"))
        await link.call_tool(ToolCall("c", "look"))
    await echo(attempt, link)

async def main():
    global host
    async with worker(play, tools=[look], config=store_at(sys.argv[1], 3)) as host:
        while not host._store.hosts.losses or host._scheduler.all_runners:
            await anyio.sleep(0.2)
        print((await host.session("other").run("recovered")).text, flush=True)
'''


@only_on("asyncio")
async def test_a_frozen_worker_loses_its_children_and_does_nothing_more(postgres_url):
    async with client(config=store_at(postgres_url)) as web:
        turn = await web.session("s").submit("hello")
        with process(SLEEPER, postgres_url) as sleeper:
            guardian = psutil.Process(int(sleeper.stdout.readline()))
            async with worker(echo, config=store_at(postgres_url)):
                assert (await turn.wait()).text == "re: hello"
            await wait_until(lambda: not is_running(guardian))
            before = await log_of(turn), await web.session("s").transcript()
            sleeper.send_signal(signal.SIGCONT)
            assert sleeper.stdout.read() == b"re: recovered\n"
        assert (await log_of(turn), await web.session("s").transcript()) == before


async def test_a_replay_safe_tool_does_not_run_without_the_lease(postgres_url):
    ran = []

    @tool(replay_safe=True)
    async def look() -> str:
        """Look."""
        ran.append(host._store.hosts.losses)
        return "seen"

    async def play(attempt, link):
        await link.call_tool(ToolCall("before", "look"))
        host._store.hosts.heartbeat._deadline = 0  # As in the first instant after a freeze.
        await link.call_tool(ToolCall("after", "look"))

    async with host_of(Puppet(play), tools=[look], config=store_at(postgres_url)) as host:
        with pytest.raises(errors.StorageError, match="lost its lease"):
            await host.session("s").run("hello")
    assert ran == [0]


async def test_embedded_runs_no_tool_of_its_own_without_the_lease(
    postgres_url, workspace, monkeypatch
):
    monkeypatch.setattr(_scheduler, "_LEASE_LOOK_SECONDS", 3600)

    def reply(request):
        host._store.hosts.heartbeat._deadline = 0  # As in the first instant after a freeze.
        return [patch("file", "text\n"), say("ok")]

    with ScriptedModel(default=reply) as model:
        async with Host(configured(model, **store_at(postgres_url))) as host:
            with pytest.raises(errors.StorageError, match="lost its lease"):
                await host.session("s").run("Write", workspace=workspace, access="workspace-write")
    assert list(workspace.iterdir()) == []


@only_on("asyncio")
async def test_a_turn_is_run_once_although_replies_to_its_commits_are_lost(relay):
    config, ran = store_at(relay.url), []
    async with worker(tools=[refund_tool(ran)], approve=DEFER, config=config) as host:
        relay.lose_commits_of(b"READ COMMITTED")
        for order in range(5):
            turn = await host.session("s").submit(f"Refund {order}")
            assert await host.answer((await until(turn, events.ApprovalRequested)).id, True)
            assert f"order {order} is refunded" in (await turn.wait()).text
        assert len(await host.session("s").transcript()) == 15
    assert ran == list(range(5))
    assert relay.lost_commits >= 25


async def test_the_refund_story_works_through_pgbouncer(postgres_url):
    with PgBouncer(postgres_url, pool_size=2) as pooler:
        config, ran = store_at(pooler.url), []
        async with (
            client(config=config) as web,
            worker(tools=[refund_tool(ran)], approve=DEFER, config=config),
        ):
            turn = await web.session("s").submit("Refund 7")
            await web.answer((await until(turn, events.ApprovalRequested)).id, True)
            assert "order 7 is refunded" in (await turn.wait()).text
            stopped = await web.session("s").submit("Refund 8")
            await until(stopped, events.ApprovalRequested)
            await stopped.interrupt()
            assert (await web.session("s").run("here")).text == "re: here"
            assert await web.search("refunded")
        assert ran == [7]
        assert "WARNING" not in pooler.log
    assert sql(postgres_url, "SELECT id FROM harness_host.hosts") == []


async def test_a_session_is_free_as_soon_as_its_turn_has_ended(postgres_url):
    config = store_at(postgres_url)
    async with host_of(Puppet(), config=config) as one, host_of(Puppet(), config=config) as other:
        for host in [one, one, other] * 7:
            await host.session("s").run("hello", if_busy="reject")
            assert not (await host.session("s").status()).busy


async def test_a_busy_host_stores_deltas_in_fewer_commits(postgres_url):
    async def play(attempt, link):
        await anyio.sleep(0 if attempt.prompt == "talk" else math.inf)
        for _ in range(50):
            link.emit(events.TextDelta("m", "x"))
            await anyio.sleep(0.02)

    async with host_of(Puppet(play), config=store_at(postgres_url)) as host:
        for _ in range(100):
            await host.session("waiting").start("wait")
        began = anyio.current_time()
        deltas = of_type(await log_of(await host.session("s").start("talk")), events.TextDelta)
        assert "".join(delta.text for delta in deltas) == "x" * 50
        assert len(deltas) <= 3 + (anyio.current_time() - began) / 0.5


@only_on("asyncio")
async def test_a_turn_runs_although_a_live_host_never_learned_that_it_had_claimed_it(
    postgres, postgres_url, relay
):
    """The reply is lost, and the server then refuses new connections until the host gives up."""
    allow = f"ALTER DATABASE {postgres_url.rpartition('/')[2]} ALLOW_CONNECTIONS"
    async with client(config=store_at(postgres_url)) as web:
        turn = await web.session("s").submit("hello")
        async with client(config=store_at(relay.url, 3600)) as host:
            with host._store.hosts.working():  # Once that is stored, the lease has its connection.
                await wait_until(lambda: sql(postgres_url, "SELECT 1 FROM harness_host.hosts"))
            await host._store.check_writable()
            host._store.database._patience = 0.5
            postgres.sql(f"{allow} false")
            relay.lose_commits_of(b"READ COMMITTED")
            with pytest.raises(errors.StorageError, match="not currently accepting connections"):
                await host._tracker.take(turn.id)
            relay.lose_commits_of(None)
            postgres.sql(f"{allow} true")
            assert (relay.lost_commits, host._store.hosts.losses) == (1, 0)
            async with worker(echo, config=store_at(postgres_url)):
                with anyio.fail_after(60):
                    assert (await turn.wait()).text == "re: hello"


@only_on("asyncio")
async def test_releasing_a_claim_that_was_never_stored_leaves_a_later_one_alone(
    postgres_url, monkeypatch
):
    def take_and_fail(connection, *arguments):
        monkeypatch.setattr(_writing, "take", take)
        taken = take(connection, *arguments)
        connection.execute("SELECT 1 / (SELECT count(*) - 1 FROM turns, pg_sleep(0.1))")
        return taken

    take = _writing.take
    monkeypatch.setattr(_writing, "take", take_and_fail)
    async with client(config=store_at(postgres_url)) as host:
        id, turns = (await host.session("s").submit("hello")).id, host._store.turns
        with pytest.raises(UnsureClaimError) as unsure:
            await turns.take(id)
        claim, _ = await turns.take(id)
        with pytest.raises(ClaimLostError):
            await turns.release(unsure.value.claim, Changes())
        await turns.release(claim, Changes())


@only_on("asyncio")
async def test_an_approval_counts_although_taking_it_seemed_to_fail(postgres_url, monkeypatch):
    async def commit_and_give_up(query, *arguments):
        outcome = await write(query, *arguments)
        if not failures and sql(postgres_url, closed):  # As if the reply were lost in an outage.
            failures.append(errors.StorageError("the server is away"))
            raise failures[0]
        return outcome

    closed = "SELECT id FROM harness_host.requests WHERE state = 'closed'"
    ran, config = [], store_at(postgres_url)
    async with worker(tools=[refund_tool(ran)], approve=DEFER, config=config) as host:
        database, failures = host._store.database, []
        write, database.write = database.write, commit_and_give_up
        monkeypatch.setattr(type(database), "is_locked", True)
        turn = await host.session("s").submit("Refund 7")
        request = await until(turn, events.ApprovalRequested)
        async with client(config=config) as web:
            await web.answer(request.id, True)
        await turn.wait()
    assert (ran, len(failures)) == ([7], 1)
