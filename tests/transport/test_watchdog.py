"""A watchdog stops its children when their host no longer renews it."""

import math
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, closing

import anyio
import psutil
import pytest

from harness_protocol.transport import Child, Watchdog

pytestmark = pytest.mark.anyio

FROZEN_HOST = """
import os, signal
from harness_protocol.transport import Child, Watchdog

watchdog = Watchdog()
child = Child(["sh", "-c", "setsid sleep 600 & echo $!; wait"], env={}, watchdog=watchdog)
print(child.stdout.readline().decode(), end="", flush=True)
input()
watchdog.renew(watchdog.now() + 0.2)
os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture
def watchdog():
    with closing(Watchdog()) as watchdog:
        yield watchdog


@asynccontextmanager
async def started(watchdog, *command):
    child = Child(command or ["cat"], env={}, watchdog=watchdog)
    with child.stdin, child.stdout:
        async with anyio.create_task_group() as group:
            group.start_soon(child.watch)
            yield child
            child.kill()


async def echoes(child):
    child.stdin.write(b"x")
    await anyio.wait_readable(child.stdout)
    return child.stdout.read(1) == b"x"


def test_the_children_of_a_frozen_host_are_killed_at_the_deadline():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FROZEN_HOST], **pipes) as host:
        try:
            grandchild = psutil.Process(int(host.stdout.readline()))
            host.stdin.write(b"\n")
            host.stdin.flush()
            grandchild.wait(30)
            assert host.poll() is None
        finally:
            host.kill()


async def test_a_child_outlives_a_deadline_that_was_renewed(watchdog):
    with closing(Watchdog()) as unrenewed:
        async with started(watchdog) as child, started(unrenewed) as other:
            assert await echoes(child)
            watchdog.renew(deadline := watchdog.now() + 1)
            watchdog.renew(math.inf)
            unrenewed.renew(deadline + 0.6)
            await other.exited.wait()
            assert (unrenewed.is_overdue, watchdog.is_overdue) == (True, False)
            assert await echoes(child)


@pytest.mark.parametrize("how", ["expire", "late renewal"])
async def test_only_later_children_live_on_after_a_deadline_was_missed(watchdog, how):
    async with started(watchdog) as child:
        assert await echoes(child)
        if how == "expire":
            watchdog.expire()
        else:
            watchdog.renew(watchdog.now() - 1)
            watchdog.renew(math.inf)
        async with started(watchdog) as later:
            await child.exited.wait()
            assert child.status == -signal.SIGKILL
            assert await echoes(later)


async def test_no_program_starts_past_the_deadline(watchdog, workspace):
    watchdog.renew(watchdog.now() - 1)
    async with started(watchdog, "touch", str(workspace / "ran")) as child:
        await child.exited.wait()
    assert (child.status, list(workspace.iterdir())) == (-signal.SIGKILL, [])


async def test_a_program_cannot_reach_the_deadline(watchdog):
    async with started(watchdog, "sh", "-c", "ls /proc/$$/fd") as child:
        await child.exited.wait()
        assert child.stdout.read().split() == [b"0", b"1", b"2"]
