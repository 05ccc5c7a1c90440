"""Which worker gets a turn, how many it takes, and how it stops."""

import gc
import json
import signal
import subprocess
import sys
import threading

import anyio
import psutil
import pytest

from durable.support import parked, refund_tool, refunding, until
from harness_host import DEFER, Host, blocking, events, tool
from harness_host.testing import ScriptedModel, say
from harness_protocol import ToolCall
from launcher.support import Far, teller_config
from puppet import Hold, Puppet
from temporal.support import KEY, activities, of_kind, outcomes, prompts, workflow_of

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])
engines = pytest.mark.parametrize("engine", [True, False], ids=["temporal", "postgres alone"])


def our_threads():
    names = ("harness-host-temporal", "harness-host-workflows")
    return [thread for thread in threading.enumerate() if thread.name.startswith(names)]


@once
async def test_a_session_stays_on_its_node_even_when_its_workflow_is_new(fleet, monkeypatch):
    monkeypatch.setattr("harness_host._temporal._engine.IDLE_SECONDS", 0.001)
    monkeypatch.setattr("harness_host._temporal._engine.NODE_SECONDS", 60)
    a, b = Puppet(), Puppet()
    async with fleet.host() as web, fleet.worker(a) as first, fleet.worker(b, node="b") as second:
        for number in range(5):
            await (await web.session(KEY).submit(str(number))).wait()
            if number == 2:
                await fleet.history(await workflow_of(web), "workflowExecutionCompleted")
        assert sorted([len(a.attempts), len(b.attempts)]) == [0, 5]
        other = b if a.attempts else a
        await (first if a.attempts else second).aclose()
        await (await web.session(KEY).submit("moved")).wait()  # With no wait for the closed node.
    assert [entry.text for entry in other.attempts[0].missed][-2:] == ["4", "re: 4"]


@once
async def test_a_turn_moves_when_its_node_is_full(fleet):
    async with fleet.host() as web, fleet.worker(hold := Hold(), concurrency=1) as full:
        await (await web.session(KEY).submit("private 1")).wait()
        await web.session("other").submit("hold")
        await hold.reached.wait()
        async with fleet.worker(spare := Puppet(), node="b"):
            await (await web.session(KEY).submit("private 2")).wait()
            history = await fleet.history(await workflow_of(web))
        queues = [queue for _, queue in activities(history)]
        assert queues[:3] == ["turns", f"turns/{full._store.node}", "turns"]
    assert prompts(spare) == ["private 2"]
    fleet.keep("moved", history)


@once
@engines
async def test_a_turn_waits_for_the_worker_that_has_its_workspace(fleet, workspace, engine):
    config, lacking = fleet.config(engine=engine), Puppet()
    lacks = {"config": config, "workspace": workspace / "not here"}
    has = {"config": config, "workspace": workspace, "node": "d"}
    async with (
        fleet.host(config=config) as web,
        fleet.worker(lacking, **lacks),
        fleet.worker(lacking, node="b", **lacks),
        fleet.worker(lacking, node="c", **lacks),
    ):
        turn = await web.session(KEY).submit("private")
        await web._tracker.wait(turn.id, lambda stored: stored.reason and not stored.is_owned)
        status = await turn.status()
        assert status.state == "queued"
        assert status.waits_for.endswith(f"lacks the workspace {workspace}/not here")
        if engine:
            await fleet.history(await workflow_of(web), "timerStarted")
        async with fleet.worker(**has):
            assert (await turn.wait()).text == "re: private"
            for number in range(4):  # Now each new turn finds it among the others.
                await (await web.session(str(number)).submit("more")).wait()
            if engine:
                fleet.keep("left", await fleet.history(await workflow_of(web)))
    assert not lacking.attempts


@once
async def test_a_turn_waits_for_the_only_worker_with_its_workspace_while_that_is_full(
    fleet, workspace
):
    async with fleet.host() as web, fleet.worker(hold := Hold(), concurrency=1):
        await web.session("other").submit("hold")
        await hold.reached.wait()
        async with fleet.worker(node="b", workspace=workspace / "not here"):
            turn = await web.session(KEY).submit("private")
            await fleet.history(await workflow_of(web), "activityTaskTimedOut")
            hold.release.set()
            await turn.wait()
            fleet.keep("left-and-full", await fleet.history(await workflow_of(web), "timerStarted"))


@once
async def test_a_workspace_that_appears_later_is_found(fleet, workspace, monkeypatch):
    monkeypatch.setattr("harness_host._temporal._engine.LEFT_SECONDS", 1)
    async with fleet.worker() as host:
        turn = await host.session(KEY).submit("private", workspace=workspace / "late")
        await fleet.history(await workflow_of(host), "timerFired")
        (workspace / "late").mkdir()
        await turn.wait()
        fleet.keep("left-and-retried", await fleet.history(await workflow_of(host)))


@once
async def test_a_worker_with_a_launcher_takes_a_turn_whose_workspace_is_far(fleet, home):
    with Far(home / "far") as far:
        config = far.behind(teller_config(access="full")) | fleet.config()
        async with Host(config) as host, anyio.create_task_group() as group:
            group.start_soon(host.work)
            await (await host.session(KEY).submit("touch made", workspace="~/project")).wait()
            await host.aclose()
        assert (far.workspace / "made").exists()
        assert not (home / "project").exists()


@once
async def test_an_answered_turn_reaches_the_worker_of_a_node_that_has_the_tool(fleet):
    def play(name):
        async def note(attempt, host):
            polling.add(name)
            await refunding(attempt, host)

        return note

    polling, options = set(), {"tools": [refund_tool(ran := [])], "approve": DEFER, "park": 0}
    async with fleet.host() as web:
        async with fleet.worker(refunding, **options):
            turn = await web.session(KEY).submit("refund 7")
            request = await until(turn, events.ApprovalRequested)
            await parked(web, turn)
            await (await web.session("other").submit("hi")).wait()
        async with fleet.worker(play(1)), fleet.worker(play(2)), fleet.worker(play(3), **options):
            while len(polling) < 3:  # A worker joins its node's rotation with its first poll.
                await (await web.session("other").submit("hi")).wait()
            await web.answer(request.id, True)
            await turn.wait()
    assert ran == [7]


async def test_no_more_turns_run_than_concurrency_allows(fleet):
    running, counts = set(), []

    async def play(attempt, host):
        running.add(attempt.id)
        counts.append(len(running))
        while max(counts) < 2:
            await anyio.sleep(0.01)
        await anyio.sleep(0.05)
        running.remove(attempt.id)

    async with fleet.host() as web, fleet.worker(play, concurrency=2):
        for turn in [await web.session(str(number % 6)).submit("go") for number in range(18)]:
            await turn.wait()
    assert (len(counts), max(counts)) == (18, 2)


@once
async def test_turns_that_wait_for_a_person_or_a_turn_do_not_count(fleet):
    @tool
    async def delegate() -> str:
        """Have another session do it."""
        return (await (await host.session("helper").submit("help")).wait()).text

    async def play(attempt, link):
        if attempt.prompt == "delegate":
            await link.call_tool(ToolCall("call", "delegate"))
        await refunding(attempt, link)

    options = {"tools": [refund_tool([]), delegate], "approve": DEFER, "concurrency": 1}
    async with fleet.worker(play, **options) as host:
        waiting = [await host.session(key).submit("refund 7") for key in "abc"]
        requests = [await until(turn, events.ApprovalRequested) for turn in waiting]
        await (await host.session("boss").submit("delegate")).wait()
        for turn, request in zip(waiting, requests, strict=True):
            await host.answer(request.id, True)
            await turn.wait()


async def test_a_draining_worker_finishes_its_turn_and_the_next_goes_elsewhere(fleet):
    old, new = Puppet(hold := Hold()), Puppet()
    async with fleet.host() as web, fleet.worker(old) as leaving:
        turns = [await web.session(KEY).submit(text) for text in ("hold", "private")]
        await hold.reached.wait()
        async with fleet.worker(new, node="b"), anyio.create_task_group() as group:
            group.start_soon(leaving.aclose, 100)
            await fleet.history(await workflow_of(web), "activityTaskCompleted")
            await (await web.session("other").submit("meanwhile")).wait()
            hold.release.set()
            assert [(await turn.wait()).status for turn in turns] == ["completed"] * 2
            history = await fleet.history(await workflow_of(web), "timerStarted")
    assert (prompts(old), prompts(new)) == (["hold"], ["meanwhile", "private"])
    assert (outcomes(history)[0], of_kind(history, "activityTaskFailed")) == ("held", [])
    fleet.keep("drained", history)


async def test_cancelling_work_leaves_its_turn_running_and_work_can_be_called_again(fleet):
    async with fleet.host(hold := Hold()) as host:
        turns = [await host.session(KEY).submit(text) for text in ("hold", "next")]
        async with anyio.create_task_group() as group:
            group.start_soon(host.work)
            await hold.reached.wait()
            group.cancel_scope.cancel()
        hold.release.set()
        assert (await turns[0].wait()).status == "completed"
        while await host._store.hosts.has_worker():
            await anyio.sleep(0.05)
        assert await turns[1].state() == "queued"
        async with anyio.create_task_group() as group:
            group.start_soon(host.work)
            await turns[1].wait()
            await host.aclose()
    assert not our_threads()


@once
async def test_two_calls_of_work_add_up(fleet):
    started, both = [], anyio.Event()

    async def play(attempt, host):
        started.append(attempt.instructions)
        if len(started) == 2:
            both.set()
        await both.wait()

    async def work(name):
        await host.work(1, instructions=name)

    async with fleet.host(play) as host, anyio.create_task_group() as group:
        group.start_soon(work, "first")
        group.start_soon(work, "second")
        for turn in [await host.session(key).submit("go") for key in "ab"]:
            await turn.wait()
        await host.aclose()
    assert sorted(started) == ["first", "second"]


@once
async def test_hosts_that_come_and_go_leave_no_thread_or_socket(fleet):
    async def come_and_go():
        async with fleet.worker() as host:
            await (await host.session(KEY).submit("hello")).wait()

    def sockets():
        connections = psutil.Process().net_connections()
        return sum(each.raddr[1:] == (fleet.server.port,) for each in connections)

    before = sockets()
    for _ in range(3):
        await come_and_go()
        assert not our_threads()
    with anyio.fail_after(20):
        while sockets() > before:
            gc.collect()  # The SDK has no call that closes a connection.
            await anyio.sleep(0.1)


@pytest.fixture
def config(fleet):
    with ScriptedModel(default=lambda request: say(f"re: {request.prompt}")) as model:
        yield {**model.config("embedded"), **fleet.config()}


def test_a_blocking_host_submits_and_works(config):
    with blocking.Host(config) as host:
        (worker := threading.Thread(target=host.work)).start()
        assert host.session(KEY).submit("hello").wait().text == "re: hello"
    worker.join()
    assert not our_threads()


def test_the_commands_need_only_the_config(config, home):
    (home / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "harness_host", "--config", home / "config.json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "worker", "--json"], **pipes) as worker:
        try:
            assert json.loads(worker.stdout.readline())["type"] == "ready"
            ran = subprocess.run([*command, "run", "--session", KEY, "--detach", "hello"], **pipes)
            assert ran.returncode == 0, ran.stderr
            ended = json.loads(worker.stdout.readline())
            assert (ended["turnId"], ended["status"]) == (ran.stdout.strip(), "completed")
            worker.send_signal(signal.SIGTERM)
            assert (worker.wait(), worker.stderr.read()) == (0, "")
        finally:
            worker.kill()
