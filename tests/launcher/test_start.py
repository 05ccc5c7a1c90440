"""Launchers that do not lead to an adapter of our release."""

import re
import sys

import pytest

from harness_host import Host, errors
from harness_host._launcher._command import short_name
from harness_protocol import __version__
from launcher.support import FAR_PATH, behind, teller_config

pytestmark = pytest.mark.anyio

OTHER_RELEASE = """
import harness_protocol, sys
harness_protocol.__version__ = "9.9.9"
from harness_host.cli import main
main(sys.argv[2:])
"""
OLD_RELEASE = """
import sys
from harness_host.cli import _main
del _main._COMMANDS["adapter"]
_main.main(sys.argv[2:])
"""
TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"


def sh(script):
    return ["sh", "-c", f"PATH={FAR_PATH}; {script}", "sh"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("launcher", "problem"),
    [
        (["no-such-launcher"], "cannot run no-such-launcher.*correct harnesses.teller.launcher"),
        (["env", "PATH=/nowhere"], "status 127.*harness-host.*No such file.*on its PATH"),
        (sh("echo Connection refused >&2; exit 255"), "255.*Connection refused.*without asking"),
        (sh("echo This account is closed; exit 1"), "its output ends:\nThis account is closed"),
        (sh("read password < /dev/tty"), "/dev/tty.*without asking for anything"),
        slow(sh('"$@" < /dev/null'), "status 0.*as `docker exec -i` does"),
        slow([sys.executable, "-c", OLD_RELEASE], f"too old.*install harness-host {__version__}"),
        slow([sys.executable, "-c", OTHER_RELEASE], f"9.9.9, but this host is {__version__}"),
        slow(sh(f'exec {sys.executable} -c "{TERMINAL}" "$@"'), "-t out of the launcher"),
    ],
)
async def test_a_launcher_that_fails_says_why(launcher, problem):
    async with Host(behind(launcher, teller_config())) as host:
        with pytest.raises(errors.HandshakeError) as failure:
            await host.run("true")
    assert "the launcher of teller" in failure.value.message
    assert re.search(problem, failure.value.message, re.DOTALL), failure.value.message
    assert failure.value.result.replay_safe


def test_a_launcher_is_named_after_its_target():
    assert short_name(["/bin/ssh", "build-box", "env", "PATH=/opt/venv/bin"]) == "ssh build-box"


async def test_what_is_not_our_adapter_gets_no_secret_and_no_endless_wait(home):
    launcher = sh(f"echo Verification code: >&2; cat > {home}/heard")
    config = behind(launcher, teller_config(), env={"TOKEN": "hush"}, requestTimeoutSeconds=0.1)
    async with Host(config) as host:
        with pytest.raises(errors.HandshakeError, match="did not answer"):
            await host.run("true")
    assert not (home / "heard").exists() or "hush" not in (home / "heard").read_text()


@pytest.mark.slow
async def test_a_login_banner_does_no_harm():
    launcher = sh('echo Welcome; echo "{}"; printf "Last login"; exec "$@"')
    async with Host(behind(launcher, teller_config())) as host, host.stream("true") as turn:
        seen = [event.type async for event in turn]
    assert (turn.result.status, "notice" in seen) == ("completed", False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "settings", "error", "problem"),
    [
        ("codex", {"command": ["~/gone"]}, errors.SelectionError, "/far/gone is not an executable"),
        ("embedded", {"config": {"a": 1}}, errors.SelectionError, "cannot take harnesses.embedded"),
    ],
)
async def test_the_far_sides_refusal_keeps_its_kind(far, model, runtime, settings, error, problem):
    async with Host(far.behind(model.config(runtime), **settings)) as host:
        with pytest.raises(error, match=f"on the far side of .*{problem}"):
            await host.run("Hello")
    assert model.requests == []


async def test_a_reset_needs_no_link_to_a_runtime_that_was_never_used(far, workspace):
    config = far.behind(teller_config(), "codex")
    async with Host(config, workspace=workspace) as host:
        await host.session("s").run("true")
        await host.session("s").delete()
        assert not (await host._store.leftovers()).erasures
    assert far.dials == []
