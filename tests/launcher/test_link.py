"""Links that go silent, are slow, or lose the process at one end."""

import json
import signal
import subprocess
import sys
import time

import anyio
import pytest

import programs
from harness_host import Host, errors
from harness_host._launcher._connection import LauncherConnection
from harness_protocol import Media
from launcher.support import name_of, teller_config, wait_ended
from processes import descendants, is_running, send_to_all, wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SILENCE = 3
BUSY = "touch began; setsid sleep 600"


@pytest.fixture
def config(far):
    return far.behind(teller_config(workspace="~/project", access="full"), silenceSeconds=SILENCE)


async def at_work(far):
    """The far side's processes, once the command is among them."""
    await wait_until(lambda: "sleep" in map(name_of, far.processes()))
    return far.processes()


def programs_among(processes):
    """All but the adapter, which may take a moment longer to exit."""
    return [each for each in processes[1:] if is_running(each)]


@pytest.mark.parametrize("directions", [("to", "from"), ("to",), ("from",)], ids="-".join)
async def test_a_silent_link_stops_the_far_side_before_the_turn_ends(far, config, directions):
    async with Host(config) as host:
        turn = await host.session("s").start(BUSY)
        processes = await at_work(far)
        far.cut(*directions)
        with pytest.raises(errors.HostError) as failure:
            await turn.wait()
        assert programs_among(processes) == []
        await wait_ended(processes)
        if "from" in directions:
            assert f"was silent for {SILENCE} s" in failure.value.message
        assert (failure.value.retryable, turn.result.replay_safe) == (True, False)
        far.mend()
        assert (await host.session("s").run("true")).status == "completed"


async def test_an_interrupt_on_a_silent_link_ends_only_once_the_far_side_has_stopped(far, config):
    async with Host(config) as host:
        turn = await host.session("s").start(BUSY)
        processes = await at_work(far)
        far.cut()
        await turn.interrupt()
        assert ((await turn.wait()).status, programs_among(processes)) == ("interrupted", [])


async def test_an_interrupt_outwaits_a_silence_that_is_longer_than_its_own_limit(
    far, config, monkeypatch
):
    monkeypatch.setattr(LauncherConnection, "interrupt_seconds", 0.1)
    async with Host(config) as host:
        turn = await host.session("s").start(BUSY)
        await host.session("t").start("touch other; tail -f other")  # It keeps the link in use.
        await wait_until((far.workspace / "other").exists)
        processes = await at_work(far)
        far.cut()
        await turn.interrupt()
        assert ((await turn.wait()).status, programs_among(processes)) == ("interrupted", [])


async def test_a_frozen_adapter_has_its_programs_stopped_all_the_same(far, config):
    async with Host(config) as host:
        turn = await host.session("s").start(BUSY)
        processes = await at_work(far)
        processes[0].suspend()
        with pytest.raises(errors.StalledError):
            await turn.wait()
        assert programs_among(processes) == []


async def test_a_short_outage_costs_nothing(far, config):
    config["harnesses"]["teller"]["silenceSeconds"] = 8
    async with Host(config) as host:
        turn = await host.session("s").start("until [ -e go ]; do sleep 0.1; done")
        await at_work(far)
        far.cut()
        (far.workspace / "go").touch()
        await anyio.sleep(3)
        far.mend()
        assert (await turn.wait()).status == "completed"
    assert len(far.dials) == 1


async def test_a_big_message_on_a_slow_link_is_not_silence(far, config):
    size, far.bytes_per_second = 400_000, 100_000
    config["harnesses"]["teller"] |= {"probeSeconds": 20, "requestTimeoutSeconds": 20}
    async with Host(config) as host:
        result = await host.run(f"true\n{'x' * size}", files=[Media(b"a", "text/plain", "a")])
    assert len(json.loads(result.text)["prompt"]) > size > SILENCE * far.bytes_per_second


async def test_a_blocked_event_loop_is_not_silence_on_either_side(far, config, home):
    (home / "busy.py").write_text(f"""
import sys, time
from harness_host._adapter import _server
from harness_host.cli import main

def slowly(paths, locate=_server.locate):
    time.sleep({SILENCE + 1})
    return locate(paths)

_server.locate = slowly
main(sys.argv[2:])
""")
    config["harnesses"]["teller"]["launcher"] += [sys.executable, str(home / "busy.py")]
    async with Host(config) as host:
        turn = await host.session("s").start("until [ -e go ]; do sleep 0.1; done")
        await at_work(far)
        time.sleep(SILENCE + 1)
        (far.workspace / "go").touch()
        assert (await turn.wait()).status == "completed"


async def test_killing_the_launcher_leaves_nothing_over_there(far, config):
    async with Host(config) as host:
        turn = await host.session("s").start(BUSY)
        processes = await at_work(far)
        send_to_all(descendants(lambda argv: argv[1:3] == far.launcher[1:3]), signal.SIGKILL)
        with pytest.raises(errors.CrashedError, match=r"the launcher of teller .* signal 9"):
            await turn.wait()
        assert programs_among(processes) == []
        await wait_ended(processes)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_dead_or_frozen_host_leaves_nothing_over_there(far, config, home, how):
    if how == signal.SIGKILL:
        config["harnesses"]["teller"]["silenceSeconds"] = 600  # The end of input must do.
    (home / "config.json").write_text(json.dumps(config))
    words = [programs.HARNESS_HOST, "run", "--config", home / "config.json", BUSY]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL) as host:
        try:
            processes = await at_work(far)
            host.send_signal(how)
            await wait_ended(processes)
        finally:
            host.kill()


async def test_an_idle_link_is_closed_and_opened_again(far, config):
    config["harnesses"]["teller"]["idleSeconds"] = 1
    async with Host(config) as host:
        await host.run("true")
        await wait_ended(far.processes())
        assert (await host.run("true")).status == "completed"
    assert [adapter.wait() for adapter in far.adapters] == [0] * len(far.adapters)


def test_the_far_side_gives_up_before_a_short_lease_ends(config):
    config |= {"store": {"url": "postgresql://127.0.0.1/none", "leaseSeconds": 5}}
    config["harnesses"]["teller"]["silenceSeconds"] = 8
    assert Host(config)._registry.harnesses["teller"]._settings.silence_seconds == 4
