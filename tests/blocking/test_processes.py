"""A module-level host, in programs that exit and fork without a thought for it."""

import subprocess
import sys

import psutil
import pytest

from wire.puppet import EVERYTHING
from wire.support import Strings, write_json

pytestmark = pytest.mark.slow

HEAD = """
import multiprocessing, os, sys, threading
from harness_host import blocking

host = blocking.Host(sys.argv[1])
session = host.session("s")

def say(text):
    return session.run(f"answer({text!r})").text

def in_fork(work):
    sys.stdout.flush()
    if not (pid := os.fork()):
        work()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture
def run(home):
    """Run a program to its end, check that it left no harness behind, and give what it printed."""

    def run(code):
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", HEAD + code, config]
        done = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")
        psutil.wait_procs(map(psutil.Process, filter(psutil.pid_exists, puppet.pids())), 10)
        assert not any(map(psutil.pid_exists, puppet.pids()))
        return done.stdout.splitlines()

    puppet = Strings(home)
    write_json(home / (config := "config.json"), puppet.config(EVERYTHING))
    return run


def test_exiting_closes_the_host_though_a_handler_is_stuck_and_a_worker_runs(run):
    [id] = run("""
asked = threading.Event()
def stuck(request):
    asked.set()
    threading.Event().wait()
threading.Thread(target=host.work, daemon=True).start()
prompt = "ask('approval/request', approval={'tool': 'exec'}); hang(); end(status='interrupted')"
print(session.start(prompt, approve=stuck).id)
asked.wait()
""")
    # The turn of a process that only died would have failed as `crashed`.
    assert run(f"print(host.turn({id!r}).result.status)") == ["interrupted"]


@pytest.mark.parametrize("before", ["", "say('used')"], ids=["unused", "used"])
def test_the_workers_of_a_prefork_pool_each_get_a_host(run, before):
    assert run(f"""
{before}
os.chdir("/")
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(say, "abcd"))
print(say("parent"))
""") == ["a b c d", "parent"]


def test_a_fork_cannot_use_or_harm_its_parents_turn(run):
    assert run("""
def child():
    try:
        turn.wait()
    except RuntimeError as error:
        print(error)
    print(host.turn(turn.id).state())

with host, session.stream("hang(); end(status='interrupted')") as turn:
    next(event for event in turn if event.type == "text_delta")
    in_fork(host.close)
    in_fork(child)
    print(turn.state())
""") == [
        "this turn's handle is from before a fork; get a new one with host.turn(id)",
        "running",
        "running",
    ]


def test_a_fork_does_not_inherit_an_import_that_the_hosts_thread_is_in(run, home):
    (home / "slow.py").write_text("import __main__, time\n__main__.began.set()\ntime.sleep(0.3)\n")
    assert run("""
async def approve(request):
    import slow
    return True

began = threading.Event()
prompt = "answer(ask('approval/request', approval={'tool': 'exec'})['result']['approved'])"
turn = session.start(prompt, approve=approve)
began.wait()
in_fork(lambda: print(host.run(prompt, approve=approve).text))
print(turn.wait().text)
""") == ["True", "True"]


def test_forks_while_another_thread_opens_and_uses_the_host(run):
    printed = run("""
def talk():
    while not done.is_set():
        say("busy")

done = threading.Event()
(talker := threading.Thread(target=talk)).start()
for n in range(6):
    in_fork(lambda: print(host.session(f"fork {n}").run(f"answer({n})").text))
done.set()
talker.join()
""")
    assert printed == list("012345")
