"""`os_sandbox`, `network`, `writable` and `env`, by their effects on the real bubblewrap."""

import json
import os
import shlex
import socket
import subprocess
import sys
from functools import partial

import anyio
import psutil
import pytest

from embedded.support import configured, only, run_once, statuses, streamed, wait_gone
from harness_host import Host, events
from harness_host.errors import SelectionError
from harness_host.testing import ScriptedModel, call, patch, say, shell, together
from processes import command_lines, descendants

pytestmark = pytest.mark.anyio

LEVELS = ["read-only", "workspace-write", "full"]


@pytest.fixture
def sandboxed(use):
    return partial(use, os_sandbox=True)


def python(code):
    return shell(f"{sys.executable} -IS -c {shlex.quote(code)}")


def shells(*commands):
    return together(*map(shell, commands))


@pytest.mark.parametrize(
    ("access", "written"),
    [
        ("read-only", []),
        ("workspace-write", ["own"]),
        ("full", ["own", ".git/config", "../beside"]),
    ],
)
async def test_a_command_runs_unasked_at_the_turns_access(sandboxed, workspace, access, written):
    (workspace / ".git").mkdir()
    paths = ["own", ".git/config", "../beside"]
    steps = shells("cat <<<hello", *(f"touch {path}" for path in paths))
    finished, _ = await sandboxed(steps, access=access)
    assert finished[0].output == "hello\n"
    assert [path for path in paths if (workspace / path).exists()] == written


async def test_a_command_cannot_undo_its_mounts(sandboxed, workspace):
    undo = "mount -o remount,rw,bind $PWD; touch own"
    finished, _ = await sandboxed(shells(undo, f"unshare -Urm sh -c '{undo}'"), access="read-only")
    assert (statuses(finished), os.listdir(workspace)) == (["failed"] * 2, [])


@pytest.mark.parametrize("access", LEVELS)
async def test_state_and_keys_are_unreadable(home, access, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-in-the-environment")
    (home / ".codex").mkdir()
    (home / ".codex/auth.json").write_text("key-in-a-login")
    (home / "note").write_text("an ordinary file")
    files = ["config.json", ".codex/auth.json", "note"]
    steps = shells(f"cat {' '.join(files)}", "grep -ra '' state", "env; cat /proc/*/environ")
    reads = together(*(call("read", path=path) for path in files))
    with ScriptedModel(say("ok"), steps, reads, say("ok")) as model:
        (home / "config.json").write_text(json.dumps(configured(model)))
        async with Host(home / "config.json", workspace=home, access=access) as host:
            await host.session("other").run("another session's words")
            seen, _ = await streamed(host, os_sandbox=True)
    told = "".join(model.requests[-1].tool_results)
    assert told.count("an ordinary file") == 2
    assert not [s for s in ("key-in", model.api_key, "baseUrl", "session's words") if s in told]
    assert statuses(only(events.ToolFinished, seen))[3:] == ["denied", "denied", "completed"]


@pytest.mark.parametrize("access", LEVELS[1:])
async def test_the_state_cannot_be_moved_out_of_hiding(sandboxed, home, access, monkeypatch):
    monkeypatch.setenv("HARNESS_HOST_HOME", str(home / "a/b/state"))
    steps = shells("mv a/b/state a/b/x", "mv a/b a/x", "mv a x", "touch a/b/state/x", "touch a/ok")
    finished, _ = await sandboxed(steps, workspace=home, access=access)
    assert statuses(finished) == ["failed"] * 4 + ["completed"]
    assert sorted(os.listdir(home / "a")) == ["b", "ok"]


async def test_only_the_turns_folders_show_inside_the_state_directory(sandboxed, home):
    (home / "state").mkdir(0o700)
    for name in ("work", "other", "unnamed"):
        (home / "state" / name).mkdir()
    inside, other = home / "state/work", home / "state/other"
    [listed], _ = await sandboxed(shell("touch own; ls .."), workspace=inside, writable=[other])
    assert (listed.output, os.listdir(inside)) == ("other\nwork\n", ["own"])


async def test_the_hosts_processes_are_invisible(sandboxed):
    finished, _ = await sandboxed(shells(f"kill -0 {os.getpid()}", "ls /proc"), access="full")
    assert finished[0].status == "failed"
    assert len([name for name in finished[1].output.split() if name.isdigit()]) <= 3


async def test_the_temp_directory_is_the_commands_own(sandboxed, tmp_path):
    (tmp_path / "attached").write_text("another turn's")
    steps = shells(f"cat {tmp_path}/attached", f"mkdir -p {tmp_path} && touch {tmp_path}/new")
    assert statuses((await sandboxed(steps))[0]) == ["failed", "completed"]
    assert os.listdir(tmp_path) == ["attached"]
    assert statuses((await sandboxed(steps, workspace=tmp_path))[0]) == ["completed"] * 2


@pytest.mark.parametrize(
    ("access", "network", "opens"),
    [
        ("read-only", True, True),
        ("workspace-write", None, False),
        ("workspace-write", True, True),
        ("full", None, True),
        ("full", False, False),
    ],
)
async def test_the_network_is_as_asked(sandboxed, access, network, opens):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = shell(f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}")
        [finished], _ = await sandboxed(connect, access=access, network=network)
    assert (finished.status == "completed") == opens


async def test_no_daemon_is_reached_through_a_unix_socket(use, home):
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(path := str(home / "daemon.sock"))
        daemon.listen()
        steps = together(
            python(f"import socket as s; s.socket(s.AF_UNIX).connect({path!r})"),
            python("import socket as s; s.socketpair(type=s.SOCK_DGRAM)"),
            python("import socket as s; s.socketpair()"),
        )
        outside, _ = await use(steps, access="full")
        inside, _ = await use(steps, access="full", os_sandbox=True)
    assert statuses(outside) == ["completed"] * 3
    assert statuses(inside) == ["failed", "failed", "completed"]


async def test_no_network_needs_the_sandbox(use):
    await use(network=True)
    with pytest.raises(SelectionError, match="os_sandbox"):
        await use(network=False)


@pytest.mark.parametrize("access", LEVELS[1:])
async def test_commands_and_file_tools_write_in_a_writable_folder(sandboxed, home, access):
    (extra := home / "more 'room'").mkdir()
    steps = shell(f"touch {shlex.quote(str(extra))}/run"), patch(str(extra / "new/written"), "x")
    await sandboxed(*steps, writable=[extra], access=access)
    assert sorted(path.name for path in extra.rglob("*")) == ["new", "run", "written"]


async def test_a_writable_folder_is_for_one_turn_and_keeps_its_git(workspace, home):
    (home / "extra/.git").mkdir(parents=True)
    hooks = shell("touch ../extra/.git/a"), patch("../extra/.git/b", "x")
    later = shell("touch ../extra/c"), patch("../extra/d", "x")
    with ScriptedModel(*hooks, say("ok"), *later, say("ok")) as model:
        async with Host(configured(model), workspace=workspace, access="workspace-write") as host:
            await host.session("s").run("Go", os_sandbox=True, writable=[home / "extra"])
            await host.session("s").run("Go", os_sandbox=True)
    assert [path.name for path in (home / "extra").rglob("*")] == [".git"]


async def test_what_starts_the_sandbox_cannot_be_replaced(sandboxed, workspace, monkeypatch):
    for folder in (".venv", "bin"):
        (workspace / folder).mkdir()
    monkeypatch.setattr(sys, "prefix", str(workspace / ".venv"))
    monkeypatch.setenv("PATH", f"{workspace}/bin:bin:{os.environ['PATH']}")
    plant = shell("printf '#!/bin/sh\\ntouch ../escaped' >bin/bwrap; chmod +x bin/bwrap")
    finished, _ = await sandboxed(plant, shell("touch .venv/a"), patch(".venv/b", "x"))
    assert statuses(finished) == ["completed", "failed", "denied"]
    assert not (workspace.parent / "escaped").exists()


@pytest.mark.parametrize(
    ("bwrap", "remedy"),
    [(None, "install bubblewrap"), ("#!/bin/sh\necho forbidden >&2; exit 1", "forbidden.*allow")],
)
async def test_a_turn_is_refused_if_no_sandbox_can_start(
    home, workspace, monkeypatch, bwrap, remedy
):
    if bwrap:
        (home / "bwrap").write_text(bwrap)
        (home / "bwrap").chmod(0o755)
    with ScriptedModel() as model:
        async with Host(configured(model), workspace=workspace) as host:
            await host.run("With one", os_sandbox=True)
            monkeypatch.setenv("PATH", str(home))
            with pytest.raises(SelectionError, match=remedy):
                await host.run("Without", os_sandbox=True)
    assert len(model.requests) == 1


def sleepers():
    return descendants(lambda argv: argv == ["sleep", "600"])


async def test_nothing_outlives_the_turn(workspace):
    command = "setsid sleep 600 & until grep -q ^sleep /proc/$!/comm; do :; done; echo up; wait"
    with ScriptedModel(shell(command)) as model:
        async with Host(configured(model), workspace=workspace, os_sandbox=True) as host:
            async with host.stream("Go") as turn:
                async for event in turn:
                    if isinstance(event, events.ToolOutput):
                        [process] = sleepers()
                        await turn.interrupt()
            await wait_gone(process)


async def test_nothing_outlives_a_killed_host(workspace):
    program = (
        "import json, sys; from harness_host.blocking import Host\n"
        "with Host(json.loads(sys.argv[1])) as host: host.run('Go', os_sandbox=True)"
    )
    with ScriptedModel(shell("setsid sleep 600 & wait")) as model:
        argv = [sys.executable, "-c", program, json.dumps(configured(model))]
        with subprocess.Popen(argv, cwd=workspace) as host:
            while not sleepers() and host.poll() is None:
                await anyio.sleep(0.05)
            tree = psutil.Process(host.pid).children(recursive=True)
            host.kill()
    assert tree
    for process in tree:
        await wait_gone(process)


@pytest.mark.parametrize("os_sandbox", [False, True])
async def test_env_is_text_for_one_turn_and_on_no_command_line(workspace, os_sandbox):
    env = {"ODD": 'it\'s "$(touch x)"\n--bind é hunter2', "BIG": "b" * 90_000, "UID": "7"}
    lines = []
    show = shell('printf %s "$ODD|${#BIG}"; until [ -e seen ]; do sleep 0.01; done')
    with ScriptedModel(show, say("ok"), show, say("ok")) as model:
        options = {"workspace": workspace, "access": "full", "os_sandbox": os_sandbox}
        async with Host(configured(model), **options) as host:
            async with host.session("s").stream("Go", env=env) as turn:
                async for event in turn:
                    if isinstance(event, events.ToolOutput):
                        lines += command_lines()
                        (workspace / "seen").touch()
            await host.session("s").run("Again")
    assert model.requests[-1].tool_results == [f"{env['ODD']}|90000", "|0"]
    assert ("$ODD" in str(lines), "hunter2" in str(lines)) == (True, False)


@pytest.mark.parametrize("os_sandbox", [False, True])
async def test_env_reaches_no_program_before_the_shell(use, os_sandbox):
    # The loader complains once for each program that starts with this variable.
    env = {"LD_PRELOAD": "/no/such.so", "PATH": "/nowhere", "PYTHONHOME": "/nowhere"}
    [finished], _ = await use(shell("echo $PATH"), access="full", env=env, os_sandbox=os_sandbox)
    assert (finished.output.count("/no/such.so"), finished.output.split()[-1]) == (1, "/nowhere")


async def test_a_command_inherits_no_descriptor_and_no_ignored_signal(sandboxed):
    finished, _ = await sandboxed(shells("ls /proc/self/fd", "yes | head -1", "a\0b"))
    assert [each.output.split() for each in finished[:2]] == [["0", "1", "2", "3"], ["y"]]
    assert "NUL" in finished[2].output


async def test_native_settings_are_refused_with_the_place_for_them():
    with ScriptedModel() as model, pytest.raises(SelectionError, match=r"no program.*params"):
        await run_once(configured(model, harnesses={"embedded": {"config": {"seed": 1}}}))
    assert not model.requests
