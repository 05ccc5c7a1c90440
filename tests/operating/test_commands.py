"""`doctor`, `status` and the other commands, with a config that names servers."""

import json
import socket
import subprocess
import sys

import pytest

import programs
import servers
from cli.support import cli, configure, parsed, start, worker
from harness_host.testing import say
from operating.support import on

pytestmark = pytest.mark.cluster

ONLY_CODEX = {"plugins": {"deny": ["claude-cli"]}}


@pytest.fixture
def use(fake_codex, home, monkeypatch):
    """Gives every command a config with these keys, and the fake Codex."""

    monkeypatch.setenv("HARNESS_HOST_HOME", str(home / "state"))

    def use(keys):
        monkeypatch.setenv(
            "HARNESS_HOST_CONFIG", configure(fake_codex.config() | ONLY_CODEX | keys)
        )

    return use


@pytest.fixture
def away():
    return f"postgresql://ann:{servers.PASSWORD}@127.0.0.1:{servers.free_port()}/agents"


def engine(address, **more):
    return {"engine": {"temporal": {"address": address, **more}}}


def examined(code=0):
    """The doctor's findings on the store and the engine, by the first word of their subject."""
    done = cli("doctor", "--json")
    assert (done.returncode, servers.PASSWORD in done.stdout + done.stderr) == (code, False), (
        done.stdout
    )
    return {
        each["subject"]
        .split()[0]
        .partition(":")[0]
        .rpartition("/")[2]: f"{each['status']}: {each['message']}"
        for each in json.loads(done.stdout)["findings"]
        if each["check"] in ("store", "engine")
    }


def test_doctor_reports_the_database_its_wake_ups_and_its_workers(use, postgres_url, home):
    use(on(postgres_url))
    cli("run", "--session", "s", "hi")
    node = (home / "state/node-id").read_text().strip()
    with worker():
        found = examined()
    assert found.pop("postgresql").startswith("ok: writable, with 1 session (PostgreSQL 1")
    assert found == {"wake-ups": "ok: LISTEN works", "workers": f"ok: 1 on node {node}"}
    with servers.PgBouncer(postgres_url) as pool:
        use(on(pool.url))
        assert examined()["wake-ups"].startswith("note: a pooler is in between, so hosts poll")


def test_doctor_reports_a_role_that_cannot_write(use, postgres, postgres_url):
    use(on(postgres_url))
    cli("sessions", "list")
    role = f"reader_{postgres_url.rpartition('/')[2]}"
    postgres.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{servers.PASSWORD}' IN ROLE pg_read_all_data")
    use(on(postgres_url.replace("postgres:", f"{role}:")))
    assert "permission denied" in examined(1)["postgresql"]


def test_doctor_follows_a_sqlite_store_through_its_copy(use, postgres_url):
    use({})
    cli("run", "--session", "s", "hi")
    use(on(postgres_url))
    assert examined()["sessions.db"].endswith("run `harness-host store copy`, or remove it")
    assert "Copied 1 session with 1 turn" in cli("store", "copy").stdout
    assert examined()["sessions.db"].startswith("note: it was copied to postgresql://postgres@")
    use({})
    assert "set store.url" in examined(1)["sessions.db"]


def test_a_node_that_is_gone_is_listed_until_it_is_forgotten(use, postgres_url, home, monkeypatch):
    use(on(postgres_url))
    for key in "deleted", "kept":
        cli("run", "--session", key, "hi")
    node = (home / "state/node-id").read_text().strip()
    with worker() as process:
        assert "is alive" in cli("store", "forget", node).stderr
        process.terminate()
        process.wait()
    monkeypatch.setenv("HARNESS_HOST_HOME", str(home / "other"))
    cli("sessions", "delete", "deleted")
    assert examined()["node"].startswith(
        "warning: it has yet to erase its files of session deleted"
    )
    assert examined()["node"].endswith(f"run `harness-host store forget {node}`")
    assert parsed("store", "forget", node) == {"node": node, "unerased": 1}
    assert len(parsed("sessions", "show", "kept")) == 2
    cli("sessions", "delete", "kept")
    assert "node" not in examined()
    assert cli("store", "forget", node).returncode == 2


def test_doctor_reports_temporal_its_workers_and_its_schedule(use, postgres_url, temporal):
    queue = postgres_url.rpartition("/")[2]
    use(on(postgres_url) | engine(temporal.address, taskQueue=queue))
    found = examined()
    assert found["Temporal"] == "ok: reachable, with namespace default"
    assert (found["task"].startswith("warning: no worker polls it"), "schedule" in found) == (
        True,
        False,
    )
    with worker():
        parsed("turns", "attach", parsed("run", "--detach", "hi")["id"])
        while not (found := examined()).get("schedule", "").startswith("ok"):
            pass
        assert found["task"] == "ok: polled lately by 1 worker"
    use(on(postgres_url) | engine(temporal.address, namespace="absent"))
    assert "absent" in examined(1)["Temporal"]


def test_doctor_names_the_server_that_is_away(use, away, postgres_url):
    use(on(away) | engine(address := f"127.0.0.1:{servers.free_port()}"))
    found = examined(1)
    assert found["postgresql"].startswith("error: Connection refused; check that PostgreSQL is")
    assert found["Temporal"].startswith("note: not checked")
    use(on(postgres_url) | engine(address))
    assert examined(1)["Temporal"].startswith("error: cannot be reached")
    assert f"Temporal at {address}: " in cli("doctor").stdout


@pytest.mark.parametrize(("module", "extra"), [("psycopg", "postgres"), ("temporalio", "temporal")])
def test_doctor_names_a_missing_extra(use, postgres_url, module, extra):
    use(on(postgres_url) | engine(f"127.0.0.1:{servers.free_port()}"))
    code = f"import sys; sys.modules['{module}'] = None; from harness_host.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "doctor"], capture_output=True, text=True)
    assert done.returncode
    assert f"its {extra} extra" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_a_fix_keeps_the_url_and_does_not_show_it(away, home):
    config = on(away) | {"agents": {"defaults": {"model": "codex/gpt-5.5"}}} | ONLY_CODEX
    done = cli("doctor", "--fix", "--config", configure(config))
    assert ("Rewrote" in done.stdout, servers.PASSWORD in done.stdout) == (True, False)
    assert away in (home / "config.json5").read_text()


def test_status_names_the_servers_and_reaches_neither(use, away):
    use(on(away) | engine("127.0.0.1:1"))
    store = away.replace(f":{servers.PASSWORD}", "")
    temporal = "Temporal at 127.0.0.1:1, namespace default, task queue harness-host"
    assert cli("status").stdout.endswith(f"Store: {store}\nEngine: {temporal}\n")
    assert [parsed("status")[key] for key in ("store", "engine")] == [store, temporal]


def test_the_commands_work_on_postgresql_and_leave_no_sqlite_store(use, postgres_url, home):
    use(on(postgres_url))
    assert (
        cli("chat", "--session", "s", input="apple\n/fork f\npear\n/rewind\n/usage\n").returncode
        == 0
    )
    id = parsed("run", "--detach", "--session", "s", "plum")["id"]
    with worker():
        assert parsed("turns", "attach", id)["status"] == "completed"
    assert parsed("turns", "show", id)["state"] == "ended"
    assert (parsed("requests", "list"), parsed("status", "--session", "s")["turns"]) == ([], 2)
    assert [hit["session"] for hit in parsed("sessions", "search", "pear")][:1] == ["f"]
    assert list(parsed("usage")) == ["openai/gpt-5.5"]
    assert "plum" in cli("sessions", "export", "s").stdout
    assert parsed("sessions", "prune", "--older-than", "0s") == {"deleted": 2}
    assert not (home / "state/sessions.db").exists()


@pytest.mark.parametrize(
    "line",
    [
        "sessions list",
        "sessions delete s",
        "turns show x",
        "requests list",
        "usage",
        "status --session s",
        "run --session s hi",
        "run --detach hi",
        "chat",
        "worker",
        "store forget 0123456789abcdef",
    ],
)
def test_a_command_names_a_server_that_is_away(use, away, line):
    use(on(away))
    done = cli(*line.split(), input="hi\n" if line == "chat" else None)
    assert done.returncode == 1
    assert f"cannot use {away.replace(f':{servers.PASSWORD}', '')}" in done.stderr
    assert servers.PASSWORD not in done.stdout + done.stderr


def test_what_runs_in_a_scratch_state_reaches_no_configured_server(
    use, fake_codex, home, workspace
):
    use({})
    fake_codex.script(say("recorded"))
    cli("run", "--session", "s", "--record", home / "turn.jsonl", "hi")
    (workspace / "test_mine.py").write_text(
        "import anyio\nfrom harness_host import Host\n"
        "def test_it(fake_codex):\n"
        "    async def main():\n"
        "        async with Host() as host:\n"
        "            await host.session('s').run('hi')\n"
        "    anyio.run(main)\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as trap:
        address = f"127.0.0.1:{trap.getsockname()[1]}"
        use(on(f"postgresql://{address}/agents") | engine(address))
        harness = (sys.executable, programs.ROOT / "examples/echo_harness.py")
        assert cli("run", "--replay", home / "turn.jsonl").stdout == "recorded\n"
        assert cli("conformance", "--only", "turn", "--", *harness).returncode == 0
        assert cli("demo").returncode == 0
        subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=workspace, check=True)
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


def test_serve_uses_the_database_and_names_one_that_is_away(use, postgres_url, away):
    def reply_to(method, **params):
        with start("serve", stdin=subprocess.PIPE) as server:
            for id, call in enumerate(
                [("initialize", {"protocolVersions": [1]}), (method, params)]
            ):
                message = {"jsonrpc": "2.0", "id": id, "method": call[0], "params": call[1]}
                server.stdin.write(f"{json.dumps(message)}\n".encode())
                server.stdin.flush()
                reply = next(
                    each for each in map(json.loads, server.stdout) if each.get("id") == id
                )
        return reply

    use(on(postgres_url))
    id = reply_to("turn/submit", session="s", prompt="hi")["result"]["turnId"]
    assert parsed("turns", "show", id)["state"] == "queued"
    use(on(away))
    failure = json.dumps(reply_to("turn/status", turnId=id)["error"])
    assert ('"storage"' in failure, "ann@127.0.0.1" in failure) == (True, True)
    assert servers.PASSWORD not in failure


def test_a_turn_that_was_queued_in_sqlite_is_run_by_temporal(use, postgres_url, temporal):
    use({})
    id = parsed("run", "--detach", "hi")["id"]
    use(on(postgres_url) | engine(temporal.address, taskQueue=postgres_url.rpartition("/")[2]))
    assert parsed("store", "copy")["unendedTurns"] == 1
    with worker():
        assert parsed("turns", "attach", id)["status"] == "completed"
