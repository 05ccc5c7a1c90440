"""`harness-host serve --http`: its flags, its token, its address, its worker and its stop."""

import json
import os
import resource
import signal
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio
import psutil
import pytest
from anyio.abc import SocketStream
from click.testing import CliRunner

import programs
from cli.support import PATIENCE, cli, configure, line_with, next_of, parsed, worker
from durable.support import client
from harness_host.cli._serve import command
from harness_host.http import app
from harness_host.http._serving import Server
from harness_host.testing import Gate, ScriptedModel, call, comment, say, shell, wait
from processes import wait_until
from web.command import AUTHORIZATION, TOKEN, server

slow = pytest.mark.slow

TOOLS = '''
import subprocess
from harness_host import tool

@tool
def variables() -> str:
    """What a tool's program inherits."""
    return subprocess.check_output(["env"], text=True)
'''


@pytest.fixture
def model(monkeypatch):
    with ScriptedModel(default=say("ok")) as model:
        monkeypatch.setenv("HARNESS_HOST_CONFIG", configure(model.config("embedded")))
        yield model


def refusal(*flags, token=TOKEN, code=2):
    env = {**os.environ, **({} if token is None else {"HARNESS_HOST_TOKEN": token})}
    done = cli("serve", *flags, env=env)
    assert (done.returncode, done.stdout) == (code, "")
    return done.stderr


def events_in(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: "))


def result_of(web, turn):
    return list(events_in(web.api.get(web.events_url(turn)).text.split("\n")))[-1]["result"]


def connect(web, sending=b""):
    connection = socket.create_connection(("127.0.0.1", web.port), PATIENCE)
    connection.sendall(sending)
    return connection


def request_for_events(turn):
    head = f"GET /v1/turns/{turn}/events HTTP/1.1\r\nHost: test\r\nAuthorization: {AUTHORIZATION}"
    return f"{head}\r\n\r\n".encode()


def read_until(connection, ending):
    received = b""
    while ending not in received:
        more = connection.recv(65536)
        assert more, received
        received += more
    return received


@contextmanager
def many_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 2048), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("token", [None, ""])
def test_it_refuses_to_start_without_a_token(token):
    assert "set HARNESS_HOST_TOKEN" in refusal("--http", "127.0.0.1:0", token=token)


@pytest.mark.parametrize(
    "token",
    ["sesame\n", *(pytest.param(t, marks=slow) for t in ("sesame ", "sesameé", "sesame" * 999))],
    ids=["line break", "space", "not ASCII", "long"],
)
def test_it_refuses_a_token_that_cannot_be_sent_and_does_not_show_it(token):
    said = refusal("--http", "127.0.0.1:0", token=token)
    assert "cannot be sent in a header" in said
    assert "sesame" not in said


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--no-worker", "--no-worker needs --http"),
        ("--json", "--json needs --http"),
        ("--drain 30", "--drain needs --http"),
        ("--no-network", "--network/--no-network needs --http"),
        ("--cors-origin https://a.example", "--cors-origin needs --http"),
        ("--http 127.0.0.1:0 --no-worker --access full", "--access is for a worker"),
        *(
            (f"--http {address}", "Give a host and a port")
            for address in ("8000", ":8000", "::1:80", "a:65536", "a:-1", "a:", "http://a:1", "a:٣")
        ),
    ],
)
def test_a_flag_that_makes_no_sense_is_a_usage_error(line, said):
    done = CliRunner().invoke(command, line.split())
    assert done.exit_code == 2
    assert said in done.stderr


def test_the_help_gives_the_defaults_of_the_app():
    said, defaults = {flag.name: flag.help for flag in command.params}, app.__kwdefaults__
    assert f"Default: {defaults['max_streams']}." in said["max_streams"]
    assert f"Default: {defaults['max_body_bytes'] >> 20} MiB." in said["max_body_bytes"]
    assert f"Default: {defaults['keep_alive_seconds']}." in said["keep_alive_seconds"]


@slow
def test_an_address_or_an_origin_that_cannot_be_used_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"{address}: another program is using that port" in refusal("--http", address)
    assert "a..b:1: that name has no address" in refusal("--http", "a..b:1")
    origin = "https://shop.example/"
    assert "is not an origin" in refusal("--http", "127.0.0.1:0", "--cors-origin", origin)


@slow
def test_without_the_extra_it_says_what_to_install(home, monkeypatch):
    (home / "sitecustomize.py").write_text("import sys\nsys.modules['uvicorn'] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(home))
    assert "harness-host[http]" in refusal("--http", "127.0.0.1:0")


@slow
def test_plain_serve_imports_nothing_of_http():
    done = cli("serve", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "harness_host.server" in imported) == (0, True)
    assert not imported & {"harness_host.http", "starlette", "uvicorn"}


@slow
@pytest.mark.parametrize("flags", [[], ["--no-worker"]], ids=["worker", "no worker"])
def test_a_store_that_takes_no_writes_ends_the_process(home, flags):
    (home / "state").mkdir()
    (home / "state" / "sessions.db").write_bytes(b"not a database" * 100)
    assert "sessions.db" in refusal("--http", "127.0.0.1:0", *flags, code=1)


@slow
def test_a_worker_that_fails_ends_the_process_and_its_streams(model, home):
    (home / "breaks.py").write_text(
        "import anyio, pathlib\n"
        "from harness_host.turns._worker import Worker\n"
        "from harness_protocol.errors import StorageError\n"
        "async def run(self):\n"
        "    with self.working():\n"
        "        while not pathlib.Path('broken').exists():\n"
        "            await anyio.sleep(0.01)\n"
        "    raise StorageError('the worker has broken')\n"
        "Worker.run = run\n" + TOOLS
    )
    with server("--tools", home / "breaks.py") as web:
        with connect(web, request_for_events(web.submit())) as stream:
            read_until(stream, b"keep-alive")
            (home / "broken").touch()
            assert b"event: error" in read_until(stream, b"\r\n0\r\n\r\n")
        assert web.exit_code() == 1
    assert "the worker has broken" in web.log


def test_it_runs_a_turn_for_a_caller_with_the_token_and_for_no_other(model):
    flags = ("--cors-origin", "https://shop.example", "--max-body-bytes", 100, "--verbose")
    with server(*flags) as web:
        assert web.ready == {"type": "ready", "pid": web.pid, "url": web.url, "worker": True}
        for wrong in ("", TOKEN, f"Basic {TOKEN}", AUTHORIZATION[:-1], f"{AUTHORIZATION}x", "é"):
            headers = {"Authorization": wrong.encode()}
            assert web.api.get(f"/v1/requests?{TOKEN}", headers=headers).status_code == 401
        headers = {"Authorization": f"bearer  {TOKEN}", "Origin": "https://shop.example"}
        allowed = web.api.get("/v1/requests", headers=headers)
        assert (allowed.status_code, "date" in allowed.headers) == (200, True)
        assert allowed.headers["access-control-allow-origin"] == "https://shop.example"
        assert web.api.post("/v1/turns", json={"prompt": "x" * 100}).status_code == 413
        assert result_of(web, turn := web.submit())["text"] == "ok"
        assert next_of(web, "ended")["turnId"] == turn
        web.terminate()
        assert next_of(web, "stopped")
        assert web.exit_code() == 0


@slow
def test_the_token_reaches_no_agent_no_tool_and_no_transcript(model, home):
    configure(model.config("codex", programs.codex()))
    (home / "tools.py").write_text(TOOLS)
    model.script(shell("env"), call("variables"), say("ok"))
    with server("--tools", home / "tools.py", "--access", "full", "--verbose") as web:
        assert result_of(web, web.submit(f"Is it {TOKEN}?"))["status"] == "completed"
        children = psutil.Process(web.pid).children(recursive=True)
        assert any("app-server" in child.cmdline() for child in children)
        assert not any(TOKEN in str(child.environ()) for child in children)
        web.terminate()
        assert web.exit_code() == 0
    assert ["HOME=" in result for result in model.requests[-1].tool_results] == [True, True]
    assert "HARNESS_HOST_TOKEN" not in json.dumps(model.requests[-1].body)
    assert TOKEN not in json.dumps([model.requests[-1].body, parsed("sessions", "show", "s")])


@slow
def test_with_no_worker_it_leaves_turns_to_another_process(model):
    with server("--no-worker", address="[::1]:0") as web:
        assert (web.url, web.ready["worker"]) == (f"http://[::1]:{web.port}", False)
        turn = web.submit()
        assert "none is running" in parsed("turns", "show", turn)["waitsFor"]
        with worker():
            assert result_of(web, turn)["text"] == "ok"
        web.send_signal(signal.SIGINT)
        assert web.exit_code() == 0


@slow
def test_its_workers_flags_are_not_stored_with_the_turns_that_it_submits(model, home):
    (home / "own").mkdir()
    model.script(wait(gate := Gate()), say("first"))
    with server("--cwd", home / "own", "--env", "NAME=only-here", "--drain", 0) as web:
        web.submit()
        queued = web.submit()
        gate.wait_reached()
        web.terminate()
        assert web.exit_code() == 0
    assert b"only-here" not in b"".join(map(Path.read_bytes, (home / "state").glob("sessions.db*")))
    (home / "own").rmdir()
    with worker():
        assert parsed("turns", "attach", queued)["status"] == "completed"


@slow
@pytest.mark.parametrize("signals", [1, 2])
def test_a_signal_drains_it_and_readers_get_the_ends_of_its_last_turns(model, signals):
    model.script(comment("Working."), wait(gate := Gate()), say("Done."))
    with server("--drain", 600) as web, ExitStack() as stack:
        running, queued = web.submit(), web.submit()
        readers = [
            stack.enter_context(connect(web, request_for_events(running))) for _ in range(40)
        ]
        silent = stack.enter_context(connect(web))
        waiting = stack.enter_context(connect(web, request_for_events(queued)))
        for stream in (*readers, waiting):
            read_until(stream, b"keep-alive")
        gate.wait_reached()
        web.terminate()
        assert next_of(web, "draining")["seconds"] == 600
        with server("--no-worker", address=f"127.0.0.1:{web.port}") as successor:
            web.terminate() if signals == 2 else gate.open()
            status = b'"status":"%s"' % (b"interrupted" if signals == 2 else b"completed")
            assert all(status in read_until(each, b"\r\n0\r\n\r\n") for each in readers)
            assert b"turn_ended" not in read_until(waiting, b"\r\n0\r\n\r\n")
            assert silent.recv(1) == b""
            assert web.exit_code() == 0
            assert successor.api.get(f"/v1/turns/{queued}").json()["state"] == "queued"


@slow
def test_a_client_that_neither_reads_nor_finishes_its_body_cannot_keep_it_from_stopping(model):
    model.script(say("x" * (8 << 20), deltas=1))
    with server() as web:
        turn = web.submit()
        next_of(web, "ended")
        post = request_for_events("-").replace(b"GET /v1/turns/-/events", b"POST /v1/turns")
        post = post[:-2] + b"Content-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
        with connect(web, post), connect(web, request_for_events(turn)) as stuck:
            read_until(stuck, b"turn_started")
            web.terminate()
            assert web.exit_code() == 0


@slow
def test_a_thousand_streams_need_no_threads_and_no_higher_limit_on_files(model):
    soft_limit = ["prlimit", "--nofile=256:"]
    with server("--no-worker", "--max-streams", 1000, before=soft_limit) as web, many_files():
        turns = [web.submit(session=str(n)) for n in range(10)]
        with ExitStack() as stack:
            streams = [
                stack.enter_context(connect(web, request_for_events(turn))) for turn in turns * 100
            ]
            assert all(b" 200 " in read_until(each, b"keep-alive") for each in streams)
            # The loop's, one for each of the store's two connections, and one that may be ending.
            assert psutil.Process(web.pid).num_threads() <= 4
            assert web.api.get(web.events_url(turns[0])).status_code == 503
            with worker():
                ends = [read_until(each, b"\r\n0\r\n\r\n") for each in streams]
            assert [end.count(b'"type":"turn_ended"') for end in ends] == [1] * 1000
            assert psutil.Process(web.pid).num_threads() <= 4


@slow
def test_silent_connections_neither_lock_a_client_out_nor_use_up_the_workers_files(model):
    with server(before=["prlimit", "--nofile=200:200"]) as web, ExitStack() as stack:
        assert "serves 100 streams" in line_with("may open only 200 files", web)
        silent = [stack.enter_context(connect(web)) for _ in range(400)]
        assert result_of(web, web.submit())["text"] == "ok"
        assert silent[0].recv(1) == b""
        web.terminate()
        assert (web.exit_code(), web.log) == (0, "")


@slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_connection_is_closed_when_its_request_is_late_but_a_stream_is_not(monkeypatch):
    async def read_to_end(sending):
        async with await SocketStream.from_socket(connect(served, sending)) as connection:
            return b"".join([part async for part in connection])

    monkeypatch.setattr("harness_host.http._connection.REQUEST_SECONDS", 0.5)
    served = Server("127.0.0.1", 0, TOKEN)
    served.port = int(served.url.rpartition(":")[2])
    async with client() as host, served.serving(host):
        turn = await host.session("s").submit("hi")
        connection = connect(served, request_for_events(turn.id))
        async with await SocketStream.from_socket(connection) as stream:
            assert b" 200 " in await stream.receive()
            with anyio.fail_after(PATIENCE):
                assert await read_to_end(b"") == b""
                assert await read_to_end(b"GET /healthz HTTP/1.1\r\nHo") == b""
                whole = b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n"
                assert (await read_to_end(whole + whole[:9])).count(b" 200 ") == 1
                await turn.interrupt()
                assert b"turn_ended" in b"".join([part async for part in stream])
        await host.aclose()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_client_that_reads_nothing_loses_its_connection(monkeypatch):
    monkeypatch.setattr("harness_host.http._connection.SEND_SECONDS", 0.05)
    served = Server("127.0.0.1", 0, TOKEN)
    async with client() as host, served.serving(host):
        await (turn := await host.session("s").start("x" * (4 << 20))).wait()
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            deaf.connect(("127.0.0.1", int(served.url.rpartition(":")[2])))
            await wait_until(lambda: served._state.connections)
            deaf.sendall(request_for_events(turn.id))
            await wait_until(lambda: not served._state.connections)
        await host.aclose()
