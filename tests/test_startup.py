"""What a process imports for its first turn, and how much of that comes before its child starts."""

import json
import os
import signal
import subprocess
import sys
from fnmatch import filter as matching

import psutil
import pytest

from cli.support import PATIENCE, Terminal, cli, running
from harness_codex.testing import say
from harness_host.config._plugins import installed_plugins
from harness_host_bundled import BUNDLED
from processes import is_running, wait_until

WATCHER = """
import atexit, json, pathlib, sys

seen = {"spawns": []}

def note(event, arguments):
    if event == "subprocess.Popen" and any(w.endswith("_guardian.py") for w in arguments[1]):
        seen["spawns"].append(list(sys.modules))

def report():
    seen["end"] = list(sys.modules)
    pathlib.Path(__file__).with_name("modules.json").write_text(json.dumps(seen))

sys.addaudithook(note)
atexit.register(report)
"""
STOPS_AT_THE_DRIVER = """
import os, signal, sys

def stop(event, arguments):
    if event == "import" and arguments[0] == "harness_codex._driver":
        os.kill(os.getpid(), signal.SIGSTOP)

sys.addaudithook(stop)
"""
PROGRAM = """
import asyncio
from harness_host import Host

async def main():
    async with Host() as host:
        print((await host.session("one").run("hi")).text)

asyncio.run(main())
"""
NOT_FOR_A_PLAIN_TURN = """
    anthropic docstring_parser email httpx2 importlib.metadata json5 jsonschema mcp openai
    opentelemetry psycopg pydantic regex starlette temporalio trio zipfile
    harness_acp.* harness_claude._driver harness_codex._relay harness_codex.testing
    harness_host._acp harness_host._launcher harness_host._temporal
    harness_host.blocking harness_host.doctor harness_host.http harness_host.server
    harness_host.store._by_number harness_host.store._postgres harness_host.telemetry._recorder
    harness_host.telemetry._spans harness_host.testing harness_host.tools.define
    harness_host.tools.mcp harness_host.tools.search harness_host.turns._branching
    harness_host.turns._git harness_host.turns._submit* harness_host.turns._worker
    harness_protocol.conformance harness_protocol.plan._schemas harness_protocol.stdio.*
    harness_host._chat_history harness_host._scratch harness_host.store._going_back
"""
WHILE_THE_CHILD_STARTS = """
    harness_codex._attempt harness_codex._driver harness_codex._params harness_codex._permissions
    harness_codex._sandbox harness_codex._translator
"""


def among(modules, patterns):
    return [name for pattern in patterns.split() for name in matching(modules, pattern)]


@pytest.fixture
def imported(home, monkeypatch):
    """Gives the modules that the last Python had loaded at each spawn of a child, and at exit."""
    (home / "sitecustomize.py").write_text(WATCHER)
    monkeypatch.setenv("PYTHONPATH", str(home))

    def read():
        seen = json.loads((home / "modules.json").read_text())
        return seen["spawns"], seen["end"]

    return read


def test_a_programs_first_turn_imports_only_what_it_uses_and_spawns_early(fake_codex, imported):
    fake_codex.script(say("done"))
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], timeout=PATIENCE) == b"done\n"
    [at_spawn], at_end = imported()
    assert among(at_end, f"{NOT_FOR_A_PLAIN_TURN} click rich") == []
    assert among(at_spawn, WHILE_THE_CHILD_STARTS) == []
    assert among(at_end, WHILE_THE_CHILD_STARTS) == WHILE_THE_CHILD_STARTS.split()


def test_so_does_run(fake_codex, imported):
    fake_codex.script(say("done"))
    assert cli("run", "hi").stdout == "done\n"
    [at_spawn], at_end = imported()
    assert among(at_end, f"{NOT_FOR_A_PLAIN_TURN} rich") == []
    assert among(at_spawn, WHILE_THE_CHILD_STARTS) == []


def test_run_collects_no_garbage_until_it_has_made_much_and_then_does_so_often(fake_codex):
    fake_codex.script(say("done"))
    code = """if True:
        import gc
        from harness_host.cli import main

        before = gc.get_stats()
        try:
            main(["run", "hi"])
        finally:
            print(gc.get_stats() == before)
            kept = [[] for _ in range(200_000)]
            print(gc.get_threshold()[0])
    """
    said = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=PATIENCE)
    assert said.split() == ["done", "True", "10000"]


def test_a_ctrl_c_that_comes_during_a_collection_is_not_lost():
    code = """if True:
        import _thread, gc
        from harness_host.cli import main

        class Garbage:
            __del__ = staticmethod(_thread.interrupt_main)

        main(["--version"], standalone_mode=False)
        for _ in range(2):
            try:
                garbage = Garbage()
                garbage.cycle, garbage = garbage, None
                gc.collect()
            except KeyboardInterrupt:
                print("interrupted")
    """
    said = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=PATIENCE)
    assert said.split()[-2:] == ["interrupted"] * 2


def test_on_a_terminal_the_child_does_not_wait_for_rich(fake_codex, imported, home):
    fake_codex.script(say("done"))
    with (home / "sitecustomize.py").open("a") as file:  # However busy the machine is.
        file.write("from harness_host.cli import _stage; _stage._HEAD_START_SECONDS = 60\n")
    with Terminal("run", "hi") as terminal:
        assert terminal.wait() == 0
    [at_spawn], at_end = imported()
    assert "done" in terminal.text
    assert ("rich" in at_spawn, "rich" in at_end) == (False, True)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.usefixtures("fake_codex", "imported")
async def test_a_signal_before_the_first_child_is_greeted_leaves_no_process(home, number, status):
    (home / "sitecustomize.py").write_text(STOPS_AT_THE_DRIVER)
    with running("run", "hi") as command:
        os.waitid(os.P_PID, command.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        [guardian] = psutil.Process(command.pid).children()
        [child] = await wait_until(guardian.children)
        command.send_signal(number)
        command.send_signal(signal.SIGCONT)
        assert command.wait(PATIENCE) == status
    await wait_until(lambda: not (is_running(guardian) or is_running(child)))


@pytest.mark.usefixtures("fake_codex")
def test_status_imports_nothing_that_runs_a_turn(imported):
    assert cli("status").returncode == 0
    spawns, at_end = imported()
    assert spawns == []
    assert among(at_end, f"{NOT_FOR_A_PLAIN_TURN} asyncio harness_host.turns rich sqlite3") == []


def test_the_list_of_bundled_plugins_is_that_of_our_entry_points():
    points = [(each.point.name, each.point.value) for each in installed_plugins() if each.bundled]
    assert points == [(id, f"{module}:plugin") for id, module in BUNDLED.items()]
