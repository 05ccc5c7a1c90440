"""Workers that die or freeze, and a Temporal that is away."""

import signal
import subprocess
import sys
import threading
import time

import anyio
import pytest

import servers
from harness_host import errors
from puppet import Hold, Puppet
from temporal.support import KEY, activities, of_kind, outcomes, prompts, workflow_of

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])

DOOMED = '''
from harness_protocol import ToolCall

@tool
async def act() -> str:
    """Act."""
    return "done"

async def play(attempt, link):
    if attempt.prompt == "act":
        await link.call_tool(ToolCall("call", "act"))
    print("running", flush=True)
    await anyio.sleep_forever()

async def main():
    async with host(play, tools=[act]) as doomed:
        await doomed.work()
'''


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("harness_host._temporal._client.PATIENCE_SECONDS", 2)


async def line_of(process):
    return await anyio.to_thread.run_sync(process.stdout.readline)  # noqa: TID251


@once
@pytest.mark.parametrize(
    ("prompt", "number", "ran"),
    [("act", signal.SIGKILL, ["next"]), ("think", signal.SIGSTOP, ["think", "next"])],
    ids=["killed", "frozen"],
)
async def test_a_lost_workers_turn_ends_or_runs_again_with_nobody_watching(
    fleet, prompt, number, ran, request
):
    async def play(attempt, host):
        if attempt.prompt == "next":
            reached.set()

    fleet.lease_seconds, reached = 4, anyio.Event()
    async with fleet.host() as web:
        turn, _ = [await web.session(KEY).submit(text) for text in (prompt, "next")]
        with fleet.process(DOOMED) as doomed:
            assert await line_of(doomed) == b"running\n"
            async with fleet.worker(puppet := Puppet(play)):
                doomed.send_signal(number)
                await reached.wait()
                history = await fleet.history(await workflow_of(web), "timerStarted")
        result = (await turn.status()).result
    assert prompts(puppet) == ran
    assert (result.error and result.error.kind) == ("crashed" if prompt == "act" else None)
    assert ("settle", "control") in activities(history)
    fleet.keep("killed" if prompt == "act" else "frozen", history)


@once
async def test_a_worker_that_is_cut_off_from_temporal_keeps_its_turn(fleet):
    cut_off, other = Puppet(hold := Hold()), Puppet()
    with fleet.link() as link:
        async with fleet.host() as web, fleet.worker(cut_off, config=link.config):
            turn, following = [await web.session(KEY).submit(text) for text in ("hold", "next")]
            await hold.reached.wait()
            async with fleet.worker(other, node="b"):
                link.cut()
                while len(activities(await fleet.history(await workflow_of(web)))) < 2:
                    await anyio.sleep(0.2)
                assert await turn.state() == "running"
                link.mend()
                hold.release.set()
                assert [(await each.wait()).status for each in (turn, following)] == [
                    "completed"
                ] * 2
                history = await fleet.history(await workflow_of(web), "timerStarted")
    assert sorted(prompts(cut_off) + prompts(other)) == ["hold", "next"]
    assert of_kind(history, "activityTaskTimedOut")
    fleet.keep("reattached", history)


@once
async def test_a_worker_that_is_cut_off_from_the_store_takes_no_turns_until_it_is_back(
    fleet, postgres
):
    fleet.lease_seconds, puppet = 4, Puppet(hold := Hold())
    with fleet.link(postgres) as link:
        async with fleet.host() as web, fleet.worker(puppet, config=link.config):
            turn = await web.session(KEY).submit("hold")
            await hold.reached.wait()
            async with fleet.worker(node="b"):
                link.cut()
                assert (await turn.wait()).text == "re: hold"
                for key in "abcdef":  # An open poll of its can still get a task.
                    await (await web.session(key).submit("hello")).wait()
                histories = [await fleet.history(await workflow_of(web, key)) for key in "cdef"]
            assert [activities(history)[0] for history in histories] == [("run_turn", "turns")] * 4
            assert {each for history in histories for each in outcomes(history)} == {"idle"}
            link.mend()
            await (await web.session(KEY).submit("back")).wait()
    assert prompts(puppet) == ["hold", "back"]


@once
async def test_polling_starts_again_when_the_sdk_gives_up(fleet, monkeypatch):
    from temporalio.bridge.worker import Worker

    async def fail_once(_):
        monkeypatch.setattr(Worker, "validate", validate)
        raise RuntimeError("the server went away just as the worker started")

    validate = Worker.validate
    monkeypatch.setattr(Worker, "validate", fail_once)
    async with fleet.worker() as host:
        assert (await (await host.session(KEY).submit("hello")).wait()).text == "re: hello"
    assert Worker.validate is validate


@once
async def test_a_restart_of_temporal_ends_no_turn_and_loses_none(fleet, monkeypatch, caplog):
    monkeypatch.setattr("harness_host._temporal._client.SWEEP_SECONDS", 1)
    with servers.Temporal() as fleet.server:
        async with fleet.host() as web, fleet.worker(puppet := Puppet(hold := Hold())):
            held = await web.session(KEY).submit("hold")
            await hold.reached.wait()
            fleet.server.stop(signal.SIGKILL)
            turns = [await web.session(key).submit(key) for key in "abc"]
            while f"turn {turns[-1].id} is stored, and will start late" not in caplog.text:
                await anyio.sleep(0.1)
            assert f"Temporal at {fleet.server.address}" in caplog.text
            fleet.server.start()
            for turn in turns:
                await turn.wait()
            hold.release.set()
            assert (await held.wait()).text == "re: hold"
    assert sorted(prompts(puppet)) == ["a", "b", "c", "hold"]


@once
async def test_submit_does_not_wait_for_a_server_that_has_gone_silent(fleet, caplog):
    with fleet.link() as link:
        async with fleet.host(config=link.config) as web:
            await web.session(KEY).submit("first")
            link.cut()
            turn = await web.session(KEY).submit("second")
            assert "will start late" not in caplog.text  # The signal has not even failed yet.
            assert await turn.state() == "queued"
    assert f"turn {turn.id} is stored, and will start late" in caplog.text


async def test_a_host_that_never_reached_temporal_stores_nothing_and_needs_it_for_no_more(
    fleet, impatient
):
    async def refused(call, *arguments):
        with pytest.raises(errors.StorageError, match=f"Temporal at {address} cannot be reached"):
            await call(*arguments)

    address = f"127.0.0.1:{servers.free_port()}"
    async with fleet.host(config=fleet.config(address=address)) as host:
        session = host.session(KEY)
        assert (await session.run("direct")).text == "re: direct"
        assert host._engine._thread is None
        async with anyio.create_task_group() as group:
            group.start_soon(refused, host.work)
            for _ in range(100):  # One try serves them all, or this would take minutes.
                group.start_soon(refused, session.submit, "hello")
        assert [entry.text for entry in await session.transcript()] == ["direct", "re: direct"]
        assert not await host._store.hosts.has_worker()


@once
async def test_a_server_that_never_answers_is_given_up_and_tried_again(fleet, impatient):
    with fleet.link() as link:
        async with fleet.host(config=link.config) as host:
            link.cut()
            with pytest.raises(errors.StorageError, match=f"{link.address} did not answer"):
                await host.session(KEY).submit("hello")
            link.mend()
            assert await (await host.session(KEY).submit("hello")).state() == "queued"


@once
async def test_an_unknown_namespace_is_named(fleet):
    async with fleet.host(config=fleet.config(namespace="nowhere")) as host:
        for call in (host.work, host._engine.status, lambda: host.session(KEY).submit("hello")):
            with pytest.raises(errors.StorageError, match="has no namespace 'nowhere'"):
                await call()
        assert await host.sessions() == []


@once
async def test_a_missing_extra_is_named(fleet, monkeypatch):
    monkeypatch.setitem(sys.modules, "temporalio", None)
    async with fleet.host() as host:
        with pytest.raises(errors.ConfigError, match="its temporal extra"):
            await host.session(KEY).submit("hello")


async def test_closing_is_bounded_and_leaves_no_thread_while_temporal_is_away(fleet, caplog):
    with fleet.link() as link:
        async with fleet.worker(hold := Hold(), config=link.config) as host:
            await host.session(KEY).submit("hold")
            await hold.reached.wait()
            link.cut()
            began = time.monotonic()
        assert time.monotonic() - began < 15
    assert not [t for t in threading.enumerate() if "-temporal" in t.name or "-workflows" in t.name]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


ABANDONED = """
import asyncio, time

async def abandon():
    async def work():
        async with host(hold) as working:
            await working.session("s").submit("hold")
            await working.work()

    task = asyncio.create_task(work())
    await hold.reached.wait()
    hold.release.set()
    await asyncio.sleep(0.5)

async def main():
    pass

hold = Hold()
asyncio.run(abandon())
time.sleep(1)
before = time.process_time()
time.sleep(1)
print(time.process_time() - before, flush=True)
"""


def test_nothing_spins_after_asyncio_has_cancelled_a_workers_tasks(fleet):
    with fleet.process(ABANDONED) as child:
        assert float(child.stdout.readline()) < 0.05
        assert child.wait(30) == 0


def test_a_host_without_an_engine_imports_none_of_it(home):
    code = (
        "import sys\nfrom harness_host import blocking\n"
        "with blocking.Host({}) as host:\n    host.session('s').submit('hello')\n"
        "assert not [name for name in sys.modules if 'temporal' in name]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
