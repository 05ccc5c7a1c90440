"""Nothing of a stdio harness's turn acts after its end, even on a child that others share."""

import sys

import anyio
import psutil
import pytest

from harness_host import Host, errors, events
from harness_protocol import Binding, HarnessContext, HarnessSettings, Manifest, Plugin, open_tasks
from harness_protocol.stdio._harness import StdioHarness
from wire.puppet import EVERYTHING
from wire.support import config, until, wait_gone, wait_until
from wire.test_kit import HARNESS

pytestmark = pytest.mark.anyio

WAITS = "ask('session/bind', binding={'thread': 't'}); answer(steers.get())"
EXEC = "emit('tool_started', itemId='n', name='exec', arguments={'command': 'ls'})"


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("harness_protocol.stdio.messages.INTERRUPT_GRACE_SECONDS", 0.5)


async def start_neighbour(host, puppet):
    """A turn that keeps the child busy, and that child."""
    other = await host.session("other").start(WAITS)
    await wait_until(lambda: any("result" in message for message in puppet.heard))
    return other, psutil.Process(puppet.pids()[0])


@pytest.mark.slow
@pytest.mark.parametrize(("access", "first"), [("full", "pass"), ("read-only", EXEC)])
async def test_a_shared_child_that_may_act_past_an_interrupt_is_killed(puppet, access, first):
    async with Host(puppet.config(EVERYTHING)) as host:
        other, child = await start_neighbour(host, puppet)
        async with host.session("s").stream(f"{first}; hang()", access=access) as turn:
            await until(turn, events.TextDelta)
        assert (turn.result.status, child.is_running()) == ("interrupted", False)
        with pytest.raises(errors.StalledError, match="ignored an interrupt"):
            await other.wait()
        assert (await host.session("s").run("answer('next')")).text == "next"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("access", "late", "spared"),
    [
        ("full", "hang(); end(status='interrupted')", True),
        ("full", "hang()", False),
        ("read-only", EXEC, False),
    ],
)
async def test_a_slow_child_is_spared_if_it_stops_as_it_wakes(puppet, home, access, late, spared):
    # In a git workspace, the host would still be looking at the files when we interrupt.
    async with Host(puppet.config(EVERYTHING), workspace=home) as host:
        other, child = await start_neighbour(host, puppet)
        child.suspend()
        async with host.stream(late, access=access) as turn:
            await until(turn, events.TurnStarted)
            await anyio.wait_all_tasks_blocked()
        assert turn.result.status == "interrupted"
        child.resume()
        if spared:
            await wait_until(lambda: puppet.params("turn/interrupt"))
            assert await other.steer("still here")
            assert (await other.wait()).text == "still here"
        await wait_gone(child.pid)


@pytest.mark.slow
async def test_the_kit_does_not_begin_a_turn_whose_interrupt_it_has_read(home):
    async with Host(config([sys.executable, "-c", HARNESS])) as host:
        child = psutil.Process(int((await host.run("return answer(os.getpid())")).text))
        child.suspend()
        async with host.stream(f"open({str(home / 'late')!r}, 'w')") as turn:
            await until(turn, events.TurnStarted)
            await anyio.wait_all_tasks_blocked()
            async with anyio.create_task_group() as group:
                group.start_soon(turn.interrupt)
                await anyio.wait_all_tasks_blocked()
                child.resume()
    assert (turn.result.status, (home / "late").exists()) == ("interrupted", False)


@pytest.mark.parametrize(
    "asks",
    [
        "ask('approval/request', approval={'tool': 'exec', 'command': 'ls'})",
        "ask('tool/check', call={'id': 'n', 'name': 'exec'})",
    ],
)
async def test_a_call_that_is_stopped_while_it_waits_is_denied(puppet, asks):
    async def never(request):
        waiting.set()
        await anyio.sleep_forever()

    waiting = anyio.Event()
    guard = Plugin("guard", Manifest(), lambda api: api.register_hook("before_tool_call", never))
    async with Host(puppet.config(EVERYTHING), approve=never, plugins=[guard]) as host:
        async with host.session("s").stream(f"{EXEC}; {asks}; end(status='interrupted')"):
            await waiting.wait()
        assert [e.status for e in await host.session("s").transcript() if e.call] == ["denied"]


async def test_a_reset_that_the_harness_fails_is_a_storage_error(puppet, home):
    harness = StdioHarness("mine", HarnessSettings(command=tuple(puppet.command(resets=False))))
    async with open_tasks() as tasks:
        await harness.open(HarnessContext(state_dir=home, tasks=tasks))
        with pytest.raises(errors.StorageError, match="did not erase"):
            await harness.reset("s", Binding("t"))
        await harness.aclose()


@pytest.mark.slow
async def test_a_reset_does_not_wait_for_a_pool_that_is_full_of_retired_children(puppet):
    async with Host(puppet.config(EVERYTHING)) as host:
        await host.session("s").run("ask('session/bind', binding={'thread': 'old'}); answer('')")
    async with Host(puppet.config(EVERYTHING, maxChildren=1)) as host:
        await host.session("other").start(WAITS)
        async with host.stream("hang()") as turn:
            await until(turn, events.TextDelta)
        await host.session("s").reset()
        assert [sent["binding"]["thread"] for sent in puppet.params("session/reset")] == ["old"]
