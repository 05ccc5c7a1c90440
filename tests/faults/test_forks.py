"""A fork of a program neither disturbs the program's open host nor keeps its children alive."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import anyio
import psutil
import pytest
from anyio.abc import SocketAttribute

import programs
from doubles.support import survivors
from harness_codex.testing import FakeCodex
from harness_host import Host
from harness_host.testing import Gate, ScriptedModel, call, say, wait
from harness_protocol import keep_from_forks, open_tasks
from harness_protocol.transport import Child, PrivateSocket

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning"),
]

# Like a pre-fork server, this has an open host on another thread, with a turn under way. Its fork
# runs a host of its own and then exits normally.
SERVER = '''
import gc, json, os, sys, anyio, anyio.from_thread
from harness_host import Host, tool

@tool
def whoami() -> str:
    """Give the id of the process."""
    return str(os.getpid())

def open_host():
    return Host(json.loads(sys.argv[1]), tools=[whoami], timeout=30)

async def work():
    async with open_host() as host:
        assert (await host.run("whoami")).text == str(os.getpid())

portal_block = anyio.from_thread.start_blocking_portal(sys.argv[2])
portal = portal_block.__enter__()
host_block = portal.wrap_async_context_manager(open_host())
host = host_block.__enter__()
portal.call(host.run, "whoami")
turn = portal.start_task_soon(host.run, "wait")
input()
if not (fork := os.fork()):
    anyio.run(work, backend=sys.argv[2])
    gc.collect()
    sys.exit()
print(os.waitpid(fork, 0)[1], flush=True)
print(turn.result().text, portal.call(host.run, "whoami").text == str(os.getpid()), flush=True)
input()
host_block.__exit__(None, None, None)
portal_block.__exit__(None, None, None)
'''


@contextmanager
def forking():
    """Gives a function that makes a fork, which lives until the block ends."""

    def fork():
        if not (pid := os.fork()):
            time.sleep(120)
            os._exit(0)
        forks.append(pid)

    forks = []
    try:
        yield fork
    finally:
        for pid in forks:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.slow)])
def config(request):
    if request.param == "fake":
        with FakeCodex() as fake:
            yield fake.config()
    else:
        with ScriptedModel() as model:
            yield model.config("codex", programs.codex())


async def test_closing_ends_a_child_by_its_input_while_a_fork_lives(config, home, monkeypatch):
    monkeypatch.setattr("harness_protocol.transport._connection.EXIT_GRACE_SECONDS", 10)
    settings = config["harnesses"]["codex"]
    noting = ["/bin/sh", "-c", f'"$@"; echo $? > {home}/status', "sh"]
    settings["command"] = [*noting, *settings["command"]]
    with forking() as fork:
        async with Host(config) as host:
            await host.run("one")
            fork()
            assert (await host.run("two")).status == "completed"
    assert (home / "status").read_text() == "0\n"


async def test_a_fork_holds_no_pipe_socket_or_recording_of_the_host(home):
    def held(pid):
        found = set()
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
        return found - {os.devnull}

    with FakeCodex() as fake:
        before = held("self")
        config = {**fake.config(), "tools": {"deny": ["exec"]}}
        async with Host(config, record=home / "wire.jsonl") as host:
            await host.run("hi")
            # The fake has a connection to its process, and may not yet have closed one for steps.
            with open("/proc/net/unix") as table:
                rows = [line.split() for line in table]
            address = fake._listener.getsockname()
            of_the_fake = {f"socket:[{row[6]}]" for row in rows if row[-1] == address}
            own = held("self") - before - of_the_fake
            if not (pid := os.fork()):
                (home / "held").write_text(json.dumps(list(held("self"))))
                os._exit(0)
            os.waitpid(pid, 0)
    kept = own.intersection(json.loads((home / "held").read_text()))
    assert len(own) >= 5
    assert kept == set()


async def test_a_fork_that_cleans_up_leaves_the_child_and_the_socket_alone():
    async def serve(connection):
        connection.send(b"here")

    async def echo(word):
        child.stdin.write(word)
        await anyio.wait_readable(child.stdout)
        return child.stdout.read(100)

    async with open_tasks() as tasks:
        child = Child(["cat"], env={})
        tasks.spawn(child.watch)
        socket = PrivateSocket(prefix="test-", purpose="a test")
        socket.listen(tasks, serve)
        assert await echo(b"before") == b"before"
        if not (pid := os.fork()):
            for step in (child.terminate, child.kill, socket.close):
                with suppress(Exception):
                    step()
            os._exit(0)
        os.waitpid(pid, 0)
        async with await anyio.connect_unix(socket.path) as client:
            assert await client.receive() == b"here"
        socket.close()
        assert await echo(b"after") == b"after"
        with child.stdout:
            child.stdin.close()
            await child.exited.wait()
    assert child.status == 0


async def test_a_fork_does_not_get_a_connection_that_is_kept_from_it():
    with anyio.fail_after(10):
        async with await anyio.create_tcp_listener(local_host="127.0.0.1") as server:
            port = server.extra(SocketAttribute.local_port)
            async with await anyio.connect_tcp("127.0.0.1", port) as client:
                raw = keep_from_forks(client.extra(SocketAttribute.raw_socket))
                inode = os.fstat(raw.fileno()).st_ino
                if not (pid := os.fork()):
                    os._exit(os.fstat(raw.fileno()).st_ino == inode)
    assert os.waitpid(pid, 0)[1] == 0


async def test_a_fork_waits_for_a_child_that_is_being_started(monkeypatch):
    def pipe_then_fork():
        ends = pipe()
        if thread.ident is None:
            thread.start()
            thread.join(0.2)  # Long enough for a fork that nothing holds back.
        return ends

    with forking() as fork:
        pipe, thread = os.pipe, threading.Thread(target=fork)
        monkeypatch.setattr(os, "pipe", pipe_then_fork)
        child = Child(["cat"], env={})
        thread.join()
        with child.stdout, anyio.fail_after(10):
            child.stdin.close()
            await child.watch()
    assert child.status == 0


@pytest.mark.slow
async def test_a_fork_runs_its_own_host_and_exits_without_harm_to_a_turn(anyio_backend):
    def reply(request):
        if request.prompt == "wait":
            return [wait(gate), say("waited")]
        return say(request.tool_results[-1]) if request.tool_results else call("whoami")

    gate = Gate()
    with ScriptedModel(default=reply) as model:
        config = {**model.config("codex", programs.codex()), "tools": {"deny": ["exec"]}}
        command = [sys.executable, "-c", SERVER, json.dumps(config), anyio_backend]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as server:
            try:
                await gate.reached()
                children = psutil.Process(server.pid).children()
                print(file=server.stdin, flush=True)
                assert server.stdout.readline() == "0\n"
                gate.open()
                assert server.stdout.readline() == "waited True\n"
                assert psutil.Process(server.pid).children() == children
                server.communicate("\n", timeout=20)
            finally:
                server.kill()
    assert (server.returncode, survivors(children)) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"], ids=["python", "c"])
async def test_no_child_outlives_a_killed_host_whose_fork_lives(config, fork, anyio_backend):
    script = f"""if True:
        import ctypes, json, os, sys, anyio
        from harness_host import Host

        async def main():
            async with Host(json.loads(sys.argv[1])) as host:
                await host.run("hi")
                if pid := {fork}():
                    print(pid, flush=True)
                os.read(0, 1)
                os._exit(0)

        anyio.run(main, backend=sys.argv[2])
    """
    command = [sys.executable, "-c", script, json.dumps(config), anyio_backend]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as doomed:
        copy = psutil.Process(int(doomed.stdout.readline()))
        tree = psutil.Process(doomed.pid).children(recursive=True)
        doomed.kill()
        assert len(tree) >= 3
        assert survivors([process for process in tree if process != copy], within=10) == []
        assert survivors([copy], within=0) == [copy]


@pytest.mark.slow
async def test_a_fork_that_exits_inside_the_hosts_block_harms_no_turn(config, anyio_backend):
    script = """if True:
        import atexit, json, os, sys, anyio
        from harness_host import Host

        async def main():
            async with Host(json.loads(sys.argv[1])) as host:
                await host.session("s").run("one")
                turn = await host.session("s").start("two")
                if not (pid := os.fork()):
                    atexit.register(print, "bye")
                    sys.exit(7)
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), (await turn.wait()).status)

        anyio.run(main, backend=sys.argv[2])
    """
    with anyio.fail_after(30):
        ran = await anyio.run_process(
            [sys.executable, "-c", script, json.dumps(config), anyio_backend]
        )
    assert (ran.stdout, ran.stderr) == (b"bye\n7 completed\n", b"")


@pytest.mark.slow
def test_a_fork_made_while_the_sdk_is_imported_can_use_it():
    script = """if True:
        import asyncio, json, os, sys
        from harness_host import Host

        async def work():
            async with Host(json.loads(sys.argv[1])) as host:
                print((await host.run("hi")).status, flush=True)

        async def main():
            async with Host(json.loads(sys.argv[1])) as host:
                turn = await host.session("s").start("hi")
                while "openai" not in sys.modules:
                    await asyncio.sleep(0.01)
                if not (pid := os.fork()):
                    try:
                        asyncio.run(work())
                    finally:
                        os._exit(0)
                await turn.wait()
                os.waitpid(pid, 0)

        asyncio.run(main())
    """
    with ScriptedModel() as model:
        command = [sys.executable, "-c", script, json.dumps(model.config("embedded"))]
        assert subprocess.check_output(command, timeout=60) == b"completed\n"


@pytest.mark.slow
async def test_a_provider_sees_an_interrupt_while_a_fork_lives():
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.extra(SocketAttribute.local_port)}/v1"
        route = {"baseUrl": url, "apiKey": "made-up", "agentRuntime": {"id": "embedded"}}
        with forking() as fork, anyio.fail_after(30):
            async with Host({"models": {"providers": {"local": route}}}, model="local/m") as host:
                turn = await host.session("s").start("hi")
                async with await server.listeners[0].accept() as connection:
                    request = await connection.receive()
                    fork()
                    await turn.interrupt()
                    async for more in connection:
                        request += more
    assert request.startswith(b"POST")
