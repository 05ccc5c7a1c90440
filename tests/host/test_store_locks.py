"""A turn that is reported as completed is stored, whatever else the process does to its files."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import anyio
import pytest

from harness_host import errors, events
from harness_host.store._sqlite import _database
from programs import ROOT
from puppet import Hold, Puppet, host_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def database(home):
    return home / "state" / "sessions.db"


def in_another_process(database, statement):
    """The first value that a plain SQLite program gets. Then it closes the database."""
    code = (
        "import sqlite3, sys; db = sqlite3.connect(sys.argv[1], timeout=0);"
        "print(db.execute(sys.argv[2]).fetchall()[0][0]); db.close()"
    )
    return int(subprocess.check_output([sys.executable, "-I", "-c", code, database, statement]))


def back_up(database):
    for path in database.parent.glob("sessions.db*"):
        shutil.copy(path, database.parent.parent / path.name)


@contextmanager
def locked(database):
    with closing(sqlite3.connect(database)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield db


async def stored(key="s"):
    async with host_of(Puppet()) as host:
        return [(entry.text, entry.turn_status) for entry in await host.session(key).transcript()]


COMPLETED = "SELECT count(*) FROM turns WHERE status = 'completed'"


async def test_a_backup_and_a_second_host_cost_no_later_turn(database):
    async with host_of(Puppet()) as host:
        await host.session("s").run("one")
        await stored()
        back_up(database)
        assert in_another_process(database, COMPLETED) == 1
        await host.session("s").run("two")
        assert in_another_process(database, COMPLETED) == 2


async def test_a_backup_during_a_read_lets_no_checkpoint_overwrite_its_pages(database):
    def read(db):
        db.execute("SELECT * FROM turns").fetchall()
        back_up(database)
        return in_another_process(database, "PRAGMA wal_checkpoint(TRUNCATE)")

    async with host_of(Puppet()) as host:
        await host.session("s").run("one")
        was_refused = await host._store._browsing.read(read)
    assert was_refused


@pytest.mark.slow
async def test_a_backup_during_a_write_lets_no_other_host_write(database):
    other = (
        "import anyio, puppet; from harness_host.store._sqlite import _database;"
        "_database.LOCK_SECONDS = 0\n"
        "async def main():\n"
        "    async with puppet.host_of(puppet.Puppet()) as host:\n"
        "        await host.session('other').set_model('puppet/m2')\n"
        "anyio.run(main)"
    )

    def write(_):
        back_up(database)
        command = [sys.executable, "-c", other]
        return subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True).stderr

    async with host_of(Puppet()) as host:
        assert "write lock" in await host._store._main.write(write)


async def test_a_host_that_closes_leaves_the_programs_own_connection_its_locks(database):
    async with host_of(Puppet()) as host:
        await host.session("s").run("one")
        mine = sqlite3.connect(database)
        mine.execute(COMPLETED).fetchall()
    with closing(mine):
        in_another_process(database, COMPLETED)
        assert database.with_name("sessions.db-wal").exists()


@pytest.mark.parametrize("name", ["sessions.db-wal", "sessions.db-shm"])
async def test_a_side_file_that_is_removed_is_an_error_and_the_past_is_kept(database, name):
    async with host_of(Puppet()) as host:
        await host.session("s").run("one")
        database.with_name(name).unlink()
        with pytest.raises(errors.StorageError, match=f"{name} was removed or replaced"):
            await host.session("s").run("two")
    assert await stored() == [("one", "completed"), ("re: one", "completed")]


@pytest.fixture
def endless_patience(monkeypatch):
    """Without its timeout or an interrupt, a turn would wait for a lock until the test fails."""
    monkeypatch.setattr(_database, "LOCK_SECONDS", 3600)
    monkeypatch.setattr(_database, "_HURRIED_SECONDS", 0.2)


@pytest.mark.usefixtures("endless_patience")
async def test_a_turn_that_a_lock_keeps_from_starting_times_out(database):
    async with host_of(puppet := Puppet()) as host:
        await host.sessions()
        with locked(database), pytest.raises(errors.TurnTimeoutError) as caught:
            await host.session("s").run("hi", timeout=0.05)
    assert caught.value.result.replay_safe
    assert (puppet.attempts, await stored()) == ([], [])


@pytest.mark.usefixtures("endless_patience")
async def test_an_interrupt_ends_the_wait_for_a_lock_and_what_ran_is_stored_later(database):
    async def play(attempt, link):
        await hold(attempt, link)
        link.emit(events.Message("more", "the answer"))
        answered.set()

    hold, answered = Hold(), anyio.Event()
    async with host_of(Puppet(play)) as host:
        turn = await host.session("s").start("hold")
        await hold.reached.wait()
        with locked(database):
            hold.release.set()
            await answered.wait()
            await turn.interrupt()
        assert (turn.result.error.kind, turn.result.text) == ("storage", "the answer")
        await host.session("s").run("next")
    assert ("the answer", "failed") in await stored()


FORKING = """
import multiprocessing, os, sys, anyio, anyio.to_thread
from concurrent.futures import ThreadPoolExecutor
from puppet import Hold, Puppet, host_of

backend, way = sys.argv[1:]
began, go_on = multiprocessing.Event(), multiprocessing.Event()

async def own_host():
    async with host_of(Puppet()) as host:
        await host.session("child").run("before")
        began.set()
        await anyio.to_thread.run_sync(go_on.wait)
        await host.session("child").run("after")
        await host.session("held").run("free again", if_busy="reject")

def child(inherited, turn):
    for use in (inherited.sessions, turn.wait):
        try:
            use().send(None)
        except RuntimeError as error:
            print("fork" in str(error), flush=True)
    with ThreadPoolExecutor() as pool:  # To anyio, this thread still runs the parent's loop.
        pool.submit(anyio.run, own_host, backend=backend).result()

async def write_all_the_time(host):
    while True:
        await host.session("busy").run("x")

async def parent():
    async with host_of(Puppet(hold := Hold())) as host, anyio.create_task_group() as group:
        turn = await host.session("held").start("hold")
        group.start_soon(write_all_the_time, host)
        await host.session("other").run("x")
        if way == "multiprocessing":
            worker = multiprocessing.get_context("fork").Process(target=child, args=(host, turn))
            worker.start()
        elif not os.fork():
            child(host, turn)
            os._exit(0)
        await anyio.to_thread.run_sync(began.wait)
        print((await host.session("other").run("y")).status, flush=True)
        group.cancel_scope.cancel()
    go_on.set()
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))

anyio.run(parent, backend=backend)
"""

LEAVING = """
import os, sys, threading, anyio, anyio.to_thread
from puppet import Hold, Puppet, host_of

held, child_left = threading.Event(), threading.Event()

async def main():
    async with host_of(Puppet(hold := Hold())) as host:
        turn = await host.session("s").start("hold")
        await hold.reached.wait()
        held.set()
        await anyio.to_thread.run_sync(child_left.wait)
        async with host_of(Puppet()) as other:
            print((await other.session("s").status()).busy)
        hold.release.set()
        await turn.wait()

loop = threading.Thread(target=lambda: anyio.run(main, backend=sys.argv[1]))
loop.start()
held.wait()
if not os.fork():
    sys.exit()
os.wait()
child_left.set()
loop.join()
"""


def run_script(script, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", script, *arguments]
    with subprocess.Popen(
        command, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=20)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0
    return output.split()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["multiprocessing", "os.fork"])
async def test_a_forked_worker_stores_its_turns_and_holds_nothing_of_its_parent(anyio_backend, way):
    assert run_script(FORKING, anyio_backend, way) == ["True", "True", "completed"]
    texts = ["before", "re: before", "after", "re: after"]
    assert await stored("child") == [(text, "completed") for text in texts]


@pytest.mark.slow
async def test_a_forked_child_that_exits_normally_leaves_its_parents_turn_alone(anyio_backend):
    assert run_script(LEAVING, anyio_backend) == ["True"]
    assert await stored() == [("hold", "completed"), ("re: hold", "completed")]
