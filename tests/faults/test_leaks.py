"""No process outlives the host, and closing never hangs."""

import json
import os
import signal
import subprocess
import sys

import anyio
import psutil
import pytest

from doubles.support import survivors
from faults.support import PATIENT, open_host, processes
from harness_codex.testing import FakeCodex, Gate, say, wait
from harness_host import Host

pytestmark = pytest.mark.anyio

HOST = """
import json, sys, anyio
from harness_host import Host

async def main():
    async with Host(json.loads(sys.argv[1])) as host:
        await host.session("s").run("first")
        await host.session("s").run("second")

anyio.run(main, backend=sys.argv[2])
"""


async def test_closing_ends_a_stubborn_child_and_all_it_started():
    with FakeCodex(fault="stubborn") as fake:
        async with Host(fake.config()) as host:
            await host.run("hi")
            tree = processes(fake)
        assert len(tree) == 4
        assert survivors(tree) == []


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["process", "group"])
async def test_kill_9_of_the_host_leaves_no_process_and_loses_no_ended_turn(kill, anyio_backend):
    gate = Gate()
    with FakeCodex(say("one"), wait(gate), say("never"), say("three"), fault="stubborn") as fake:
        command = [sys.executable, "-c", HOST, json.dumps(fake.config()), anyio_backend]
        with subprocess.Popen(command, start_new_session=True) as doomed:
            try:
                await gate.reached()
                tree = {*processes(fake), *psutil.Process(doomed.pid).children(recursive=True)}
            finally:
                kill(doomed.pid, signal.SIGKILL)
        assert survivors(tree) == []

        fake.set_faults()
        async with Host(fake.config()) as host:
            result = await host.session("s").run("third")
    assert result.text == "three"
    assert fake.turns[-1].texts == ["first", "one", "second", "third"]


UNANSWERED = [("no-handshake", "initialize"), ("no-thread", "thread/start")]


@pytest.mark.parametrize(("name", "method"), UNANSWERED)
async def test_closing_from_other_tasks_ends_a_call_that_waits(name, method):
    async def close_when_waiting():
        await fake.received(method)
        tree.extend(processes(fake))
        group.start_soon(host.aclose)
        await host.aclose()

    fake, tree = FakeCodex(fault=[name, "stubborn"]), []
    async with open_host(fake, PATIENT) as host:
        async with anyio.create_task_group() as group:
            group.start_soon(close_when_waiting)
            assert (await host.run("hi")).status == "interrupted"
        assert survivors(tree) == []


@pytest.mark.parametrize(("name", "method"), UNANSWERED)
async def test_a_cancelled_host_still_closes_its_child(name, method):
    async def use_host():
        async with Host(fake.config(harness=PATIENT)) as host:
            await host.run("hi")

    with FakeCodex(fault=[name, "stubborn"]) as fake:
        async with anyio.create_task_group() as group:
            group.start_soon(use_host)
            await fake.received(method)
            tree = processes(fake)
            group.cancel_scope.cancel()
        assert survivors(tree) == []


async def test_four_first_messages_at_once_start_one_child():
    fake = FakeCodex()
    async with open_host(fake) as host, anyio.create_task_group() as group:
        for key in "abcd":
            group.start_soon(host.session(key).run, "hi")
    assert (len(fake.launches), len(fake.turns)) == (1, 4)


async def test_an_idle_child_makes_room_for_another_account():
    with FakeCodex() as fake:
        config = fake.config(harness={"maxChildren": 1})
        route = {"baseUrl": "http://127.0.0.1/v1", "agentRuntime": {"id": "codex"}}
        config["models"] = {
            "providers": {name: {**route, "apiKey": f"sk-{name}-key"} for name in "ab"}
        }
        async with Host(config) as host:
            await host.session("a").run("first", model="a/gpt-5.5")
            first = processes(fake)
            await host.session("b").run("other", model="b/gpt-5.5")
            assert survivors(first, within=0) == []
            result = await host.session("a").run("second", model="a/gpt-5.5")
    assert (result.thread, len(fake.launches)) == ("resumed", 3)


async def test_a_child_killed_while_idle_is_replaced_and_the_thread_resumed():
    fake = FakeCodex(say("one"), say("two"))
    async with open_host(fake) as host:
        await host.session("s").run("first")
        (child,) = processes(fake)
        child.kill()
        survivors([child])
        result = await host.session("s").run("second")
    assert (result.text, result.thread, len(fake.launches)) == ("two", "resumed", 2)
    assert fake.turns[-1].texts == ["first", "one", "second"]
