"""Real Codex through a real sshd and in a bubblewrap container, in a workspace that we lack."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import programs
from disk import files_with
from harness_host import Host, errors, tool
from harness_host.testing import call, say, shell
from harness_protocol import Route
from harness_protocol.conformance import Scenarios, assert_conforms
from launcher.sshd import HOME, Sshd
from launcher.support import FAR_PATH, behind, make_repository, name_of, wait_ended
from processes import command_lines, descendants, is_running, send_to_all, wait_until
from wire.kit_support import named
from wire.test_conformance_adapters import PROMPTS, reply

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]

BUSY = shell("setsid sleep 600 & sleep 600")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def sshd():
    with Sshd() as server:
        yield server


class OverSsh:
    access = "workspace-write"

    def __init__(self, sshd):
        self.launcher, self.workspace = sshd.launcher(), sshd.workspace
        self.processes, self.home = sshd.processes, sshd.workspace.parent

    def cut(self):
        """Its connection stays open, and carries nothing."""
        send_to_all(ssh_clients(), signal.SIGSTOP)


class InContainer:
    """As with `docker exec`, the container is no child of the launcher."""

    access = "full"  # Codex's own sandbox cannot mount /proc in it.

    def __init__(self, far):
        mounts = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
        home = ["--tmpfs", "/srv", "--bind", str(far.home), HOME, "--tmpfs", "/var/tmp"]
        for needed in (str(programs.ROOT), sys.prefix, sys.base_prefix):  # Wherever those are.
            home += ["--ro-bind", needed, needed]
        inside = ["--unshare-pid", "--setenv", "HOME", HOME, "--unsetenv", "TMPDIR"]
        inside += ["--setenv", "PATH", FAR_PATH]
        self.bwrap = ["bwrap", *mounts, *home, *inside, "--chdir", HOME]
        self.launcher, self.workspace = [*far.launcher, *self.bwrap], far.workspace
        self.processes, self.cut, self.home = far.processes, far.cut, far.home


@pytest.fixture(params=["ssh", "container"])
def machine(request):
    assert not os.path.exists(HOME)
    if request.param == "ssh":
        return OverSsh(request.getfixturevalue("sshd"))
    return InContainer(request.getfixturevalue("far"))


def ssh_clients():
    return descendants(lambda argv: argv[:1] == ["ssh"])


def codex_behind(launcher, model):
    """Codex is found on the far side, with no `command`."""
    config = behind(launcher, model.config("codex"))
    config["agents"]["defaults"] |= {"workspace": "~/project", "access": "workspace-write"}
    return config


async def at_work(machine):
    await wait_until(lambda: list(map(name_of, machine.processes())).count("sleep") == 2)
    return machine.processes()


@tool
async def order_status(order: str) -> str:
    """Look up an order."""
    return f"order {order} has shipped"


async def test_a_session_lives_and_is_erased_over_there(machine, model, home):
    make_repository(machine.workspace)
    work = shell("pwd > where; touch ../outside")
    model.script(call("order_status", order="7"), work, say("Done."), say("Teal."))
    config = codex_behind(getattr(machine, "bwrap", machine.launcher), model)
    config["agents"]["defaults"]["access"] = machine.access
    async with Host(config, tools=[order_status]) as host:
        first = await host.session("s").run("I like teal-green")
        assert [argv for argv in command_lines() if model.api_key in str(argv)] == []
    async with Host(config, tools=[order_status]) as host:
        second = await host.session("s").run("Which colour?")
        assert files_with("teal-green", machine.home)
        await host.session("s").delete()
        assert files_with("teal-green", machine.home) == []
    assert (first.text, first.runtime, second.thread) == ("Done.", "codex", "resumed")
    assert f"+{HOME}/project" in first.diff, model.requests[2].tool_results
    assert "order 7 has shipped" in model.requests[1].tool_results[0]
    assert (machine.home / "outside").exists() == (machine.access == "full")
    assert files_with(model.api_key, machine.home) == []
    await wait_ended(machine.processes())


async def test_a_silent_link_stops_codex_and_its_commands_within_a_lease(machine, model):
    model.script(BUSY)
    async with Host(codex_behind(machine.launcher, model), access="full") as host:
        turn = await host.session("s").start("Work")
        processes = await at_work(machine)
        acting = [each for each in processes if name_of(each) in ("codex", "sleep")]
        machine.cut()
        cut_at = time.monotonic()
        await wait_ended(acting)
        assert time.monotonic() - cut_at < 10
        with pytest.raises(errors.StalledError, match="was silent for 8 s"):
            await turn.wait()
        await wait_ended(processes)


@pytest.mark.parametrize("victim", ["host", "ssh"])
async def test_kill_9_leaves_nothing_behind_sshd(sshd, model, home, victim):
    model.script(BUSY)
    (home / "config.json").write_text(json.dumps(codex_behind(sshd.launcher(), model)))
    words = [programs.HARNESS_HOST, "run", "--config", home / "config.json", "--access", "full"]
    with subprocess.Popen([*words, "Work"], stdin=subprocess.DEVNULL) as host:
        try:
            processes = await at_work(sshd)
            send_to_all([host] if victim == "host" else ssh_clients(), signal.SIGKILL)
            await wait_ended(processes)
        finally:
            host.kill()
    assert not any(map(is_running, sshd.processes()))


async def test_what_ssh_would_ask_a_person_is_an_error(sshd, model):
    async def failure(*options):
        async with Host(codex_behind(sshd.launcher(*options), model)) as host:
            with pytest.raises(errors.HandshakeError, match="ssh build-box") as raised:
                await host.run("Hello")
        return raised.value.message

    assert "Permission denied" in await failure("-o", "PubkeyAuthentication=no")
    assert "Host key verification failed" in await failure("-o", "UserKnownHostsFile=/dev/null")
    assert "-t out of the launcher" in await failure("-tt")
    sshd.stop()
    assert "Connection refused" in await failure()


@pytest.mark.timeout(600)
def test_codex_passes_the_conformance_kit_through_ssh(sshd, model, home, monkeypatch):
    (home / "scratch").mkdir()  # Codex may always write in /tmp.
    monkeypatch.setattr("tempfile.tempdir", str(home / "scratch"))
    model.script(default=reply)
    route = Route(
        provider="local", model="gpt-5.5", base_url=f"{model.url}/v1", api_key=model.api_key
    )
    scenarios = Scenarios(**PROMPTS, route=route, timeout_seconds=60, request_timeout_seconds=60)
    command = [*sshd.launcher(), "harness-host", "adapter", "codex"]
    # A whole run takes minutes. These are the checks on which a link could bear.
    only = ["framing", "big-input", "end-of-input", "interrupt-stops-work", "host-tools", "reset"]
    passed = named(assert_conforms(command, scenarios, only=only), "passed")
    assert set(passed) == {"handshake", "turn", *only}
